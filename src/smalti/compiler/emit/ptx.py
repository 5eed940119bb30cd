"""NVIDIA's instruction table, in PTX. The CUDA and CuTe DSL printers both wrap these."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from smalti import ir
from smalti.compiler.emit.expressions import SHORT
from smalti.ir import dtypes
from smalti.ir.dtypes import DType

Constraint: TypeAlias = Literal["h", "r", "l", "f", "d"]


@dataclass(frozen=True, slots=True)
class Operand:
    """One value, or with a `count` that many registers of a run."""

    name: str
    constraint: Constraint
    access: Literal["", "=", "+"] = ""
    count: int | None = None
    braces: bool = True  # whether a run is written as a vector

    @property
    def is_pointer(self) -> bool:
        return self.count is not None or (self.constraint == "l" and self.name in ("at", "map"))


@dataclass(frozen=True, slots=True)
class Instruction:
    """`text` names each operand as $name, or a part of a run as $name[start:stop]. Those that it writes come first.

    Unless it is `volatile`, its results depend on its operands alone.
    """

    name: str
    text: str
    operands: tuple[Operand, ...]
    touches_memory: bool = True
    volatile: bool = True

    def numbered(self, sigil: str) -> str:
        """The text with the numbers of inline assembly; a run becomes a list in braces."""
        firsts = itertools.accumulate((operand.count or 1 for operand in self.operands), initial=0)
        named = {operand.name: (operand, first) for operand, first in zip(self.operands, firsts, strict=False)}

        def written(use: re.Match[str]) -> str:
            operand, first = named[use[1]]
            positions = range(int(use[2] or 0), int(use[3] or operand.count or 1))
            numbers = ", ".join(f"{sigil}{first + position}" for position in positions)
            return f"{{{numbers}}}" if operand.count and operand.braces else numbers

        return re.sub(r"\$([a-z]\w*)(?:\[(\d+):(\d+)\])?", written, self.text)


_AWAIT = "{{ .reg .pred over; again: mbarrier.{}.b64 over, [$barrier], $parity; @!over bra again; }}"
_ORDERING = {  # by the generation that brought them; their operands have 32 bits
    "sm_70": {
        "fence_block": "fence.acq_rel.cta;",
        "fence_device": "fence.acq_rel.gpu;",
        "fence_system": "fence.acq_rel.sys;",
        "order_device": "fence.sc.gpu;",
        "order_system": "fence.sc.sys;",
        "sync_named": "bar.sync $name, $threads;",
        "arrive_named": "bar.arrive $name, $threads;",
    },
    "sm_80": {
        "commit_copy": "cp.async.commit_group;",
        "barrier_init": "mbarrier.init.shared.b64 [$barrier], $arrivals;",
        "arrive": "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [$barrier]; }",
        "arrive_after_copies": "cp.async.mbarrier.arrive.noinc.shared.b64 [$barrier];",
        "await": _AWAIT.format("test_wait.parity.shared"),
    },
    "sm_90": {
        "sync_cluster": "barrier.cluster.arrive; barrier.cluster.wait;",
        "fence_proxy": "fence.proxy.async.shared::cta;",
        "fence_global_proxy": "fence.proxy.async.global;",
        "fence_code": "pmevent.mask 0;",  # it signals no event, but ptxas schedules nothing across it
        "fence_barriers": "fence.mbarrier_init.release.cluster;",
        "arrive": "mbarrier.arrive.shared::cta.b64 _, [$barrier];",
        "arrive_at": "{ .reg .b32 far; mapa.shared::cluster.u32 far, $barrier, $block;"
        " mbarrier.arrive.shared::cluster.b64 _, [far]; }",
        "expect": "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$barrier], $size;",
        "expect_and_arrive": "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $size;",
        "await": _AWAIT.format("try_wait.parity.shared::cta"),
        "dependency_wait": "griddepcontrol.wait;",
        "launch_dependents": "griddepcontrol.launch_dependents;",
        "commit_store": "cp.async.bulk.commit_group;",
    },
    "sm_100": {
        "fence_before_sync": "tcgen05.fence::before_thread_sync;",
        "fence_after_sync": "tcgen05.fence::after_thread_sync;",
    },
    "sm_90a": {"fence_gemm": "wgmma.fence.sync.aligned;", "commit_gemm": "wgmma.commit_group.sync.aligned;"},
}
_WAITS = {
    "copy": "cp.async.wait_group",
    "gemm": "wgmma.wait_group.sync.aligned",
    "store": "cp.async.bulk.wait_group.read",
}
_APPROXIMATE = {"exp2": "ex2", "log2": "lg2", "sqrt": "sqrt", "rsqrt": "rsqrt", "reciprocal": "rcp"}

PEER = Instruction(
    "peer",
    "{ .reg .u64 near; cvt.u64.u32 near, $start; cvta.shared.u64 near, near; mapa.u64 $far, near, $block; }",
    (Operand("far", "l", "="), Operand("start", "r"), Operand("block", "r")),
    touches_memory=False,
    volatile=False,
)
"""The generic address, in another block of the cluster, of what has this address in shared memory."""

ELECT = Instruction(
    "elect", "{ .reg .pred is; elect.sync _|is, -1; selp.b32 $one, 1, 0, is; }", (Operand("one", "r", "="),), False
)
DISCARD = Instruction("discard", "discard.global.L2 [$at], 128;", (Operand("at", "l"),))
PREFETCH_MAP = Instruction("prefetch_map", "prefetch.tensormap [$map];", (Operand("map", "l"),), False)


@functools.cache
def fixed(arch: str) -> tuple[Instruction, ...]:
    """The instructions of an architecture that have one form each."""
    texts = {name: text for oldest, added in _ORDERING.items() if has(arch, oldest) for name, text in added.items()}
    ordering = [
        Instruction(name, text, tuple(Operand(operand, "r") for operand in re.findall(r"\$(\w+)", text)))
        for name, text in texts.items()
    ]
    return *ordering, *_arithmetic(arch)


def _arithmetic(arch: str) -> Iterator[Instruction]:
    def function(name: str, text: str, result: Constraint = "f", operand: Constraint = "f") -> Instruction:
        return Instruction(name, text, (Operand("y", result, "="), Operand("x", operand)), False, False)

    def pack(short: str, modifier: str, constraint: Constraint) -> Instruction:
        operands = Operand("pair", constraint, "=", 1, False), Operand("first", "f"), Operand("second", "f")
        text = f"cvt.rn.{modifier}{short}x2.f32 $pair, $second, $first;"
        return Instruction(f"pack_{short}", text, operands, False, False)

    def of_three(name: str, verb: str, table: str = "") -> Instruction:
        operands = Operand("y", "r", "="), *(Operand(each, "r") for each in "abc")
        return Instruction(name, f"{verb} $y, $a, $b, $c{table};", operands, False, False)

    yield from (function(f"fast_{name}", f"{verb}.approx.ftz.f32 $y, $x;") for name, verb in _APPROXIMATE.items())
    yield function("from_f16", "cvt.f32.f16 $y, $x;", operand="h")
    yield function("to_f16", "cvt.rn.f16.f32 $y, $x;", result="h")
    if has(arch, "sm_75"):
        yield function("fast_tanh", "tanh.approx.f32 $y, $x;")
    if has(arch, "sm_80"):
        yield from (function("to_bf16", "cvt.rn.bf16.f32 $y, $x;", "h"), pack("bf16", "", "r"), pack("f16", "", "r"))
        yield from (of_three(f"fma_{short}x2", f"fma.rn.{short}x2") for short in ("f16", "bf16"))
        yield of_three("and_xor", "lop3.b32", ", 0x6a")  # from C, ptxas makes two, since each has room for one constant
    if has(arch, "sm_89"):  # 8-bit floats are converted in pairs
        for short in ("e4m3", "e5m2"):
            yield pack(short, "satfinite.", "h")
            yield function(f"to_{short}_pair", f"cvt.rn.satfinite.{short}x2.f32 $y, 0f00000000, $x;", result="h")
        yield function("from_e4m3_pair", "cvt.rn.f16x2.e4m3x2 $y, $x;", "r", "h")


def wait(statement: ir.WaitGroup) -> Instruction:
    name, operation = f"wait_{statement.queue}_{statement.pending}", _WAITS[statement.queue]
    if statement.landed:
        name, operation = f"{name}_landed", operation.removesuffix(".read")
    return Instruction(name, f"{operation} {statement.pending};", ())


def set_registers(statement: ir.SetRegisters) -> Instruction:
    name, verb = ("raise", "inc") if statement.increase else ("lower", "dec")
    text = f"setmaxnreg.{verb}.sync.aligned.u32 {statement.count};"
    return Instruction(f"{name}_registers_to_{statement.count}", text, (), False)


def copy_async(size: int, partly: bool) -> Instruction:
    """Operands: the target, the address, and if `partly` the bytes to read. Only 16 bytes can skip the L1 cache."""
    operands = Operand("tile", "r"), Operand("at", "l"), *[Operand("given", "r")] * partly
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$tile], [$at], {size}{', $given' * partly};"
    return Instruction(f"copy_async_{size}{'_or_zeros' * partly}", text, operands)


def store_vector(size: int, is_global: bool) -> Instruction:
    """Operands: the address, and the registers. NVVM splits some vectors that are stored in C."""
    operands = Operand("at", "l"), Operand("registers", "r", count=size // 4)
    name, space = ("store", ".global") if is_global else ("store_anywhere", "")
    return Instruction(f"{name}_{size}", f"st{space}.v{size // 4}.b32 [$at], $registers;", operands)


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def resident_blocks(kernel: ir.Kernel) -> int:
    """The blocks for which a processor must have registers, or 0. Without a number, ptxas ignores setmaxnreg."""
    return kernel.blocks_per_processor or int(ir.walk.contains(kernel.body, ir.SetRegisters))


def _type(dtype: DType) -> str:
    return SHORT[dtype].replace("i", "s")


def _factor_type(dtype: DType) -> str:
    return "tf32" if dtype is dtypes.FLOAT32 else _type(dtype)


def _constraint(dtype: DType) -> Constraint:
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


def mma(product: ir.Mma, arch: str) -> Instruction:
    """Operands: total, left, right."""
    left, right, total = product.a.buffer.dtype, product.b.buffer.dtype, product.accumulator.buffer.dtype
    types = f"{_type(total)}.{_factor_type(left)}.{_factor_type(right)}"
    sums = _run("total", product.accumulator, "+")
    factors = _run("left", product.a, as_bits=True), _run("right", product.b, as_bits=True)
    # Turing's instructions go half as far along k, and for integers over half of the rows.
    depths, bands = (1, 1) if has(arch, "sm_80") else (2, 2 if left.is_integer else 1)
    verb = f"mma.sync.aligned.m{16 // bands}n8k{32 // left.bytes // depths}.row.col.{types}.{_type(total)}"
    pieces = []
    for depth, band in itertools.product(range(depths), range(bands)):
        kept = _part(sums, band, bands)
        sides = _part(factors[0], depth * bands + band, depths * bands), _part(factors[1], depth, depths)
        pieces.append(f"{verb} {kept}, {sides[0]}, {sides[1]}, {kept};")
    return Instruction(f"mma_{types.replace('.', '_')}", " ".join(pieces), (sums, *factors), False)


def scaled_mma(product: ir.Mma) -> Instruction:
    """Operands: total, left, right, and the scales of those two."""
    left, right = (
        "e2m1" if side.buffer.dtype.is_integer else _type(side.buffer.dtype) for side in (product.a, product.b)
    )
    depth, is_fine = 64 if left == "e2m1" else 32, product.scale_block < 32
    kind = "mxf4nvf4" if is_fine else "mxf4" if left == "e2m1" else "mxf8f6f4"
    text = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.kind::{kind}.block_scale.scale_vec::{depth // product.scale_block}X"
        f".f32.{left}.{right}.f32.{'ue4m3' if is_fine else 'ue8m0'}"
        " $total, $left, $right, $total, $left_scales, {0, 0}, $right_scales, {0, 0};"
    )
    runs = _run("total", product.accumulator, "+"), _run("left", product.a), _run("right", product.b)
    scales = Operand("left_scales", "r"), Operand("right_scales", "r")
    return Instruction(f"mma_{kind}_{left}_{right}", text, (*runs, *scales), False)


def try_cancel(request: ir.TryCancel) -> Instruction:
    verb = "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
    text = f"{verb}{'.multicast::cluster::all' * request.multicast}.b128 [$response], [$barrier];"
    return Instruction(
        f"try_cancel{'_for_all' * request.multicast}", text, (Operand("response", "r"), Operand("barrier", "r"))
    )


def query_cancel(query: ir.QueryCancel) -> Instruction:
    """Operands: the answer, and the response's address."""
    verb, axis = "clusterlaunchcontrol.query_cancel", "" if query.axis is None else "xyz"[query.axis]
    text = (
        "{ .reg .pred taken; .reg .b128 bits; .reg .b32 found; ld.shared.b128 bits, [$response];"
        f" {verb}.is_canceled.pred.b128 taken, bits; selp.u32 found, 1, 0, taken;"
        + f" @taken {verb}.get_first_ctaid::{axis}.b32.b128 found, bits;" * bool(axis)
        + " mov.b32 $answer, found; }"
    )
    return Instruction(f"cancelled{axis and f'_{axis}'}", text, (Operand("answer", "r", "="), Operand("response", "r")))


