"""TMA descriptors that are made by hand, for C functions to use."""

from typing import Any

from smalti import ir
from smalti.ir import dtypes, index
from smalti.language import buffers, scalars, tracer
from smalti.language.scalars import Number
from smalti.language.tracer import fail

_ELEMENTS = ("uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16")
_TYPES = {code: dtypes.DTYPES[name] for code, name in enumerate(_ELEMENTS)}  # by CUtensorMapDataType
_SWIZZLES = {0: 0, 1: 32, 2: 64, 3: 128}
_MOST_DIMENSIONS, _LONGEST_SIDE, _ALIGNMENT = 5, 256, 16


def create_tma_descriptor(data_type: int, rank: int, address: Any, *numbers: Number) -> ir.TensorMap:
    """An argument for T.call_extern, which C takes as a `const CUtensorMap&`.

    As for cuTensorMapEncodeTiled, `numbers` are the shape, the strides in bytes, the box and the steps within it, each
    with `rank` entries from the innermost on, and then the codes for interleaving, swizzle, L2 promotion and fill.
    """
    kind = tracer.choose("data type of a tensor map", data_type, _TYPES)
    part = buffers.part_of(address, "the address of T.create_tma_descriptor")
    tensor = part.tile.memory.root
    if tensor.scope != "global" or tensor.address is not None or any(index.constant(at) != 0 for at in part.indices):
        fail("a tensor map starts where a global tensor does", "Pass `tensor.data`, and move the box's corner.")
    if not 1 <= rank <= _MOST_DIMENSIONS or len(numbers) != 4 * rank + 4:
        fail(
            f"a tensor map has 1 to {_MOST_DIMENSIONS} dimensions and 4 numbers for each, and 4 more",
            "Give the shape, strides, box and steps, then the interleaving, swizzle, L2 promotion and fill.",
        )
    shape, strides, sides, steps = (numbers[start : start + rank] for start in range(0, 4 * rank, rank))
    interleaving, code, _, fill = numbers[-4:]
    for step in steps:
        tracer.choose("step within a box", step, {1: None})
    tracer.choose("interleaving", interleaving, {0: None})
    tracer.choose("fill", fill, {0: None})
    swizzle = tracer.choose("swizzle", code, _SWIZZLES)
    box = tuple(scalars.static(side, "a side of the box", least=1) for side in sides)
    row, distances = box[0] * kind.bytes, tuple(map(scalars.as_index, strides[1:]))
    is_aligned = all((index.constant(each) or 0) % _ALIGNMENT == 0 for each in (row, *distances))
    if max(box) > _LONGEST_SIDE or row > (swizzle or row) or not is_aligned:
        fail(
            f"TMA cannot move a box of {box} with these strides",
            f"Use sides up to {_LONGEST_SIDE}, rows no longer than the swizzle, and multiples of {_ALIGNMENT} bytes.",
        )
    return ir.TensorMap(
        tensor, kind, tuple(map(scalars.as_index, shape)), distances, tuple(map(ir.index.lift, box)), swizzle
    )
