"""Whether the threads that reach a tile operation name one slice, which they can then share, or each their own."""

from typing import Any

import numpy as np

from smalti import ir
from smalti.ir import index, numeric, values, walk
from smalti.language import tracer

_COARSENING = ("floordiv", "truncdiv", "shr", "and")  # by a constant, which may make neighbours alike


def differs(*bounds: ir.Expr) -> bool:
    """Whether a bound can be seen to follow from the thread index, and to differ among the threads that get here."""
    launch = tracer.launch()
    if tracer.current().parallel or not any(map(launch.is_from_thread, bounds)):
        return False
    threads = _present()
    return any(_differs(each, threads) for each in bounds)


def require_shared(what: str, *bounds: ir.Expr) -> None:
    if differs(*bounds):
        tracer.fail(
            f"{what} differs between the threads that share it",
            "Give each group of threads its own branch, or index the elements in a T.serial loop.",
        )


def _table(node: ir.Expr, threads: Any) -> Any:
    """Its value in each of these threads, or None if it depends on more than their indices."""
    thread = tracer.launch().thread
    if node.vars != {thread} or any(isinstance(part, ir.Load | ir.Address) for part in walk.nodes([node])):
        return None
    with np.errstate(all="ignore"):
        return numeric.evaluate(node, {thread: threads})


def _present() -> Any:
    """The threads that the open branches let in. None count if a shuffle, a vote or a jump may have picked some."""
    launch, blocks = tracer.launch(), list(tracer.current().block.outward())
    threads, before = np.arange(launch.thread.high + 1), [each for block in blocks[::-1] for each in block.body()]
    exchanged: set[ir.Var] = set()
    for each in walk.statements(before):
        if isinstance(each, ir.Shuffle | ir.Vote) or (isinstance(each, ir.Let) and each.value.vars & exchanged):
            exchanged.update(walk.bound(each))
    conditions = [part for block in blocks if block.side for part in values.conjuncts(block.side[0])]
    exits = [each.condition for each in before if isinstance(each, ir.If) and walk.contains([each], ir.Jump)]
    if any(each.vars & exchanged for each in conditions + exits) or any(each.vars == {launch.thread} for each in exits):
        return threads[:0]
    for condition in conditions:
        if (holds := _table(condition, threads)) is not None:
            threads = threads[holds]
    return threads


def _differs(node: ir.Expr, threads: Any) -> bool:
    if (table := _table(node, threads)) is not None:
        return bool((table != table[:1]).any())
    if (value := tracer.launch().source_of(node)) is not None:
        return _differs(value, threads)
    parts, operation = node.operands, walk.operation_of(node)
    if isinstance(node, ir.Sum):
        own = {term: weight for term, weight in node.terms if _table(term, threads) is not None}
        parts = index.weighted(own.items()), *(term for term in parts if term not in own)
    elif operation in _COARSENING and any(isinstance(part, ir.Const) for part in parts):
        launch = tracer.launch()
        leaves = [each for each in (*node.vars, *walk.loads([node])) if each is not launch.thread]
        known = {each: values.cast(launch.source_of(each) or index.lift(0), each.dtype) for each in leaves}
        if not any(launch.is_from_thread(each) and launch.source_of(each) is None for each in leaves):
            parts = (walk.substitute(node, known),)
    return any(_differs(part, threads) for part in parts if part is not node)