def _part(run: Operand, number: int, parts: int) -> str:
    size = (run.count or 1) // parts
    return f"${run.name}[{number * size}:{(number + 1) * size}]"


def wgmma(product: ir.Wgmma) -> Instruction:
    """Operands: total, left (a run or a descriptor), right (a descriptor), and whether to accumulate."""
    left, right = product.a, product.b
    dtype = left.buffer.dtype
    shape = f"m64n{2 * product.accumulator.extents[0]}k{32 // dtype.bytes}"
    types = f"{_type(product.accumulator.buffer.dtype)}.{_factor_type(dtype)}.{_factor_type(right.buffer.dtype)}"
    transposes = [int(side.transposed) for side in (left, right) if isinstance(side, ir.Descriptor)]
    assert dtype.bits == 16 or not any(transposes), "only 16-bit operands can be transposed"
    flags = "".join(f", {flag}" for flag in [1, 1] * dtype.is_float + transposes * (dtype.bits == 16))
    text = (
        "{ .reg .pred keep; setp.ne.b32 keep, $accumulate, 0; "
        f"wgmma.mma_async.sync.aligned.{shape}.{types} $total, $left, $right, keep{flags}; }}"
    )
    first = _run("left", left, as_bits=True) if isinstance(left, ir.Region) else Operand("left", "l")
    operands = _run("total", product.accumulator, "+"), first, Operand("right", "l"), Operand("accumulate", "r")
    form = "r" * isinstance(left, ir.Region) + "".join("st"[flag] for flag in transposes)
    return Instruction(f"wgmma_{shape}_{types.replace('.', '_')}_{form}", text, operands, False)


