"""A producer starts its first loads before it waits for scalars that only later ones need, such as a loop's bounds."""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis import effects
from smalti.compiler.analysis.context import Context
from smalti.compiler.analysis.dependence import Dependences
from smalti.compiler.schedule import slices
from smalti.ir import Body, Statement, walk


def start_first_loads(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """After the roles are split. Outside loops, a slot is free, so that no wait comes before the scalars' loads."""
    if not effects.has_added_roles(kernel.body):
        return kernel
    dependences = Dependences(kernel)

    def may_wait(step: Statement) -> bool:
        """Whether it is scalar code which reads the same values at any later time."""
        tensors = (each for each in effects.reads(step) if each.scope != "local")
        is_steady = not dependences.hears_from_outside and not any(map(dependences.is_written, tensors))
        return is_steady and all(map(slices.is_scalar, walk.statements([step]))) and not effects.jumps_out((step,))

    def reordered(body: Body) -> Body:
        first: list[Statement] = []
        held: list[Statement] = []
        for position, step in enumerate(body):
            is_free = dependences.commute(held, [step])
            if may_wait(step):
                is_slow = any(each.scope == "global" for each in effects.reads(step))
                (held if is_slow or not is_free else first).append(step)
            elif is_free and isinstance(step, ir.ProducerAcquire | ir.Copy | ir.ProducerCommit):
                first.append(step)
            else:
                return *first, *held, *body[position:]
        return *first, *held

    def rule(role: Statement) -> Body | None:
        if isinstance(role, ir.Role) and role.count == 1 and role not in walk.statements(kernel.body[:1]):
            return (replace(role, body=reordered(role.body)),)
        return None

    return replace(kernel, body=walk.transform(kernel.body, rule))
