"""The instructions behind each statement of thread IR: those that reach memory, multiply tiles or synchronise."""

import re
from collections.abc import Iterator

from smalti import ir
from smalti.compiler.emit import ptx
from smalti.compiler.targets import Chip
from smalti.ir import Buffer, walk

_PLUMBING = (ir.Let, ir.If, ir.For, ir.While, ir.Jump, ir.Pin, ir.Commit, ir.ExpectTx, ir.PrefetchMap, ir.InitBarrier)
_WAITS = {"copy": "cp.async.wait_group", "gemm": "wgmma.wait_group", "store": "cp.async.bulk.wait_group"}
_BARRIERS = {"warp": "bar.warp.sync", "block": "bar.sync", "cluster": "barrier.cluster", "grid": "a grid-wide barrier"}


def instructions(step: ir.Statement, chip: Chip) -> Iterator[str]:
    """In PTX's names on every chip, but for MFMA. Arithmetic is left out."""
    if isinstance(step, ir.Assert) and step.assumed:
        return
    for load in walk.loads(walk.expressions(step)):
        yield from _plain("ld", load.buffer, 1)
    if isinstance(step, ir.Store):
        yield from _plain("st", step.buffer, 1)
    elif type(step) is ir.Move:
        yield from _plain("ld", step.source.buffer, step.source.extents[0])
        yield from _plain("st", step.target.buffer, step.target.extents[0])
    elif isinstance(step, ir.Mma) and chip.mfma:
        yield f"MFMA of {step.a.buffer.dtype}, with a result of 16 x 16"
    elif isinstance(step, ir.Mma):
        yield _opcode(ptx.mma(step, chip.name))
    elif not isinstance(step, _PLUMBING) and (name := _special(step)):
        yield name


def _plain(verb: str, buffer: Buffer, count: int) -> Iterator[str]:
    if buffer.scope in ("global", "shared"):
        yield f"{verb}.{buffer.scope} of {_bytes(buffer, count)} ({buffer.root.name})"


def _bytes(buffer: Buffer, count: int) -> str:
    size = count * buffer.dtype.bytes
    return f"{size} byte{'s' * (size != 1)}"


def _opcode(instruction: ptx.Instruction) -> str:
    found = re.search(r"\S+\.sync\.aligned\S+", instruction.text)
    assert found
    return found[0].replace(".sync.aligned", "")


def _special(step: ir.Statement) -> str:
    match step:
        case ir.Wgmma(a=a):
            place = "shared memory" if isinstance(a, ir.Descriptor) else "registers"
            return f"{_opcode(ptx.wgmma(step))}, with the left operand in {place}"
        case ir.MatrixMove(source=source, target=target):
            tile = source if source.buffer.scope == "shared" else target
            return f"{_opcode(ptx.matrix_move(step))} ({tile.buffer.root.name})"
        case ir.AsyncMove(source=source):
            return f"cp.async of {_bytes(source.buffer, source.extents[0])} ({source.buffer.root.name})"
        case ir.AtomicAddMove(target=target):
            return f"red.add of {_bytes(target.buffer, target.extents[0])} ({target.buffer.root.name})"
        case ir.TensorLoad(map=described) | ir.TensorStore(map=described):
            verb = "store" if isinstance(step, ir.TensorStore) else "multicast load" if step.blocks else "load"
            box = " x ".join(str(extent.high) for extent in reversed(described.box) if extent.high > 1) or "1"
            return f"TMA {verb} of {box} boxes ({described.tensor.root.name})"
        case ir.Atomic():
            return f"atomic {step.operation} in {step.buffer.scope} memory ({step.buffer.root.name})"
        case ir.Shuffle():
            return "shfl.sync"
        case ir.Vote():
            return "vote.sync"
        case ir.Barrier():
            return _BARRIERS[step.scope] if step.wait or step.scope != "block" else "bar.arrive"
        case ir.WaitGroup():
            return f"{_WAITS[step.queue]} {step.pending}"
        case ir.MbarrierWait():
            return f"mbarrier wait ({step.barrier.buffer.root.name})"
        case ir.Arrive():
            return f"mbarrier arrive ({step.barrier.buffer.root.name})"
        case ir.DependencyWait():
            return "griddepcontrol.wait"
        case ir.LaunchDependents():
            return "griddepcontrol.launch_dependents"
        case ir.SetRegisters():
            return f"setmaxnreg {step.count}"
        case ir.Fence():
            return "" if step.kind in ("gemm", "barriers") else f"fence ({step.kind})"
        case ir.Extern():
            return f"a call of {step.function}"
    return type(step).__name__.lower()