def tensor_move(move: ir.TensorLoad | ir.TensorStore, arch: str) -> Instruction:
    """Operands: the tile, the map, the corner, and for a load the barrier."""
    corner = [Operand(f"{axis}_start", "r") for axis in "xyzuv"[: len(move.corner)]]
    box = f"[$map, {{{', '.join(f'${operand.name}' for operand in corner)}}}]"
    verb, operands = f"cp.async.bulk.tensor.{len(corner)}d", (Operand("tile", "r"), Operand("map", "l"), *corner)
    if isinstance(move, ir.TensorStore):
        return Instruction(
            f"store_box_{len(corner)}d", f"{verb}.global.shared::cta.bulk_group {box}, [$tile];", operands
        )
    # On sm_120, ptxas makes a call of a load that might be for another block.
    space = "cta" if has(arch, "sm_120") and not move.blocks else "cluster"
    verb += f".shared::{space}.global.mbarrier::complete_tx::bytes" + ".multicast::cluster" * bool(move.blocks)
    mask, name = (f", {move.blocks}", f"_to_{move.blocks}") if move.blocks else ("", "")
    text = f"{verb} [$tile], {box}, [$barrier]{mask};"
    if move.paired:  # bit 24 of an address tells the blocks of a pair apart
        name, load = "_for_pair", f"{verb}.cta_group::2 [$tile], {box}, [first];"
        text = f"{{ .reg .b32 first; and.b32 first, $barrier, 0xFEFFFFFF; {load} }}"
    return Instruction(f"load_box_{len(corner)}d{name}", text, (*operands, Operand("barrier", "r")))


