"""Operands that a loop computes, such as widened weights, go to the tensor cores from registers.

Only a left operand can. So if the right one is computed, the kernel multiplies the transposes, and its accumulators
lie transposed in their registers. That also turns a few rows, which would not fill a wgmma, into a few columns.
"""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects, gemms, resources
from smalti.compiler.analysis.context import Context
from smalti.compiler.prepare.operands import copy_matrix, is_whole_fragment, whole_matrix
from smalti.compiler.targets import Chip, Tiling, tensor_cores
from smalti.ir import Body, Buffer, Gemm, Matrix, Statement, build, walk


def operands_to_registers(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    products = walk.find(kernel.body, Gemm)
    if not products or context.chip.mfma or not context.is_on("tensor_cores") or context.is_on("transform", False):
        return kernel
    planner = _Planner(kernel, context.chip)
    chosen = {gemm: gemm for gemm in products}
    if reason := planner.gain_of_swapping():
        if context.chooses("swapping", products[0].span, f"the transposes are multiplied, {reason}"):
            chosen = {gemm: _swapped(gemm) for gemm in products}
    moved: dict[Buffer, Buffer] = {}
    for buffer in dict.fromkeys(gemm.a.buffer for gemm in chosen.values()):
        readers = {old: new for old, new in chosen.items() if buffer.root in effects.reads(old)}
        if all(new.b.buffer is not buffer and planner.suits_registers(old, new) for old, new in readers.items()):
            if context.chooses("register_operands", next(iter(readers)).span, f"{buffer.name} stays in registers"):
                moved[buffer] = replace(buffer, scope="fragment") if buffer.scope == "shared" else buffer

    def rule(step: Statement) -> Body | None:
        if not isinstance(step, Gemm):
            return None
        gemm = chosen[step]
        if gemm.a.buffer not in moved or gemm.a.dims == (0, 1):
            return (gemm,)
        turned = _in_registers(gemm)
        return copy_matrix(gemm.a, turned.a), turned

    if not moved and chosen[products[0]] is products[0]:
        return kernel
    return replace(kernel, body=walk.rename(walk.transform(kernel.body, rule), moved))


def _swapped(gemm: Gemm) -> Gemm:
    a, b, total = (replace(each, dims=each.dims[::-1]) for each in (gemm.b, gemm.a, gemm.accumulator))
    return replace(gemm, a=a, b=b, accumulator=total, policy="square")


def _in_registers(gemm: Gemm) -> Gemm:
    left = gemm.a.buffer
    return replace(gemm, a=whole_matrix(build.allocate(f"{left.name}_turned", left.dtype, gemm.a.shape, "fragment")))


class _Planner:
    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        self._kernel, self._chip = kernel, chip
        self._threads = dict(effects.steps(kernel.body, kernel.threads))
        self._products = walk.find(kernel.body, Gemm)
        self._threads_of = {gemm.accumulator.buffer: self._threads[gemm] for gemm in self._products}
        self._users = effects.users(kernel.body)
        self._plain = gemms.plain_buffers(kernel.body) | gemms.exact_tiles(kernel.body)
        self._totals = {gemm.accumulator.buffer.root for gemm in self._products}
        self._results = gemms.made_from_products(kernel.body)

    def gain_of_swapping(self) -> str:
        """Nothing, if it gains nothing. All gemms swap or none, so that their accumulators' layouts still agree."""
        if not all(map(self._may_swap, self._products)) or not self._results.isdisjoint(self._kernel.layouts):
            return ""
        if any(self.suits_registers(gemm, gemm) for gemm in self._products):
            return ""
        if any(self.suits_registers(gemm, _swapped(gemm)) for gemm in self._products):
            is_kept = all(self._is_wide(_swapped(gemm)) >= self._is_wide(gemm) for gemm in self._products)
            return "so that the computed operand is the left one" if is_kept else ""
        if walk.contains(self._kernel.body, ir.Reduce) or any(
            each.b.buffer.scope != "shared" for each in self._products
        ):
            return ""
        if all(gemm.height is not None and self._is_wide(_swapped(gemm)) for gemm in self._products):
            return "whose width each launch can choose"
        fills = all(self._is_wide(_swapped(gemm)) > self._is_wide(gemm) for gemm in self._products)
        return "which fill a wgmma" if fills else ""

    def _may_swap(self, gemm: Gemm) -> bool:
        is_plain = gemm.wait and gemm.a.buffer.scope == "shared" and gemm.b.buffer.root not in self._results
        return is_plain and is_whole_fragment(gemm.accumulator) and self._tiling(gemm) is not None

    def _tiling(self, gemm: Gemm) -> Tiling | None:
        threads = self._threads_of[gemm.accumulator.buffer]
        if gemms.obstacle(gemm, threads, self._chip) or 0 in (*gemm.a.shape, *gemm.b.shape):
            return None
        return gemms.choose_tiling([gemm], threads, True, self._plain, self._chip)[0]

    def _is_wide(self, gemm: Gemm) -> bool:
        return (tiling := self._tiling(gemm)) is not None and tiling.instruction != "mma"

    def suits_registers(self, original: Gemm, gemm: Gemm) -> bool:
        """For the left operand of `gemm`, which is the `original` or its transpose."""
        left, threads = gemm.a.buffer, self._threads[original]
        if not gemm.wait or gemm.a.shape[1] % tensor_cores.depth(left.dtype) or not self._is_computed(gemm.a, original):
            return False
        tiling = self._tiling(_in_registers(gemm))
        if tiling is None or tiling.warps_m * self._chip.warp != threads:  # other warps would repeat the work, or idle
            return False
        is_narrow = bool(self._chip.tcgen05) and gemm.accumulator.shape[1] == tensor_cores.COLUMNS
        if tiling.instruction == "tcgen05" or self._is_wide(original) > (tiling.instruction == "wgmma" or is_narrow):
            return False
        size = sum(each.count * each.dtype.bytes for each in (left, *self._totals)) // (4 * threads)
        return size + resources.SCALAR_REGISTERS <= resources.register_limit(threads, 1, self._chip)

    def _is_computed(self, operand: Matrix, gemm: Gemm) -> bool:
        """Whether the gemm's own step makes all of it, in a way that any thread can."""
        buffer = operand.buffer
        if buffer.base or len(buffer.shape) != 2 or not operand.region.is_whole or buffer in self._results:
            return False
        if buffer.scope == "fragment":
            return buffer not in self._kernel.layouts and self._are_in_one_step(self._users[buffer])
        if buffer.scope != "shared" or buffer in self._plain:
            return False
        writer, *readers = self._users[buffer]
        if not all(isinstance(each, Gemm) for each in readers) or not self._are_in_one_step([writer, *readers]):
            return False
        if not isinstance(writer, ir.Parallel | ir.Copy) or writer.layout or writer.ordering().completion != "at once":
            return False
        inputs = effects.reads(writer)
        is_free = not any(each.scope == "fragment" for each in inputs & {*self._results, *self._kernel.layouts})
        return (
            is_free and effects.writes(writer) == {buffer} == effects.overwritten(writer) and not any(_streams(writer))
        )

    def _are_in_one_step(self, steps: list[Statement]) -> bool:
        loops = (each for each in self._threads if isinstance(each, ir.For | ir.While))
        return any(set(steps) <= set(loop.body) for loop in loops)


def _streams(writer: ir.Parallel | ir.Copy) -> Iterator[ir.Region]:
    """Its reads of whole tiles of global memory, which want wider accesses than an operand's layout has."""
    loop = build.as_loop(writer) if isinstance(writer, ir.Copy) else writer
    inner = walk.defined(loop.body)
    for region in walk.effects(loop).reads:
        used = {var for start in region.start for var in start.vars}
        is_grouped = region.start and not any(var in ir.index.linear(region.start[-1])[0] for var in loop.vars)
        if region.buffer.scope == "global" and (used & inner or used >= set(loop.vars)) and not is_grouped:
            yield region
