"""The PTX instructions whose text depends on their operands. The CUDA and CuTe DSL printers both wrap these."""

from dataclasses import dataclass, replace
from typing import Literal

from smalti import ir
from smalti.emit.expressions import SHORT
from smalti.ir import dtypes
from smalti.ir.dtypes import DType


@dataclass(frozen=True, slots=True)
class Operand:
    """One value, or with a `count` that many registers of a run."""

    name: str
    constraint: Literal["h", "r", "l", "f", "d"]
    access: Literal["", "=", "+"] = ""
    count: int | None = None
    braces: bool = True  # whether a run is written as a vector


@dataclass(frozen=True, slots=True)
class Instruction:
    """`text` names each operand as $name. Those that it writes come first."""

    name: str
    text: str
    operands: tuple[Operand, ...]
    touches_memory: bool = True

    def numbered(self, sigil: str) -> str:
        """The text with the numbers of inline assembly; a run becomes a list in braces."""
        text, first = self.text, 0
        for operand in self.operands:
            numbers = ", ".join(f"{sigil}{first + n}" for n in range(operand.count or 1))
            text = text.replace(f"${operand.name}", f"{{{numbers}}}" if operand.count and operand.braces else numbers)
            first += operand.count or 1
        return text


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def resident_blocks(kernel: ir.Kernel) -> int:
    """The blocks for which a processor must have registers, or 0. Without a number, ptxas ignores setmaxnreg."""
    return kernel.blocks_per_processor or int(ir.walk.contains(kernel.body, ir.SetRegisters))


def _type(dtype: DType) -> str:
    return SHORT[dtype].replace("i", "s")


def _factor_type(dtype: DType) -> str:
    return "tf32" if dtype is dtypes.FLOAT32 else _type(dtype)


def _constraint(dtype: DType) -> Literal["h", "r", "l", "f", "d"]:
    if dtype.is_float and dtype.bits >= 32:
        return "f" if dtype.bits == 32 else "d"
    return "l" if dtype.bits == 64 else "r" if dtype.bits == 32 else "h"


def _run(name: str, region: ir.Region, access: Literal["", "=", "+"] = "", as_bits: bool = False) -> Operand:
    dtype = region.buffer.dtype
    count = region.extents[0] * dtype.bytes // max(4, dtype.bytes)
    return Operand(
        name, "r" if dtype.bits < 32 or (as_bits and dtype.bits == 32) else _constraint(dtype), access, count
    )


