"""What a kernel can give up when the assembler, which alone can tell, finds that its registers spill."""

from collections.abc import Sequence
from dataclasses import replace

from smalti import ir
from smalti.compiler.analysis.context import Context, Note, Retreat
from smalti.ir import walk

_MOST = 4  # of the retreats in occupancy and rewrites

_HUNGRY = (
    "batching",
    "unrolling",
    "bypass",
    "small_loads",
    "late_reduction",
    "rotation",
    "register_operands",
    "transform",
)
"""The rewrites that spend registers, those that gain least first."""

_OTHER_WAYS = {
    "replicas": "fragments that many threads would hold are read in shared memory",
    "flat_products": "its deep gemms are loops",
    "estimates": "the user's threads get all the registers that the added warps can spare",
}
"""The features that spend registers, and what happens without each."""


def possible_retreats(kernel: ir.Kernel, notes: Sequence[Note]) -> list[Retreat]:
    """For a kernel in thread IR, in the order in which to try them."""
    applied = {note.topic for note in notes if note.kind == "applied" and note.kernel == kernel.name}
    blocks = kernel.blocks_per_processor if applied & {"producer", "tcgen05"} else 0
    ways: list[int | str] = [blocks * 3 // 4, blocks // 2, *(topic for topic in _HUNGRY if topic in applied)]
    applies = {"flat_products": walk.contains(kernel.body, ir.Mma, ir.TmemMma), "estimates": "tcgen05" in applied}
    others = [way for way in _OTHER_WAYS if applies.get(way, True)]
    return [(kernel.name, way) for way in (*[way for way in dict.fromkeys(ways) if way][:_MOST], *others)]


def retreated(context: Context, kernel: ir.Kernel) -> Context:
    """The context for one kernel's passes."""
    own = tuple(retreat for retreat in context.retreats if retreat[0] == kernel.name)
    if blocks := min((each for _, each in own if isinstance(each, int)), default=0):
        text = f"registers would spill, so at most {blocks} of its blocks share an SM"
        context.notes.append(Note("fallback", "registers", text, kernel.span, kernel.name))
        context = replace(context, chip=replace(context.chip, sm_blocks=blocks))
    for text in (text for way, text in _OTHER_WAYS.items() if (kernel.name, way) in own):
        context.notes.append(
            Note("fallback", "registers", f"registers would spill, so {text}", kernel.span, kernel.name)
        )
    return replace(context, retreats=own)
