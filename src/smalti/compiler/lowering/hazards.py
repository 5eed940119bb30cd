"""When two accesses to shared or global memory need a barrier between them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from smalti import ir
from smalti.compiler.analysis import effects, gemms
from smalti.compiler.layout import FragmentLayout
from smalti.compiler.lowering.allocation import size_of
from smalti.compiler.lowering.matrices import may_move_matrices
from smalti.compiler.targets import Chip
from smalti.ir import Buffer, Expr, Region, Statement, Var, build, index, walk


@dataclass(frozen=True, slots=True)
class Touch:
    """An access. Two with the same `owner` reach any one element from the same thread, if both reach it."""

    region: Region
    writes: bool
    owner: Hashable = None
    by_engine: bool = False  # TMA or wgmma, which see other writes only after a proxy fence

    @property
    def root(self) -> Buffer:
        return self.region.buffer.root


class Hazards:
    def __init__(self, kernel: ir.Kernel, chip: Chip) -> None:
        self._chip = chip
        self._spans = {each: (start, start + size_of(kernel, each)) for each, start in kernel.offsets.items()}
        self._written = effects.writes(*kernel.body)
        escaped = walk.escaped(kernel.body)
        self._escaped = [Region.whole(buffer) for buffer in self._spans if buffer in escaped]
        self._known: dict[Statement, list[Touch]] = {}

    def share_memory(self, first: Buffer, second: Buffer) -> bool:
        if first not in self._spans or second not in self._spans:
            return first is second
        (a, b), (c, d) = self._spans[first], self._spans[second]
        return a < d and c < b

    def conflict(self, earlier: Touch, later: Touch) -> bool:
        if not (earlier.writes or later.writes):
            return False
        if earlier.root is not later.root:
            return self.share_memory(earlier.root, later.root)
        same_thread = earlier.owner is not None and earlier.owner == later.owner
        return not same_thread and effects.may_overlap(earlier.region, later.region)

    def touches(self, step: Statement, thread: Var) -> list[Touch]:
        """Of a tile operation, or of a statement without its bodies."""
        if step not in self._known:
            self._known[step] = [touch for touch in dict.fromkeys(self._touches(step, thread)) if self._matters(touch)]
        return self._known[step]

    def _matters(self, touch: Touch) -> bool:
        return touch.root.scope == "shared" or (touch.root.scope == "global" and touch.root in self._written)

    def _touches(self, step: Statement, thread: Var) -> Iterator[Touch]:
        if isinstance(step, ir.Copy) and step.via != "tma":
            step = build.as_loop(step)
        if isinstance(step, ir.Parallel):
            assert isinstance(step.layout, FragmentLayout)
            by_warps = may_move_matrices(step, self._chip)  # then lanes reach each other's elements
            for inner in walk.statements(step.body):
                for touch in self._per_thread(inner, step.vars, step.layout):
                    yield replace(touch, owner=None) if by_warps else touch
        elif isinstance(step, ir.TileOp | ir.Wait):
            engine = isinstance(step, ir.Copy) or gemms.is_wgmma(step)
            read, written = walk.own_effects(step)
            yield from (Touch(region, False, by_engine=engine) for region in read)
            for region in written:  # each warp guards its own part of a relay, and TMA stores are never ordered
                is_private = isinstance(step, ir.Copy) and (
                    region.buffer is step.relay or region.buffer.scope == "global"
                )
                yield Touch(region, True, "private" if is_private else None, engine)
        else:
            yield from self._per_thread(step, (thread,), None)

    def _per_thread(self, step: Statement, names: tuple[Var, ...], layout: FragmentLayout | None) -> Iterator[Touch]:
        if isinstance(step, ir.Extern):
            yield from (Touch(region, True) for region in self._escaped)
        read, written = walk.own_effects(step)
        if isinstance(step, ir.Atomic):  # atomics need no order among themselves, unless a result shows it
            is_blind = step.result is None or step.buffer.scope == "global"
            yield Touch(
                read[0], bool(written), ("atomic", step.operation if step.result is None else "") if is_blind else None
            )
            read, written = read[1:], ()
        for regions, writes in (read, False), (written, True):
            for region in regions:
                is_shared = layout is not None and layout.replicas > 1 and not writes and not self._only_first(step)
                yield Touch(region, writes, None if is_shared else _owner(region, names, layout))

    @staticmethod
    def _only_first(step: Statement) -> bool:
        """Whether only the first replica of a loop's step runs this statement."""
        return isinstance(step, ir.Store) and step.buffer.scope in ("shared", "global")


def _owner(region: Region, names: tuple[Var, ...], layout: FragmentLayout | None) -> Hashable:
    """How to tell from an element which step or thread touched it; None if one cannot."""
    places = [_place(region.start, var) for var in names if var.high > 0]
    return None if None in places else (region.buffer, layout or names, tuple(places))


def _place(indices: tuple[Expr, ...], var: Var) -> tuple[int, int] | None:
    for dim, position in enumerate(indices):
        weight = index.linear(position)[0].get(var, 0)
        if weight > 0 and position // weight % (var.high + 1) is var:
            return dim, weight
    return None
