"""From elements of shaped buffers to positions in flat ones, with a guard wherever a tensor's edge may be crossed."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from smalti import ir
from smalti.compiler.analysis import effects, gemms
from smalti.compiler.analysis.context import Context
from smalti.compiler.layout import FragmentLayout, SharedLayout
from smalti.compiler.prepare.divergence import with_result_outside
from smalti.ir import Body, Buffer, DType, Expr, Region, Statement, build, index, values, walk

_UNROLLED = 256  # steps: a loop that indexes registers is unrolled up to this length, to keep them out of memory


@dataclass(frozen=True, slots=True)
class ThreadGroup:
    """The threads that run a statement together."""

    thread: Expr
    count: int
    warp: Expr  # within the group, in a form that the hardware's compiler knows to be the same in all lanes
    is_starved: bool = False  # whether they have handed most of their registers to others
    elected: Expr | None = None  # if any one lane of a warp can do the work of its first, whether this is that one


class Memory:
    def __init__(self, kernel: ir.Kernel, context: Context) -> None:
        self.kernel, self.chip = kernel, context.chip
        self.layouts = dict(kernel.layouts)
        self.written = effects.writes(*kernel.body) | walk.escaped(kernel.body)
        self._guards, self.flat_products = context.is_on("guards"), context.is_on("flat_products")
        self._flat: dict[Buffer, Buffer] = {}

    @functools.cached_property
    def aliased(self) -> set[Buffer]:
        """The buffers that views or pointers reach too."""
        return gemms.plain_buffers(self.kernel.body)

    def fragment(self, buffer: Buffer) -> FragmentLayout:
        layout = self.layouts[buffer]
        assert isinstance(layout, FragmentLayout)
        return layout

    def shared(self, buffer: Buffer) -> SharedLayout:
        layout = self.layouts[buffer]
        assert isinstance(layout, SharedLayout)
        return layout

    def registers(self, name: str, dtype: DType, count: int) -> Buffer:
        """A fresh flat local buffer."""
        return self._finished(build.allocate(name, dtype, (count,), "local"))

    def _finished(self, flat: Buffer) -> Buffer:
        self._flat[flat] = flat
        return flat

    def flat(self, buffer: Buffer) -> Buffer:
        if buffer not in self._flat:
            self._flat[buffer] = self._finished(self._flatten(buffer))
        return self._flat[buffer]

    def _flatten(self, buffer: Buffer) -> Buffer:
        if buffer.scope == "fragment":
            return replace(buffer, scope="local", shape=(index.lift(self.fragment(buffer).register_count),))
        count = index.lift(self.shared(buffer).count) if buffer.scope == "shared" else index.product(buffer.shape)
        if buffer.strides:
            count = index.dot([extent - 1 for extent in buffer.shape], buffer.strides) + 1
        is_tensor = buffer.scope == "global" and buffer.root.address is None
        base = buffer.root if is_tensor else buffer.base and self.flat(buffer.base)
        address = buffer.address and Flattener(self)(buffer.address)
        return replace(buffer, shape=(count,), strides=None, base=base, address=address)

    def offset(self, buffer: Buffer, element: Sequence[Expr]) -> Expr:
        if self._flat.get(buffer) is buffer:
            return element[0]
        if buffer.scope == "fragment":
            return index.lift(self.fragment(buffer).register_of(element))
        return self.shared(buffer).offset(element) if buffer.scope == "shared" else index.dot(element, buffer.steps)

    def run(self, buffer: Buffer, element: Sequence[Expr], count: int = 1) -> Region:
        return Region.at(self.flat(buffer), self.offset(buffer, element), count=count)

    def guard(self, buffer: Buffer, element: Sequence[Expr]) -> Expr:
        if buffer.scope != "global" or self._flat.get(buffer) is buffer or not self._guards:
            return ir.TRUE
        return values.all_of(map(values.within, element, buffer.shape))

    def is_harmless(self, value: Expr) -> bool:
        """Whether its loads may be done even where a condition would have skipped them."""
        roots = (load.buffer.root for load in walk.loads([value]))
        return all(root not in self.written and root.address is None for root in roots)

    def safe_value(self, buffer: Buffer) -> Expr:
        return values.cast(self.kernel.safe_values.get(buffer, index.lift(0)), buffer.dtype)


class Flattener(walk.Rewriter):
    """Rewrites all the accesses that are not flat yet."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory

    def load(self, node: ir.Load) -> Expr:
        memory, element = self._memory, self(node.indices)
        value = ir.Load(memory.flat(node.buffer), (memory.offset(node.buffer, element),))
        return values.select(memory.guard(node.buffer, element), value, memory.safe_value(node.buffer))

    def address(self, node: ir.Address) -> Expr:
        offset = self._memory.offset(node.buffer, self(node.indices))
        return ir.Address(self._memory.flat(node.buffer), (offset,), node.window)

    def buffer(self, buffer: Buffer) -> Buffer:
        return buffer  # only descriptors and tensor maps name whole buffers, and they are final

    def region(self, region: Region) -> Region:
        run = self._memory.run(region.buffer, self(region.start))
        return replace(run, extent=region.extent[-1:] or run.extent)

    def statement(self, statement: Statement) -> Body:
        if isinstance(statement, ir.For) and statement.kind != "unrolled":
            statement = replace(statement, kind=self._kind(statement), stages=0)
        if isinstance(statement, ir.Pin):
            return (replace(statement, registers=Region.whole(self._memory.flat(statement.registers.buffer))),)
        if not isinstance(statement, ir.Store | ir.Atomic):
            return super().statement(statement)
        (statement,) = super().statement(statement)
        assert isinstance(statement, ir.Store | ir.Atomic)
        memory, buffer = self._memory, statement.buffer
        flat = replace(statement, buffer=memory.flat(buffer), indices=(memory.offset(buffer, statement.indices),))
        if isinstance(flat, ir.Store) and flat.asynchronous:
            flat = replace(flat, asynchronous=False)
        guarded = with_result_outside(memory.guard(buffer, statement.indices), flat)
        return walk.located(guarded if flat in walk.statements(guarded) else self(guarded), statement.span)

    @staticmethod
    def _kind(loop: ir.For) -> ir.LoopKind:
        if loop.kind in ("blocks", "rolled") or (
            loop.kind == "serial" and walk.contains(loop.body, ir.Wgmma, ir.MbarrierWait)
        ):
            return "rolled"
        read, written = walk.effects(*loop.body)
        registers = (region for region in read + written if region.buffer.scope in ("local", "fragment"))
        indexed = any(loop.var in start.vars for region in registers for start in region.start)
        steps = index.constant(loop.stop - loop.start)
        return "unrolled" if indexed and steps is not None and steps <= _UNROLLED else loop.kind