def matrix_move(move: ir.MatrixMove) -> Instruction:
    """Operands: the registers, and the address of the row."""
    loading = move.target.buffer.scope == "local"
    local = move.target if loading else move.source
    registers = Operand("registers", "r", "=" if loading else "", local.extents[0] * local.buffer.dtype.bytes // 4)
    verb, suffix = "ldmatrix" if loading else "stmatrix", f"x{registers.count}{'.trans' * move.transposed}"
    text = f"{verb}.sync.aligned.m8n8.{suffix}.shared.b16 {'$registers, [$row]' if loading else '[$row], $registers'};"
    return Instruction(f"{verb}_{suffix.replace('.', '_')}", text, (registers, Operand("row", "r")))


def mma(product: ir.Mma) -> Instruction:
    """Operands: total, left, right."""
    left, right, total = product.left.buffer.dtype, product.right.buffer.dtype, product.total.buffer.dtype
    types = f"{_type(total)}.{_factor_type(left)}.{_factor_type(right)}"
    text = f"mma.sync.aligned.m16n8k{32 // left.bytes}.row.col.{types}.{_type(total)} $total, $left, $right, $total;"
    factors = _run("left", product.left, as_bits=True), _run("right", product.right, as_bits=True)
    return Instruction(f"mma_{types.replace('.', '_')}", text, (_run("total", product.total, "+"), *factors), False)


def wgmma(product: ir.Wgmma) -> Instruction:
    """Operands: total, left (a run or a descriptor), right (a descriptor), and whether to accumulate."""
    left, right = product.left, product.right
    dtype = left.buffer.dtype
    shape = f"m64n{2 * product.total.extents[0]}k{32 // dtype.bytes}"
    types = f"{_type(product.total.buffer.dtype)}.{_factor_type(dtype)}.{_factor_type(right.buffer.dtype)}"
    transposes = [int(side.transposed) for side in (left, right) if isinstance(side, ir.Descriptor)]
    assert dtype.bits == 16 or not any(transposes), "only 16-bit operands can be transposed"
    flags = "".join(f", {flag}" for flag in [1, 1] * dtype.is_float + transposes * (dtype.bits == 16))
    text = (
        "{ .reg .pred keep; setp.ne.b32 keep, $accumulate, 0; "
        f"wgmma.mma_async.sync.aligned.{shape}.{types} $total, $left, $right, keep{flags}; }}"
    )
    first = _run("left", left, as_bits=True) if isinstance(left, ir.Region) else Operand("left", "l")
    operands = _run("total", product.total, "+"), first, Operand("right", "l"), Operand("accumulate", "r")
    form = "r" * isinstance(left, ir.Region) + "".join("st"[flag] for flag in transposes)
    return Instruction(f"wgmma_{shape}_{types.replace('.', '_')}_{form}", text, operands, False)


def tensor_move(move: ir.TensorLoad | ir.TensorStore) -> Instruction:
    """Operands: the tile, the map, the corner, and for a load the barrier."""
    corner = [Operand(f"{axis}_start", "r") for axis in "xyzuv"[: len(move.corner)]]
    box = f"[$map, {{{', '.join(f'${operand.name}' for operand in corner)}}}]"
    verb, operands = f"cp.async.bulk.tensor.{len(corner)}d", (Operand("tile", "r"), Operand("map", "l"), *corner)
    if isinstance(move, ir.TensorStore):
        return Instruction(
            f"store_box_{len(corner)}d", f"{verb}.global.shared::cta.bulk_group {box}, [$tile];", operands
        )
    verb += ".shared::cluster.global.mbarrier::complete_tx::bytes" + ".multicast::cluster" * bool(move.blocks)
    mask, name = (f", {move.blocks}", f"_to_{move.blocks}") if move.blocks else ("", "")
    text = f"{verb} [$tile], {box}, [$barrier]{mask};"
    return Instruction(f"load_box_{len(corner)}d{name}", text, (*operands, Operand("barrier", "r")))


def coordinate(start: ir.Expr) -> ir.Expr:
    """TMA takes 32 bits. A box that starts beyond them lies outside the tensor, and must stay there."""
    low, high = dtypes.INT32.limits
    return ir.index.minimum(ir.index.maximum(start, low), high)


def vector_add(move: ir.AtomicAddMove, arch: str) -> Instruction | None:
    """Operands: the address, and the registers. None if the GPU has no such instruction."""
    dtype, registers = move.source.buffer.dtype, _run("registers", move.source)
    oldest = 75 if dtype is dtypes.FLOAT16 and registers.count == 1 else 90
    if not dtype.is_float or dtype.bits not in (16, 32) or move.source.extents[0] < 2 or capability(arch) < oldest:
        return None
    kind = f"{f'v{registers.count}.' * (registers.count != 1)}{_type(dtype)}{'x2' * (dtype.bits == 16)}"
    text = f"red.global.add.{'noftz.' * (dtype.bits == 16)}{kind} [$at], $registers;"
    value = replace(registers, braces=registers.count != 1)
    return Instruction(f"add_{kind.replace('.', '_')}", text, (Operand("at", "l"), value))


def atomic(update: ir.Atomic, arch: str) -> Instruction | None:
    """Operands: the result if there is one, the address, the expected value, the value.

    None if the GPU has no such instruction. Sequential consistency needs a fence before it too.
    """
    dtype, operation = update.buffer.dtype, update.operation
    kind = _atomic_type(operation, dtype, arch)
    if kind is None:
        return None
    order = update.order.replace("seq_cst", "acq_rel")
    if operation in ("load", "store"):
        only = "acquire" if operation == "load" else "release"
        order = only if order in (only, "acq_rel") else "relaxed"
    shared = update.buffer.scope == "shared"
    reach = "cta.shared" if shared else "sys.global" if update.reach == "system" else "gpu.global"
    constraint = _constraint(dtype)
    old, at, value = (
        Operand("old", constraint, "="),
        Operand("at", "r" if shared else "l"),
        Operand("value", constraint),
    )
    verb = {"exchange": "exch"}.get(operation, operation)
    operands: tuple[Operand, ...]
    if operation == "load":
        head, operands = f"ld.{order}.{reach}", (old, at)
    elif operation == "store":
        head, operands = f"st.{order}.{reach}", (at, value)
    elif update.result is None and order in ("relaxed", "release") and operation not in ("exchange", "cas"):
        head, operands = f"red.{order}.{reach}.{verb}", (at, value)
    else:
        expected = [Operand("expected", constraint)] * (operation == "cas")
        head, operands = f"atom.{order}.{reach}.{verb}", (old, at, *expected, value)
    text = f"{head}.{kind} {', '.join('[$at]' if each is at else f'${each.name}' for each in operands)};"
    return Instruction(f"{head.replace('.', '_')}_{SHORT[dtype]}", text, operands)


def _atomic_type(operation: str, dtype: DType, arch: str) -> str | None:
    if operation in ("load", "store", "cas"):
        return f"b{dtype.bits}" if dtype.bits >= 16 else None
    if operation == "add" and (dtype is dtypes.FLOAT16 or (dtype is dtypes.BFLOAT16 and capability(arch) >= 90)):
        return f"noftz.{_type(dtype)}"
    if dtype.bits < 32 or (dtype.is_float and operation not in ("add", "exchange")):
        return None
    if operation == "add":
        return _type(dtype).replace("s", "u")
    return _type(dtype) if operation in ("min", "max") else f"b{dtype.bits}"


def requirement(statement: ir.Statement) -> tuple[str, str] | None:
    """The oldest architecture that has the statement's instruction, and what to call it, if not all have."""
    if isinstance(statement, ir.Wgmma):
        return "sm_90a", "wgmma"
    if isinstance(statement, ir.TensorLoad | ir.TensorStore):
        return "sm_90", "TMA"
    if isinstance(statement, ir.MatrixMove) and statement.source.buffer.scope == "local":
        return "sm_90", "stmatrix"
    if isinstance(statement, ir.Mma):
        dtype = statement.left.buffer.dtype
        oldest = "sm_90" if dtype.bits == 64 else "sm_89" if dtype.is_float and dtype.bits == 8 else "sm_80"
        return oldest, f"mma for {dtype}"
    return None


def has(arch: str, oldest: str) -> bool:
    """Whether `arch` has what came with `oldest`. What came with a name that ends in "a" is for that one alone."""
    return arch == oldest if oldest.endswith("a") else capability(arch) >= capability(oldest)
