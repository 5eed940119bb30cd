"""A small kernel for each form of each instruction that the simulator models. Each writes the tensor `out`.

The inputs are small whole numbers, so that every result is exact, whatever the order of a sum.
"""

import dataclasses
import itertools
import math
import zlib

import numpy as np
from simulate import pipeline
from simulate.thread_ir import (
    BLOCK,
    LANE,
    THREAD,
    arguments,
    descriptor,
    get,
    give,
    lift,
    local,
    mbarriers,
    only,
    program,
    put,
    repeat,
    run_of,
    shared,
    spread,
    take,
    tensor,
    tensor_map,
    view,
    when,
    whole,
)

from smalti import ir
from smalti.ir import dtypes, numeric, values
from smalti.ir.dtypes import DTYPES

FORMS = {}


def form(*choices):
    """Register a builder for each tuple of arguments."""

    def register(builder):
        for choice in choices or [()]:
            FORMS["-".join([builder.__name__, *map(str, choice)])] = lambda choice=choice: builder(*choice)
        return builder

    return register


def inputs(name, lowered):
    """NumPy's legacy generator gives the same numbers in every version."""
    random, given = np.random.RandomState(zlib.crc32(name.encode())), {}
    for buffer in lowered.parameters:
        dtype = buffer.dtype
        low, high = (-4, 4) if dtype.is_float else (max(-1000, dtype.limits[0]), min(1000, dtype.limits[1]))
        numbers = random.randint(low, high + 1, buffer.count)
        if dtype is dtypes.FLOAT32 and buffer.name == "left":  # bits that TF32 keeps, and the ones below them
            numbers = numbers * (1 + random.randint(0, 32, buffer.count) / 2**13)
        given[buffer.name] = numbers.astype(numeric.numpy_dtype(dtype))
    return arguments(lowered, **given)


@form(
    *itertools.product(("index", "xor", "up", "down"), (32, 8), ("int32",)),
    ("xor", 32, "float64"),
    ("up", 4, "float16"),
)
def shuffle(kind, width, dtype):
    data, out, result = tensor("data", dtype, 64), tensor("out", dtype, 64), ir.Var("result", DTYPES[dtype])
    moved = ir.Shuffle(result, kind, get(data, THREAD), THREAD * 7 % 19, width)
    return program([data, out], moved, put(out, THREAD, result), threads=64)


@form()
def shuffle_in_part_of_a_warp():
    data, out, result = tensor("data", "int32", 32), tensor("out", "int32", 32), ir.Var("result", dtypes.INT32)
    moved = ir.Shuffle(result, "xor", get(data, THREAD), lift(5), 32, values.const(0xFFFF, dtypes.UINT32))
    return program([data, out], when(values.less(THREAD, 16), moved, put(out, THREAD, result)))