def coordinate(start: ir.Expr) -> ir.Expr:
    """TMA takes 32 bits. A box that starts beyond them lies outside the tensor, and must stay there."""
    low, high = dtypes.INT32.limits
    return ir.index.minimum(ir.index.maximum(start, low), high)


def vector_add(move: ir.AtomicAddMove, arch: str) -> Instruction | None:
    """Operands: the address, and the registers. None if the GPU has no such instruction."""
    dtype, registers = move.source.buffer.dtype, _run("registers", move.source)
    oldest = 70 if dtype is dtypes.FLOAT16 and registers.count == 1 else 90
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
    if kind is None or update.is_wide:
        return None
    order = update.order.replace("seq_cst", "acq_rel")
    if operation in ("load", "store"):
        only = "acquire" if operation == "load" else "release"
        order = only if order in (only, "acq_rel") else "relaxed"
    shared = update.buffer.scope == "shared"
    scope = "cta.shared" if shared else "sys.global" if update.scope == "system" else "gpu.global"
    constraint = _constraint(dtype)
    old, at, value = (
        Operand("old", constraint, "="),
        Operand("at", "r" if shared else "l"),
        Operand("value", constraint),
    )
    verb = {"exchange": "exch"}.get(operation, operation)
    operands: tuple[Operand, ...]
    if operation == "load":
        head, operands = f"ld.{order}.{scope}", (old, at)
    elif operation == "store":
        head, operands = f"st.{order}.{scope}", (at, value)
    elif update.result is None and order in ("relaxed", "release") and operation not in ("exchange", "cas"):
        head, operands = f"red.{order}.{scope}.{verb}", (at, value)
    else:
        expected = [Operand("expected", constraint)] * (operation == "cas")
        head, operands = f"atom.{order}.{scope}.{verb}", (old, at, *expected, value)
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
    if isinstance(statement, ir.TensorLoad | ir.TensorStore | ir.PrefetchMap):
        return "sm_90", "TMA"
    if isinstance(statement, ir.MatrixMove):
        return ("sm_90", "stmatrix") if statement.source.buffer.scope == "local" else ("sm_75", "ldmatrix")
    if isinstance(statement, ir.TryCancel | ir.QueryCancel):
        return "sm_100", "cluster launch control"
    if isinstance(statement, ir.Mma):
        dtype = statement.a.buffer.dtype
        if dtype.is_integer or dtype is dtypes.FLOAT16:
            return "sm_75", f"mma for {dtype}"
        return {64: "sm_90", 8: "sm_89"}.get(dtype.bits, "sm_80"), f"mma for {dtype}"
    return None


def has(arch: str, oldest: str) -> bool:
    """Whether `arch` has what came with `oldest`. What came with a name that ends in "a" is for that one alone."""
    return arch == oldest if oldest.endswith("a") else capability(arch) >= capability(oldest)
