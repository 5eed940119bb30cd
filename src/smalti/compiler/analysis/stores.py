"""Which copies to global memory may land at any time before the kernel ends."""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import boxes, effects
from smalti.compiler.layout import FragmentLayout, SharedLayout
from smalti.compiler.targets import Tiling
from smalti.ir import Body, Region, Statement, index, walk


def unordered_stores(body: Body) -> set[Statement]:
    """The copies whose targets nothing else in the block reads or writes, not even their own other steps."""
    if walk.contains(body, ir.Extern) or any(each.among == "grid" for each in walk.find(body, ir.Barrier)):
        return set()
    if any(each.kind in ("device", "system") for each in walk.find(body, ir.Fence)):
        return set()
    if any(each.order != "relaxed" or each.result for each in walk.find(body, ir.Atomic)):
        return set()  # another block may be told that the elements are ready
    users = effects.users(body)
    result: set[Statement] = set()

    def visit(body: Body, loops: list[Statement]) -> None:
        for step in body:
            if isinstance(step, ir.Copy) and step.target.buffer.scope == "global":
                is_alone = users[step.target.buffer.root].count(step) == 1  # rotation repeats statements
                if (
                    is_alone
                    and _moves_on(step.target, loops)
                    and all(_is_apart(step, each) for each in users[step.target.buffer.root])
                ):
                    result.add(step)
            repeats = isinstance(step, ir.While) or (isinstance(step, ir.For) and step.kind != "blocks")
            for inner in walk.bodies(step):
                visit(inner, [*loops, step] if repeats else loops)

    visit(body, [])
    return result


def _moves_on(region: Region, loops: list[Statement]) -> bool:
    """Whether each step of the nested loops has a region of its own."""
    counters = {getattr(loop, "var", None) for loop in loops}
    changing = walk.defined(loops[:1])
    told: set[ir.Expr] = set()
    for start, reach in zip(region.start, region.extents, strict=True):
        terms = [
            (abs(weight), term) for term, weight in index.linear(start)[0].items() if term.loads or term.vars & changing
        ]
        for weight, term in sorted(terms, key=lambda item: item[0]):
            if weight < reach:
                break
            reach += weight * (term.high - term.low)
        else:
            told.update(term for _, term in terms)
    return counters <= told


def _is_apart(copy: ir.Copy, other: Statement) -> bool:
    if other is copy:
        return copy.source.buffer.root is not copy.target.buffer.root
    read, written = effects.step_effects(other)
    return not any(effects.may_overlap(copy.target, region) for region in read + written)


def warp_tiling(layout: FragmentLayout) -> Tiling | None:
    """The tiling whose accumulator has this layout, if there is one with no padding."""
    if len(layout.shape) != 2:
        return None
    warps = layout.thread_count // 32
    tilings = (Tiling((layout.shape[0], layout.shape[1]), down, warps // down) for down in range(1, warps + 1))
    return next((each for each in tilings if not each.is_padded and each.total() == layout), None)


def relay_boxes(copy: ir.Copy, relay: ir.Buffer, layout: SharedLayout) -> boxes.Boxes | str:
    """One box of a copy from a fragment, whose relay has the shape (warps, slots, rows, columns)."""
    sides = dict(zip(copy.target.dims, relay.shape[2:], strict=True))
    one = index.lift(1)
    tensor = replace(copy.target, extent=tuple(sides.get(dim, one) for dim in range(len(copy.target.start))))
    return boxes.cut(tensor, replace(Region.whole(relay), extent=(one, one, *relay.shape[2:])), layout)