@form(("any",), ("all",), ("ballot",))
def vote(kind):
    data, out = tensor("data", "int32", 100), tensor("out", "uint32", 100)
    result = ir.Var("result", dtypes.UINT32 if kind == "ballot" else dtypes.BOOL)
    holds = values.less(get(data, THREAD), THREAD // 32 * 1001 - 1001)
    return program([data, out], ir.Vote(result, kind, holds), put(out, THREAD, result), threads=100)


@form(
    *itertools.product(("add", "min", "max", "and", "or", "xor"), ("int32",), ("global", "shared")),
    *itertools.product(("add",), ("float32", "float16", "bfloat16", "float64", "int64"), ("global",)),
    *itertools.product(("add", "max"), ("float32", "float16", "int64"), ("shared",)),
    ("max", "uint32", "global"),
    ("min", "float32", "global"),
)
def atomic(operation, dtype, scope):
    data, out = tensor("data", dtype, 64), tensor("out", dtype, 23)
    cells = out if scope == "global" else shared("cells", dtype, 23)
    update = ir.Atomic(operation, cells, (THREAD % 23,), get(data, THREAD))
    staged = spread(out, cells, 64), ir.Barrier(), update, ir.Barrier(), spread(cells, out, 64)
    return program([data, out], update if scope == "global" else staged, threads=64)


@form(("add",), ("exchange",), ("cas",), ("load",), ("store",))
def atomic_with_result(operation):
    data, out = tensor("data", "int32", 32), tensor("out", "int32", 64)
    old = None if operation == "store" else ir.Var("old", dtypes.INT32)
    expected = ir.Var("expected", dtypes.INT32) if operation == "cas" else None
    guess = [ir.Let(expected, values.cast(get(out, THREAD) + THREAD % 2, dtypes.INT32))] if expected else []
    update = ir.Atomic(operation, out, (THREAD,), get(data, THREAD), old, "acq_rel", expected)
    return program([data, out], guess, update, put(out, 32 + THREAD, old or 0))


@form(("float32", 2), ("float32", 4), ("float16", 2), ("float16", 8), ("bfloat16", 4))
def vector_add(dtype, count):
    data, out, held = tensor("data", dtype, 32 * count), tensor("out", dtype, 4 * count), local("held", dtype, count)
    return program([data, out], take(data, held), ir.AtomicAddMove(whole(held), run_of(out, THREAD % 4 * count, count)))


@form((2,), (4,), (8,), (16,))
def vector_move(size):
    data, out = tensor("data", "uint8", 32 * size), tensor("out", "uint8", 32 * size)
    tile, held = shared("tile", "uint8", 32 * size), whole(local("held", "uint8", size))

    def row(buffer, step):
        return run_of(buffer, THREAD * step % 32 * size, size)

    there = ir.Move(row(data, 3), held), ir.Move(held, row(tile, 5))
    return program([data, out], there, ir.Barrier("warp"), ir.Move(row(tile, 7), held), ir.Move(held, row(out, 1)))


@form(*[(name,) for name in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int32")])
def rounding(dtype):
    """Numbers of 11 bits, so that many are ties, from below the least subnormal to past the largest value."""
    data, out = tensor("data", "int32", 1024), tensor("out", dtype, 1024)
    scale = values.reinterpret(values.cast((THREAD % 64 + 87) * (1 << 23), dtypes.INT32), dtypes.FLOAT32)
    number = values.cast(get(data, THREAD) * 5 + 1, dtypes.FLOAT32)
    return program([data, out], put(out, THREAD, values.apply("mul", (number, scale), dtypes.FLOAT32)), threads=1024)


@form(*itertools.product(("device", "system"), ("ordered", "fenced")))
def hand_over(scope, how):
    """The first block gives a row to the second. The flag holds no number as large as `ready` before."""
    data, flag, out = tensor("data", "int32", 32), tensor("flag", "int32", 1), tensor("out", "int32", 64)
    seen, ready, fences = ir.Var("seen", dtypes.INT32), lift(5000), [ir.Fence(scope)] * (how == "fenced")
    tell = ir.Atomic("store", flag, (lift(0),), ready, None, "relaxed" if fences else "release", scope=scope)
    look = ir.Atomic("load", flag, (lift(0),), ready, seen, "relaxed" if fences else "acquire", scope=scope)
    poll = repeat(100_000, lambda _: (look, when(values.equal(seen, ready), ir.Jump("break"))), "serial")
    send = put(out, THREAD, get(data, THREAD)), ir.Barrier(), only(0, fences, tell)
    receive = only(0, poll, fences), ir.Barrier(), put(out, 32 + THREAD, get(out, 31 - THREAD))
    return program([data, flag, out], when(values.equal(BLOCK, 0), send, otherwise=receive), blocks=2)


@form()
def registers_change_hands():
    data, out = tensor("data", "int32", 384), tensor("out", "int32", 384)
    change = when(values.less(THREAD, 128), ir.SetRegisters(40, False), otherwise=[ir.SetRegisters(232, True)])
    return program([data, out], change, put(out, THREAD, get(data, 383 - THREAD)), threads=384)


@form()
def groups_of_copies():
    data, out, tile = tensor("data", "int32", 96), tensor("out", "int32", 96), shared("tile", "int32", 96)
    rows = [32 * row + THREAD for row in range(3)]
    copies = [(ir.AsyncMove(run_of(data, 95 - at), run_of(tile, at)), ir.Commit("copy")) for at in rows]
    uses = [(ir.WaitGroup("copy", 2 - row), put(out, at, get(tile, at))) for row, at in enumerate(rows)]
    return program([data, out], copies, uses)


@form((4,), (8,), (16,))
def async_copy(size):
    count = size // 2
    data, out = tensor("data", "int16", 32 * count), tensor("out", "int16", 32 * count)
    tile = shared("tile", "int16", 32 * count)
    runs = run_of(data, (31 - THREAD) * count, count), run_of(tile, THREAD * count, count)
    copy = ir.AsyncMove(*runs, values.less(THREAD % 5, 4))
    return program([data, out], copy, ir.Commit("copy"), ir.WaitGroup("copy"), ir.Barrier(), spread(tile, out, 32))


@form()
def arrival_after_copies():
    data, out, tile = tensor("data", "int32", 128), tensor("out", "int32", 128), shared("tile", "int32", 128)
    full = run_of(mbarriers("full"))
    return program(
        [data, out],
        only(0, ir.InitBarrier(full, 32)),
        ir.Barrier(),
        ir.AsyncMove(run_of(data, THREAD * 4, 4), run_of(tile, (31 - THREAD) * 4, 4)),
        ir.Arrive(full, after_copies=True),
        ir.MbarrierWait(full, lift(0)),
        spread(tile, out, 32),
    )


@form(*itertools.product((1, 2, 4), (False, True)))
def load_matrix(count, transposed):
    data, out = tensor("data", "int16", 256), tensor("out", "int16", 64 * count)
    tile, held = shared("tile", "int16", 256), local("held", "int16", 2 * count)
    moved = ir.MatrixMove(run_of(tile, LANE * 5 % 32 * 8, 8), whole(held), transposed)
    return program([data, out], spread(data, tile, 32), ir.Barrier(), moved, give(held, out))


@form(*itertools.product((1, 2, 4), (False, True)))
def store_matrix(count, transposed):
    data, out = tensor("data", "int16", 64 * count), tensor("out", "int16", 64 * count)
    tile, held = shared("tile", "int16", 64 * count), local("held", "int16", 2 * count)
    moved = ir.MatrixMove(whole(held), run_of(tile, LANE * 5 % (8 * count) * 8, 8), transposed)
    return program([data, out], take(data, held), moved, ir.Barrier(), spread(tile, out, 32))


_PRODUCTS = [
    ("float16", "float16", "float32"),
    ("float16", "float16", "float16"),
    ("bfloat16", "bfloat16", "float32"),
    ("float32", "float32", "float32"),
    ("float8_e4m3fn", "float8_e4m3fn", "float32"),
    ("float8_e5m2", "float8_e4m3fn", "float32"),
    ("int8", "int8", "int32"),
    ("uint8", "int8", "int32"),
]


@form(*_PRODUCTS, ("float64", "float64", "float64"))
def mma(*names):
    counts = 16 // DTYPES[names[0]].bytes, 8 // DTYPES[names[0]].bytes, 4
    sides = list(zip(("left", "right", "out"), names, counts, strict=True))
    tensors = [tensor(name, dtype, 32 * count) for name, dtype, count in sides]
    held = [local(f"held_{name}", dtype, count) for name, dtype, count in sides]
    return program(tensors, list(map(take, tensors, held)), ir.Mma(*map(whole, held)), give(held[2], tensors[2]))


def _wgmma(names, width, left_layout, right_layout, accumulate=True):
    """A layout is a descriptor's start, swizzle, two offsets and transposition, or None for registers."""
    size, out = DTYPES[names[0]].bytes, tensor("out", names[2], 64 * width)
    total, tensors, sides, body = local("total", names[2], width // 2), [], [], []
    for name, dtype, layout in zip(("left", "right"), names, (left_layout, right_layout), strict=False):
        tensors.append(tensor(name, dtype, (16384 if layout else 2048) // size))
        if layout:
            tile = shared(f"{name}_tile", dtype, 16384 // size)
            body += spread(view(tensors[-1], "uint32"), view(tile, "uint32"), 128)
            sides.append(descriptor(tile, layout[0] // size, *layout[1:]))
        else:
            sides.append(whole(local("held", dtype, 16 // size)))
            body += take(tensors[-1], sides[-1].buffer)
    return program(
        [*tensors, out],
        body,
        take(out, total),
        (ir.Fence("proxy"), ir.Barrier(), ir.Pin(whole(total)), ir.Fence("gemm")),
        ir.Wgmma(*sides, whole(total), values.const(accumulate, dtypes.BOOL)),
        (ir.Commit("gemm"), ir.WaitGroup("gemm"), ir.Pin(whole(total))),
        give(total, out),
        threads=128,
    )


def _layout(swizzle, transposed):
    """With gaps and a start in mid-pattern, so that no field of the descriptor can stand in for another."""
    if transposed:
        return 1024, swizzle, 3072 if swizzle else 128, 2048 if swizzle == 128 else 1024 if swizzle else 384, True
    return 1024 + max(0, swizzle - 32), swizzle, 16 if swizzle else 256, 1024 if swizzle else 640, False


@form(*itertools.product((0, 32, 64, 128), ("k", "mn"), ("k", "mn")))
def wgmma_layout(swizzle, left, right):
    width = 128 if (swizzle, left, right) == (128, "k", "mn") else 72 if left == right else 40
    return _wgmma(_PRODUCTS[0], width, _layout(swizzle, left == "mn"), _layout(swizzle, right == "mn"))


@form(*[(*names, left) for names in _PRODUCTS for left in ("shared", "registers")])
def wgmma_dtypes(*choice):
    return _wgmma(choice[:3], 16, _layout(128, False) if choice[3] == "shared" else None, _layout(64, False))


@form(("float8_e4m3fn", "float8_e5m2", "float16"), ("uint8", "uint8", "int32"), ("bfloat16", "bfloat16", "float32"))
def widest_wgmma(*names):
    return _wgmma(names, 256, None, (0, 32, 16, 256, False))


@form()
def wgmma_that_overwrites():
    return _wgmma(_PRODUCTS[2], 24, None, _layout(128, True), accumulate=False)


@form()
def wgmma_from_a_later_row():
    """The swizzle follows the address, not the row's number."""
    return _wgmma(_PRODUCTS[0], 8, (384, 128, 16, 1024, False), (128, 64, 16, 512, False))


_BOXES = {
    "plain": ("int16", (40, 9), (24, 5), (8, 2), 0),
    "swizzle32": ("int16", (72, 20), (16, 16), (8, 1), 32),
    "swizzle64": ("int32", (36, 20), (16, 16), (4, 1), 64),
    "swizzle128": ("uint8", (160, 20), (128, 16), (16, 1), 128),
    "overhang": ("int16", (72, 20), (64, 8), (32, 15), 128),
    "ragged": ("int16", (67, 6), (16, 8), (56, 1), 0),
    "1d": ("int32", (50,), (32,), (24,), 0),
    "3d": ("float16", (24, 5, 3), (16, 4, 2), (16, 2, 2), 32),
    "4d": ("int64", (4, 3, 3, 3), (2, 2, 2, 2), (2, 2, 0, 1), 0),
    "5d": ("int32", (8, 2, 3, 2, 3), (4, 2, 2, 2, 2), (4, 0, 2, 1, 1), 0),
}
_BEFORE = ("int16", (72, 20), (32, 8), (-8, -3), 64)


def _box(name, tensor_name):
    dtype, shape, box, corner, swizzle = _BOXES.get(name, _BEFORE)
    per_piece = 16 // DTYPES[dtype].bytes
    pitch = -(-shape[0] // per_piece) * per_piece
    described = tensor_map(tensor(tensor_name, dtype, pitch * math.prod(shape[1:])), shape, box, swizzle, pitch)
    return described, tuple(map(lift, corner)), dtype, math.prod(box)


@form(*[(name, 0) for name in (*_BOXES, "before")], ("swizzle128", 384))
def tensor_load(name, offset):
    described, corner, dtype, count = _box(name, "data")
    out, tile, full = tensor("out", dtype, count), shared("tile", dtype, count + offset), run_of(mbarriers("full"))
    load = ir.TensorLoad(described, corner, run_of(tile, offset, count), full)
    return program(
        [described.tensor, out],
        only(0, ir.PrefetchMap(described), ir.InitBarrier(full, 1), ir.Fence("barriers")),
        ir.Barrier(),
        only(0, ir.ExpectTx(full, lift(count * out.dtype.bytes)), load, ir.Arrive(full)),
        ir.MbarrierWait(full, lift(0)),
        only(0, repeat(count, lambda i: put(out, i, get(tile, offset + i)), "serial")),
    )


@form(*[(name,) for name in _BOXES])
def tensor_store(name):
    described, corner, dtype, count = _box(name, "out")
    data, tile = tensor("data", dtype, count), shared("tile", dtype, count)
    stored = ir.TensorStore(described, corner, whole(tile)), ir.Commit("store"), ir.WaitGroup("store")
    return program([data, described.tensor], spread(data, tile, 32), ir.Fence("proxy"), ir.Barrier(), only(0, stored))


@form()
def multicast():
    """Each block of two fetches half of a tile for both, then tells its peer."""
    data, out, tile = tensor("data", "int32", 512), tensor("out", "int32", 1024), shared("tile", "int32", 256)
    barriers = mbarriers("barriers", 2)
    full, done = run_of(barriers, 0), run_of(barriers, 1)
    half = run_of(tile, BLOCK % 2 * 128, 128)
    load = ir.TensorLoad(tensor_map(data, (32, 16), (32, 4), 128), (lift(0), BLOCK * 4), half, full, 3)
    return program(
        [data, out],
        only(0, ir.InitBarrier(full, 1), ir.InitBarrier(done, 1), ir.Fence("barriers")),
        ir.Barrier("cluster"),
        only(0, ir.ExpectTx(full, lift(1024)), load, ir.Arrive(full)),
        ir.MbarrierWait(full, lift(0)),
        repeat(8, lambda i: put(out, BLOCK * 256 + i * 32 + THREAD, get(tile, i * 32 + THREAD))),
        only(0, ir.Arrive(done, 1 - BLOCK % 2)),
        ir.MbarrierWait(done, lift(0)),
        blocks=4,
        cluster=(2, 1, 1),
    )


@form(("mbarrier",), ("named",))
def relay(kind):
    """One warp hands rows to another through one slot."""
    data, out, slot = tensor("data", "int32", 160), tensor("out", "int32", 160), shared("slot", "int32", 32)
    barriers = mbarriers("barriers", 2)
    full, empty = run_of(barriers, 0), run_of(barriers, 1)

    def send(i):
        write = put(slot, LANE, get(data, i * 32 + LANE))
        if kind == "named":
            return write, ir.Barrier(name=lift(1), threads=64, wait=False), ir.Barrier(name=lift(2), threads=64)
        return ir.MbarrierWait(empty, (i + 1) % 2), write, ir.Arrive(full)

    def receive(i):
        read = put(out, i * 32 + LANE, get(slot, 31 - LANE))
        if kind == "named":
            return ir.Barrier(name=lift(1), threads=64), read, ir.Barrier(name=lift(2), threads=64, wait=False)
        return ir.MbarrierWait(full, i % 2), read, ir.Barrier("warp"), only(32, ir.Arrive(empty))

    return program(
        [data, out],
        only(0, ir.InitBarrier(full, 32), ir.InitBarrier(empty, 1)),
        ir.Barrier(),
        when(values.less(THREAD, 32), repeat(5, send, "serial"), otherwise=repeat(5, receive, "serial")),
        threads=64,
    )


@form()
def barrier_after_a_warp_has_ended():
    data, out, tile = tensor("data", "int32", 100), tensor("out", "int32", 100), shared("tile", "int32", 100)
    return program(
        [data, out],
        when(values.less(THREAD, 32), ir.Jump("return")),
        put(tile, THREAD, get(data, THREAD)),
        ir.Barrier(),
        put(out, THREAD, get(tile, 131 - THREAD)),
        threads=100,
    )


@form()
def grid_barrier():
    data, out = tensor("data", "int32", 160), tensor("out", "int32", 160)
    index = BLOCK * 32 + THREAD
    steps = put(data, index, get(data, index) + index), ir.Barrier("grid"), put(out, index, get(data, 159 - index))
    return program([data, out], steps, blocks=5)


@form()
def pipelined_product():
    return dataclasses.replace(pipeline.product(5), outputs=())
