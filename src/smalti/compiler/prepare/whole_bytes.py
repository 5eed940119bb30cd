"""A 4-bit element is stored by two atomics on its byte, so loops take their steps in pairs, and store whole bytes."""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.partial_stores import as_one_store, with_partial_stores
from smalti.ir import Body, Statement, Var, index, walk


def store_whole_bytes(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    def rule(loop: Statement) -> Body | None:
        if not isinstance(loop, ir.Parallel | ir.For) or not any(map(_is_on_a_byte, walk.find(loop.body, ir.Atomic))):
            return None
        if any(a is not b and kernel.may_alias(a, b) for a in effects.writes(loop) for b in effects.touches(loop)):
            return None
        if (body := _joined(loop.body)) != loop.body:
            return (replace(loop, body=body),)
        paired = _in_pairs(loop)
        return (paired,) if paired else None

    has_halves = any(map(_is_on_a_byte, walk.find(kernel.body, ir.Atomic)))
    return replace(kernel, body=walk.transform(kernel.body, rule)) if has_halves else kernel


def _is_on_a_byte(step: Statement) -> bool:
    if not isinstance(step, ir.Atomic) or step.result or (step.order, step.scope) != ("relaxed", "device"):
        return False
    return step.operation in ("and", "or") and step.buffer.dtype.bits == 8


def _is_straight(body: Body) -> bool:
    return all(isinstance(step, ir.Let | ir.Store | ir.If) or _is_on_a_byte(step) for step in walk.statements(body))


def _joined(body: Body) -> Body:
    """With one store for each tensor of which the body only clears and sets the two halves of one byte."""
    if not _is_straight(body):
        return body
    parts = [atomic for each in with_partial_stores(body) if isinstance(each, tuple) for atomic in each]
    for tensor in dict.fromkeys(atomic.buffer for atomic in parts):
        halves = [atomic for atomic in parts if atomic.buffer is tensor]
        if len(halves) == 4 and halves == [step for step in body if tensor.root in effects.touches(step)]:
            loaded = (load.buffer.root for load in walk.loads(walk.expressions(halves[1])))
            if effects.writes(*body).isdisjoint(loaded) and (store := as_one_store(*halves)):
                body = tuple(store if step is halves[-1] else step for step in body if step not in halves[:-1])
    return body


def _in_pairs(loop: ir.Parallel | ir.For) -> Statement | None:
    """The loop with two steps of its last variable in each, if they then store whole bytes."""
    var, count = (loop.var, loop.stop - loop.start) if isinstance(loop, ir.For) else (loop.vars[-1], loop.extents[-1])
    if not index.is_multiple(count, 2) or not _is_straight(loop.body) or getattr(loop, "layout", None):
        return None
    tiles = (step for step in walk.find(loop.body, ir.Store) if step.buffer.scope != "local")
    if not all(any(var in position.vars for position in step.indices) for step in tiles):
        return None
    pair = Var.ranging(var.name, count // 2)
    even = pair * 2 + (loop.start if isinstance(loop, ir.For) else 0)
    if (body := _both_steps(loop.body, var, even)) is None:
        return None
    if isinstance(loop, ir.For):
        return replace(loop, var=pair, start=index.lift(0), stop=count // 2, body=body)
    return replace(loop, vars=(*loop.vars[:-1], pair), extents=(*loop.extents[:-1], count // 2), body=body)


def _both_steps(body: Body, var: Var, even: ir.Expr) -> Body | None:
    """The names and the mask that come first are shared, where they are the same in both."""
    head, rest = body[0], body[1:]
    versions = {walk.substitute(tuple(walk.expressions(head)), {var: even + odd}) for odd in (0, 1)}
    if len(versions) == 1 and effects.writes(*body).isdisjoint(x.buffer.root for x in walk.loads(*versions)):
        if isinstance(head, ir.Let) and rest:
            after = _both_steps(rest, var, even)
            return after and (replace(head, value=versions.pop()[0]), *after)
        if isinstance(head, ir.If) and head.body and not (rest or head.otherwise):
            inner = _both_steps(head.body, var, even)
            return inner and (replace(head, condition=versions.pop()[0], body=inner),)
    odd = Var.ranging("odd", 2)
    steps = walk.unrolled(ir.For(odd, index.lift(0), index.lift(2), walk.substitute(body, {var: even + odd})))
    return joined if (joined := _joined(steps)) != steps else None
