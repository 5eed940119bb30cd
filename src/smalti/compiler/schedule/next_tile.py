"""A second slot for what a persistent block loads once for each tile, such as attention's queries.

With one, the producer stands still until the tile's last gemm is done, and the next tile waits for its first loads.
"""

from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.context import Context
from smalti.ir import Body, Statement, walk


def load_next_tile(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    doubled: dict[ir.Channel, ir.Channel] = {}
    loops = (step for step in walk.statements(kernel.body) if isinstance(step, ir.For | ir.While))
    for body in (loop.body for loop in loops if loop.kind == "blocks"):
        for commit in (step for step in body if isinstance(step, ir.ProducerCommit)):
            channel, text = commit.channel, f"the next tile's {commit.channel} is loaded into a second slot"
            if (channel.transport, channel.stages) == ("tma", 1) and context.chooses("next_tile", commit.span, text):
                doubled[channel] = replace(channel, stages=2)

    def rule(step: Statement) -> Body | None:
        if isinstance(step, ir.ChannelOp) and step.channel in doubled:
            return (replace(step, channel=doubled[step.channel]),)
        return None

    return replace(kernel, body=walk.transform(kernel.body, rule)) if doubled else kernel
