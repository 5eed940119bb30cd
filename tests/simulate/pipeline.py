"""A matrix product with a producer warp, a ring, multicast and a TMA epilogue, written by hand in thread IR."""

import numpy as np
from simulate.thread_ir import (
    BLOCK,
    LANE,
    THREAD,
    descriptor,
    get,
    here,
    lift,
    local,
    mbarriers,
    only,
    program,
    put,
    repeat,
    run_of,
    shared,
    tensor,
    tensor_map,
    when,
    whole,
)

from smalti import ir
from smalti.ir import index, values

BOX, STAGES, CLUSTER = 64 * 64, 2, 2


def product(steps):
    """out[128, 64] = left[128, k] @ right[k, 64]. Each of two blocks has 64 rows, and fetches half of `right`."""
    k = 64 * steps
    left, right = tensor("left", "float16", 128 * k), tensor("right", "float16", k * 64)
    out, staged = tensor("out", "float16", 128 * 64), shared("staged", "float16", BOX)
    lefts, rights = shared("lefts", "float16", STAGES * BOX), shared("rights", "float16", STAGES * BOX)
    full, empty = mbarriers("full", STAGES), mbarriers("empty", STAGES)
    total, packed = local("total", "float32", 32), local("packed", "float16", 8)

    def fill(step):
        slot, filled = step % STAGES, run_of(full, step % STAGES)
        maps = tensor_map(left, (k, 128), (64, 64), 128), tensor_map(right, (64, k), (64, 32), 128)
        share = run_of(rights, slot * BOX + BLOCK * (BOX // 2), BOX // 2)
        return (
            here(ir.MbarrierWait(run_of(empty, slot), (step // STAGES + 1) % 2)),
            here(ir.ExpectTx(filled, lift(4 * BOX)), ir.Arrive(filled)),
            here(ir.TensorLoad(maps[0], (step * 64, BLOCK * 64), run_of(lefts, slot * BOX, BOX), filled)),
            here(ir.TensorLoad(maps[1], (lift(0), step * 64 + BLOCK * 32), share, filled, 3)),
        )

    def drain(slot):
        step = steps + slot
        return here(ir.MbarrierWait(run_of(empty, step % STAGES), (step // STAGES + 1) % 2))

    def multiply(step):
        slot = step % STAGES

        def issue(i):
            rows = descriptor(lefts, slot * BOX + 16 * i, 128, 16, 1024)
            columns = descriptor(rights, slot * BOX + 1024 * i, 128, 16, 1024, True)
            return here(ir.Wgmma(rows, columns, whole(total), values.less(0, step + i)))

        return (
            here(ir.MbarrierWait(run_of(full, slot), step // STAGES % 2)),
            when(values.equal(step, 0), here(ir.Fence("gemm"))),
            repeat(4, issue),
            here(ir.Commit("gemm")),
            here(ir.WaitGroup("gemm")),
            when(values.less(LANE, CLUSTER), here(ir.Arrive(run_of(empty, slot), LANE))),
        )

    def stage(j):
        row = THREAD // 32 * 16 + LANE % 16
        target = run_of(staged, row * 64 + index.xor(2 * j + LANE // 16, row % 8) * 8, 8)
        return repeat(8, lambda i: put(packed, i, get(total, 8 * j + i))), here(ir.MatrixMove(whole(packed), target))

    made = repeat(STAGES, lambda s: [ir.InitBarrier(run_of(full, s), 1), ir.InitBarrier(run_of(empty, s), 4 * CLUSTER)])
    stored = here(ir.TensorStore(tensor_map(out, (64, 128), (64, 64), 128), (lift(0), BLOCK * 64), whole(staged)))
    return program(
        [left, right, out],
        only(0, made, here(ir.Fence("barriers"))),
        here(ir.Barrier("cluster")),
        only(128, repeat(steps, fill, "serial"), repeat(STAGES, drain)),
        when(
            values.less(THREAD, 128),
            repeat(steps, multiply, "serial"),
            repeat(4, stage),
            here(ir.Fence("proxy")),
            here(ir.Barrier(name=lift(1), threads=128)),
            only(0, stored, here(ir.Commit("store")), here(ir.WaitGroup("store"))),
        ),
        threads=160,
        blocks=CLUSTER,
        cluster=(CLUSTER, 1, 1),
        outputs=[out],
    )


def operands(steps):
    random = np.random.default_rng(steps)
    return {
        name: random.integers(-2, 3, 64 * steps * n).astype(np.float16) for name, n in (("left", 128), ("right", 64))
    }
