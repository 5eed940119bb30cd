"""Thread IR by hand. Each statement made here has the line of the test that made it."""

import dataclasses
import sys

import numpy as np

from smalti import ir, simulate
from smalti.ir import build, dtypes, numeric, values, walk

THREAD = ir.Var.ranging("thread", 1024)
BLOCK = ir.Var.ranging("block", 1 << 20)
LANE = THREAD % 32


def tensor(name, dtype, count):
    return build.allocate(name, dtypes.DTYPES[dtype], (count,), "global")


def shared(name, dtype, count):
    return build.allocate(name, dtypes.DTYPES[dtype], (count,), "shared")


def local(name, dtype, count):
    return build.allocate(name, dtypes.DTYPES[dtype], (count,), "local")


def mbarriers(name, count=1):
    return build.allocate(name, dtypes.UINT64, (count,), "barrier")


def view(buffer, dtype):
    dtype = dtypes.DTYPES[dtype]
    count = buffer.count * buffer.dtype.bytes // dtype.bytes
    return ir.Buffer(buffer.name, dtype, (ir.index.lift(count),), buffer.scope, base=buffer)


def run_of(buffer, start=0, count=1):
    return ir.Region.at(buffer, start, count=count)


def whole(buffer):
    return ir.Region.whole(buffer)


get = build.load
lift = ir.index.lift


def flat(parts):
    return tuple(each for part in parts for each in (flat(part) if isinstance(part, tuple | list) else (part,)))


def here(*statements):
    """The statements, with the line of the caller outside this file."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return walk.located(flat(statements), ir.Span(frame.f_code.co_filename, frame.f_lineno))


def put(buffer, index, value):
    return here(build.store(buffer, (index,), value))


def when(condition, *body, otherwise=()):
    return here(ir.If(condition, flat(body), flat(otherwise)))


def only(thread, *body):
    return when(values.equal(THREAD, thread), *body)


def repeat(count, step, kind="unrolled"):
    var = ir.Var.ranging("i", count)
    return here(ir.For(var, lift(0), lift(count), flat([step(var)]), kind))


def spread(source, target, threads):
    """All threads copy a whole buffer between global and shared memory."""

    def step(i):
        index = i * threads + THREAD
        return when(values.less(index, source.count), put(target, index, get(source, index)))

    return repeat(-(-source.count // threads), step, "serial")


def take(source, registers):
    """Each thread fills its registers from its own part of a tensor."""
    return repeat(registers.count, lambda i: put(registers, i, get(source, THREAD * registers.count + i)))


def give(registers, target):
    return repeat(registers.count, lambda i: put(target, THREAD * registers.count + i, get(registers, i)))


def tensor_map(buffer, shape, box, swizzle=0, pitch=None):
    """Of a row-major tensor, innermost dimension first. `pitch` is the elements from one row to the next."""
    strides = np.cumprod([pitch or shape[0], *shape[1:-1]])[: len(shape) - 1] * buffer.dtype.bytes
    lifted = (tuple(map(lift, numbers)) for numbers in (shape, strides.tolist(), box))
    return ir.TensorMap(buffer, buffer.dtype, *lifted, swizzle)


def descriptor(buffer, start, swizzle, leading, stride, transposed=False):
    """Offsets are in bytes, and `start` in elements."""
    low = ir.Address(buffer, (lift(start),), True) // 16 % (1 << 14) + (leading // 16 << 16)
    return ir.Descriptor(low, stride // 16 | {0: 0, 128: 1, 64: 2, 32: 3}[swizzle] << 30, buffer, transposed)


def program(parameters, *body, threads=32, blocks=1, outputs=(), **fields):
    """One kernel. Its shared buffers lie one after another, each at a multiple of 1024 bytes."""
    body, offsets, end = flat(body), {}, 0
    for buffer in walk.buffers(body):
        if buffer.scope in ("shared", "barrier") and buffer.base is None:
            offsets[buffer] = end
            end += -(-buffer.count * buffer.dtype.bytes // 1024) * 1024
    kernel = ir.Kernel("form", (lift(blocks),), (BLOCK,), threads, THREAD, body, offsets=offsets, shared_bytes=end)
    return ir.Program("form", tuple(parameters), (dataclasses.replace(kernel, **fields),), outputs=tuple(outputs))


def arguments(lowered, **given):
    """The given arrays, and for the other tensors arrays of -77."""
    return {
        buffer.name: np.full(buffer.count, -77).astype(numeric.numpy_dtype(buffer.dtype))
        for buffer in lowered.parameters
        if isinstance(buffer, ir.Buffer)
    } | given


def run(lowered, arch="sm_90a", **given):
    arrays = arguments(lowered, **given)
    simulate.run(lowered, arrays, arch)
    return arrays
