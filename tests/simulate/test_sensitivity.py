"""Each barrier, wait and fence of the lowered examples is deleted in turn. The simulator must report every deletion,
unless `why_it_stays` has a reason for the statement."""

import dataclasses
import itertools

import pytest
from attention import attention
from matmul import matmul
from rowwise import rms_norm
from simulate.examples import lowered, random_arguments

from smalti import KernelFault, ir, simulate
from smalti.ir import walk

ORDERING = ir.Barrier, ir.WaitGroup, ir.MbarrierWait, ir.Fence, ir.DependencyWait
PERSISTENT, ONE_TILE = {"persistence": True}, {"persistence": False}
SPLIT = PERSISTENT | {"last_wave": True, "multicast": False}

# The sizes make every ring wrap, and give each persistent block several tiles.
CASES = {
    "matmul-persistent": (matmul, "sm_90a", (256, 256, 256, 128, 128, 64, 3), PERSISTENT | {"multicast": True}),
    "matmul-one-tile": (matmul, "sm_90a", (128, 256, 256, 128, 256, 64, 3), ONE_TILE),
    "matmul-no-producer": (matmul, "sm_90a", (128, 256, 256, 128, 256, 64, 3), {"producer": False}),
    "matmul-last-wave": (matmul, "sm_90a", (640, 128, 128, 128, 128, 32, 2), SPLIT),
    "matmul-sm_80": (matmul, "sm_80", (64, 128, 160, 64, 128, 32, 3, 128), {}),
    "attention-persistent": (attention, "sm_90a", (1, 2, 256, 64, False, 128, 64), PERSISTENT | {"next_tile": False}),
    "attention-causal": (attention, "sm_90a", (1, 1, 384, 64, True, 128, 128), ONE_TILE),
    "attention-sm_80": (attention, "sm_80", (1, 1, 256, 64, True, 64, 64, 2, 128), {}),
    "matmul-sm_100a": (matmul, "sm_100a", (256, 192, 128, 128, 32, 32, 2, 128), SPLIT | {"last_wave": False}),
    "matmul-pairs": (matmul, "sm_100a", (256, 192, 128, 128, 64, 32, 2, 128), PERSISTENT | {"multicast": True}),
    "rms_norm-sm_90a": (rms_norm, "sm_90a", (4, 4096, 2), {}),
    "rms_norm-sm_80": (rms_norm, "sm_80", (2, 1536), {}),
}


def why_it_stays(statement, before, switches):
    """`before` are the ordering statements that come before it."""
    previous = before[-1] if before else None
    match statement:
        case ir.Barrier(name=ir.Sum() | ir.Atom()):
            return "warpgroups take turns at the tensor cores for speed; no result depends on it"
        case ir.Fence("gemm") if _follows_a_gemm_fence(before):
            return "the C++ compiler may move this product's register writes down to here, past the earlier fence"
        case ir.Fence("before_sync" | "after_sync") if not _hands_over_sums(statement, previous):
            return "tcgen05 has its fences at every hand-over, though here another follows, or no sum changes hands"
        case ir.Barrier("warp") if isinstance(previous, ir.Fence) and previous.kind == "before_sync":
            return "the load from tensor memory has just brought the lanes together"
    guards_a_slot = (
        _is_store_wait(statement)
        or (isinstance(statement, ir.Barrier) and statement.scope == "warp" and _is_store_wait(previous))
        or (isinstance(statement, ir.MbarrierWait) and statement.barrier.buffer.name.endswith("empty"))
    )
    if guards_a_slot and switches == ONE_TILE:
        return "it passes at once: it guards a slot that only a block's next tile reuses, as the persistent cases show"
    return None


def _hands_over_sums(fence, previous):
    is_filled = isinstance(previous, ir.MbarrierWait) and previous.barrier.buffer.name.endswith("product_full")
    return is_filled or (
        fence.kind == "before_sync" and isinstance(previous, ir.Fence) and previous.kind == "after_sync"
    )


def _is_store_wait(statement):
    return isinstance(statement, ir.WaitGroup) and statement.queue == "store"


def _follows_a_gemm_fence(before):
    since_wait = itertools.takewhile(lambda each: not isinstance(each, ir.WaitGroup), reversed(before))
    return any(isinstance(each, ir.Fence) and each.kind == "gemm" for each in since_wait)


def without(program, position):
    numbers = itertools.count()

    def drop(step):
        return () if isinstance(step, ORDERING) and next(numbers) == position else None

    kernels = [dataclasses.replace(kernel, body=walk.transform(kernel.body, drop)) for kernel in program.kernels]
    return dataclasses.replace(program, kernels=tuple(kernels))


def is_reported(program, arch):
    try:
        simulate.run(program, random_arguments(program), arch)
    except KernelFault:
        return True
    return False


@pytest.mark.parametrize("case", CASES)
def test_every_deletion_is_reported(case):
    function, arch, arguments, switches = CASES[case]
    program = lowered(function, arch, *arguments, **switches)
    simulate.run(program, random_arguments(program), arch)
    found = [step for kernel in program.kernels for step in walk.find(kernel.body, ORDERING)]
    missed = [position for position in range(len(found)) if not is_reported(without(program, position), arch)]
    reasons = {position: why_it_stays(found[position], found[:position], switches) for position in missed}
    print(f"\n{case}: {len(found) - len(missed)} of {len(found)} deletions reported")
    for position, reason in reasons.items():
        print(f"  {ir.show(found[position])}: {reason}")
    assert len(missed) < len(found)
    assert not [f"{ir.show(found[position])} at {found[position].span}" for position in missed if not reasons[position]]
