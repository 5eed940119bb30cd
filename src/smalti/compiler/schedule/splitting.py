"""Splitting a loop's steps into those in which a mask keeps every element, and the rest.

Solving the mask's condition for all the points of its parallel loop gives a test that all threads agree on. Only
the masking statement goes under that test, so the loop's body is not repeated, and masks at both ends cost no more.
"""

from collections.abc import Iterator
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.uniformity import Uniformity
from smalti.compiler.layout import FragmentLayout
from smalti.ir import Body, Expr, Statement, build, index, values, walk

_WORTHWHILE = 16  # elements for each thread


def split_steps(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    uniformity = Uniformity(kernel)
    repeated = {step for loop in walk.find(kernel.body, ir.For) for step in walk.find(loop.body, ir.Parallel)}

    def split(loop: Statement) -> Body | None:
        if not isinstance(loop, ir.Parallel) or loop not in repeated or _is_load(loop):
            return None
        usual, tests = {}, []
        for condition, truth in _usual_truths(loop.body):
            always = at_every_point(condition if truth else values.negate(condition), loop)
            if always is not None and always is not ir.FALSE and not uniformity.varies(always, at=loop):
                usual[condition] = ir.TRUE if truth else ir.FALSE
                tests.append(always)
        if not tests:
            return None
        assert isinstance(loop.layout, FragmentLayout)
        test = values.all_of(tests)
        unwise = "" if loop.layout.register_count >= _WORTHWHILE else "each thread has few elements"
        unwise = "its loads need their guards anyway" if _guards_loads(loop) else unwise
        if not context.chooses("splitting", loop.span, f"the mask is skipped while {test}", unwise=unwise):
            return None
        plain = tuple(step for step in walk.substitute(loop.body, usual) if not _is_idle(step))
        return build.when(values.negate(test), [loop], [replace(loop, body=plain)] if plain else [])

    return replace(kernel, body=walk.transform(kernel.body, split))


def _is_load(loop: ir.Parallel) -> bool:
    """Whether it fills a shared tile from tensors. Under a branch, it could not be pipelined."""
    scopes = [{buffer.scope for buffer in side(loop)} for side in (effects.reads, effects.writes)]
    return scopes == [{"global"}, {"shared"}]


def _guards_loads(loop: ir.Parallel) -> bool:
    arms = (step for branch in walk.find(loop.body, ir.If) for step in branch.body)
    return any(buffer.scope == "global" for buffer in effects.reads(*arms))


def _usual_truths(body: Body) -> Iterator[tuple[Expr, bool]]:
    """Conditions, each with a guess at what it is for most steps: a mask's rare side is the plainer constant."""
    for step in walk.statements(body):
        if isinstance(step, ir.If):
            masks = all(isinstance(each, ir.Store) and isinstance(each.value, ir.Const) for each in step.body)
            yield from _literals(step.condition, not masks)
        for node in walk.nodes(walk.expressions(step)):
            if isinstance(node, ir.Op) and node.name == "select":
                condition, chosen, otherwise = node.operands
                yield from _literals(condition, _oddness(chosen) <= _oddness(otherwise))


def _oddness(value: Expr) -> float:
    return abs(value.value) if isinstance(value, ir.Const) else -1


def _literals(condition: Expr, truth: bool) -> Iterator[tuple[Expr, bool]]:
    name = condition.name if isinstance(condition, ir.Op) else ""
    if name in ("not", "and" if truth else "or"):
        for operand in condition.operands:
            yield from _literals(operand, truth != (name == "not"))
    else:
        yield condition, truth


def at_every_point(condition: Expr, loop: ir.Parallel) -> Expr | None:
    """A test that implies the condition at all points, if that is an inequality and linear in the loop's variables.

    A sum of the user's numbers may wrap. It is its value at the first point plus an exact rest, if that stays in range.
    """
    margin = values.slack(condition)
    if margin is None or margin.loads or margin.vars.isdisjoint(loop.vars):
        return None
    first = dict.fromkeys(loop.vars, 0)
    exact: dict[Expr, Expr] = {}
    margins: list[Expr] = []
    for term in index.linear(margin)[0]:
        if isinstance(term, ir.Op) and term.dtype is ir.dtypes.INT32 and not term.vars.isdisjoint(loop.vars):
            widened = values.as_index(term)
            exact[term] = walk.substitute(term, first) + (widened - walk.substitute(widened, first))
            margins += exact[term] - term.dtype.limits[0], term.dtype.limits[1] - exact[term]
    worst = [_least(each, loop) for each in (walk.substitute(margin, exact), *margins)]
    inner = walk.defined([loop])
    return values.all_of(values.at_most(0, x) for x in worst) if all(inner.isdisjoint(x.vars) for x in worst) else None


def _least(value: Expr, loop: ir.Parallel) -> Expr:
    terms, offset = index.linear(value)
    for var in loop.vars:
        weight = terms.pop(var, 0)
        offset += weight * (var.low if weight > 0 else var.high)
    return index.combine(terms, offset)


def _is_idle(step: Statement) -> bool:
    return isinstance(step, ir.Store) and step.value is ir.Load(step.buffer, step.indices)
