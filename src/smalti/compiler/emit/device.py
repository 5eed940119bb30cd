"""Thread IR as a C++ kernel: all that the GPU dialects have in common."""

import math
from typing import ClassVar

from smalti import ir
from smalti.compiler.emit import names
from smalti.compiler.emit.expressions import SHORT, TYPES, UNARY, Code, call, infix, is_narrow_float
from smalti.compiler.emit.helpers import Helpers
from smalti.compiler.emit.preludes import print_preludes
from smalti.compiler.emit.statements import Statements
from smalti.errors import CompileError
from smalti.ir import dtypes, index, signature, values, walk
from smalti.ir.dtypes import FLOAT32, INT32, UINT32, UINT64

WARP = 32
"""The lanes that the language's masks and votes concern. A wider wave is several such groups."""

_QUICK = frozenset(("exp", "exp2", "rsqrt", "fma"))  # with no slow path for unusual operands
_QUICK_IF_FAST = _QUICK | {"div", "log", "log2", "sqrt", "sigmoid"}
_TRIVIAL, _SHORT = 5, 48  # nodes


def check_symbols(program: ir.Program) -> None:
    symbols = [signature.symbol(kernel) for kernel in program.kernels]
    if len(set(symbols)) < len(symbols):
        raise CompileError(f"two kernels share a name among {', '.join(symbols)}", program.span, "Rename one of them.")


def print_kernels(program: ir.Program, kind: type["DevicePrinter"], arch: str) -> str:
    """A translation unit: the user's preludes, the helpers that are used, and the kernels."""
    check_symbols(program)
    preludes = print_preludes(program, kind.backend)
    reserved = names.C_RESERVED | names.identifiers(preludes)
    helpers = kind.helpers_for(arch)
    kernels = "\n".join(kind(program, kernel, arch, helpers, reserved).text() for kernel in program.kernels)
    return f"{preludes}{helpers.needed_by(kernels)}\n{kernels}"


def run_bytes(region: ir.Region) -> int:
    return region.extents[0] * region.buffer.dtype.bytes


class DevicePrinter(Statements):
    """Prints one kernel. Its instructions are calls of helpers, which a dialect's headers define."""

    backend: ClassVar[str]
    loop_pragmas: ClassVar = {"unrolled": "#pragma unroll", "vector": "#pragma unroll", "rolled": "#pragma unroll 1"}
    division_traps = False
    widest_shuffle = WARP

    def __init__(
        self, program: ir.Program, kernel: ir.Kernel, arch: str, helpers: Helpers, reserved: frozenset[str]
    ) -> None:
        called = [names.identifiers(extern.function) for extern in walk.find(kernel.body, ir.Extern)]
        super().__init__(helpers, names.Names(reserved.union(*called)), kernel.fast_math)
        self.program, self.kernel, self.arch = program, kernel, arch
        self.target = f"{self.backend}/{arch}"
        self.span = kernel.span
        self.maps: dict[ir.TensorMap, str] = {}
        self.windows: dict[ir.Buffer, str] = {}
        # A local buffer is declared in the innermost branch that holds all its uses and is in no loop.
        self.branches: list[tuple[int, int]] = []  # where each open one begins: its line and its depth
        self.homes: dict[ir.Buffer, list[tuple[int, int]]] = {}
        self.loops = 0

    @staticmethod
    def helpers_for(arch: str) -> Helpers:
        raise NotImplementedError

    def attributes(self) -> str:
        """What stands between `void` and the kernel's name."""
        if self.kernel.cluster != (1, 1, 1):
            raise self.lacks("clusters", "Remove cluster_dims.")
        return f"SM_THREADS({self.kernel.threads})"

    def map_parameter(self, name: str) -> str:
        raise self.lacks("tensor maps")

    def text(self) -> str:
        kernel = self.kernel
        head = f'extern "C" SM_KERNEL void {self.attributes()}\n{signature.symbol(kernel)}('
        with self.block(head + ",".join(f"\n    {each}" for each in self._parameters()) + ")"):
            for var, axis in self.indices():
                self.define(var, f"SM_BLOCK({axis})" if axis else "SM_THREAD")
                if not axis and "SM_ASSUME" in self.helpers:
                    self.do("SM_ASSUME", f"(unsigned){self.known[var]} < {kernel.threads}")
            top = len(self.lines)
            self.branch(kernel.body)
        declarations = {(top, 1): self._shared_declarations()}
        for buffer, home in self.homes.items():
            declarations.setdefault(home[-1], []).append(self._local_declaration(buffer))
        for (position, depth), lines in sorted(declarations.items(), reverse=True):
            self.lines[position:position] = ["  " * depth + line for line in lines]
        return "\n".join(self.lines) + "\n"

    def _parameters(self) -> list[str]:
        constant, parameters = self.constant_tensors(), []
        for argument in signature.arguments(self.program, self.kernel):
            if isinstance(argument, ir.TensorMap):
                self.maps[argument] = self.names.fresh(f"{argument.tensor.name}_map")
                parameters.append(self.map_parameter(self.maps[argument]))
            elif isinstance(argument, ir.Var):
                parameters.append(f"const {TYPES[argument.dtype]} {self.bind(argument)}")
            elif argument not in constant:
                parameters.append(f"{TYPES[argument.dtype]}* {self.bind(argument)}")
            else:
                parameters.append(f"const {TYPES[argument.dtype]}* __restrict__ {self.bind(argument)}")
        return parameters

    def constant_tensors(self) -> set[ir.Buffer]:
        """Those that nothing changes while the kernel runs: none, if it is in step with others who may change any.

        The compiler may move their loads anywhere, above the wait for the launch before too.
        """
        if self.kernel.overlaps:
            return set(self.kernel.early)
        changing = walk.escaped(self.kernel.body)
        for statement in walk.statements(self.kernel.body):
            changing.update(region.buffer.root for region in statement.effects().writes)
            if isinstance(statement, ir.Atomic) and statement.operation == "load":
                return set()
            if isinstance(statement, ir.Atomic | ir.Fence) and _reach(statement) == "system":
                return set()
            if statement.ordering().acquires >= ir.SyncScope.DEVICE and not isinstance(statement, ir.Barrier):
                return set()
        tensors = (each for each in (*self.program.parameters, *self.program.workspaces) if isinstance(each, ir.Buffer))
        return {
            tensor
            for tensor in tensors
            if not any(tensor is other or self.kernel.may_alias(tensor, other) for other in changing)
        }

    def _shared_declarations(self) -> list[str]:
        lines = []
        for buffer, offset in sorted(self.kernel.offsets.items(), key=lambda item: item[1]):
            if name := self.known.get(buffer):
                lines.append(f"{TYPES[buffer.dtype]}* const {name} = ({TYPES[buffer.dtype]}*)(sm_shared + {offset});")
            if name := self.windows.get(buffer):
                lines.append(f"const unsigned {name} = sm_window(sm_shared) + {offset};")
        return ["SM_DECLARE_SHARED;", *lines] if lines else []

    def _local_declaration(self, buffer: ir.Buffer) -> str:
        declaration = f"{TYPES[buffer.dtype]} {self.known[buffer]}"
        if buffer.count == 1:
            return f"{declaration};"
        alignment = min(16, 1 << (max(buffer.count, 1) * buffer.dtype.bytes).bit_length() - 1)
        return f"alignas({alignment}) {declaration}[{max(buffer.count, 1)}];"

    def branch(self, body: ir.Body) -> None:
        outer = self.branches
        if not self.loops:
            self.branches = [*outer, (len(self.lines), self.depth)]
        self.body(body)
        self.branches = outer

    def loop_body(self, body: ir.Body) -> None:
        self.loops += 1
        self.body(body)
        self.loops -= 1

    def root_name(self, root: ir.Buffer) -> str:
        if root.scope == "local":
            home = self.homes.get(root, self.branches)
            self.homes[root] = [mine for mine, theirs in zip(home, self.branches, strict=False) if mine == theirs]
        assert root.scope != "global" or root in self.known, f"{root} is no parameter"
        return self.known.get(root) or self.bind(root)

    def pointed(self, buffer: ir.Buffer) -> Code | None:
        """The address of a buffer that has no name, as an integer."""
        address = buffer.address or buffer.root.address
        return None if address is None else self.code(address)

    def element(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> Code:
        root, (position,) = buffer.root, indices or (index.lift(0),)
        if address := self.pointed(buffer):
            return Code(f"(({TYPES[buffer.dtype]}*){address.within(UNARY)})[{self.code(position)}]")
        name = self.root_name(root)
        if root.scope == "local" and root.count == 1:
            if buffer.dtype is root.dtype:
                return Code(name)
            name = f"&{name}"
        start = name if buffer.dtype is root.dtype else f"(({TYPES[buffer.dtype]}*){name})"
        return Code(f"{start}[{self.code(position)}]")

    def pointer_to(self, buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> str:
        return f"&{self.element(buffer, indices)}"

    def pointer(self, region: ir.Region) -> str:
        return self.pointer_to(region.buffer, region.start)

    def window(self, buffer: ir.Buffer, position: ir.Expr) -> Code:
        """The 32-bit address of an element of shared memory."""
        if buffer.root not in self.windows:
            self.windows[buffer.root] = self.names.fresh(f"{buffer.root.name}_at")
        start, offset = (
            Code(self.windows[buffer.root]),
            position * (8 if buffer.scope == "barrier" else buffer.dtype.bytes),
        )
        if index.constant(offset) == 0:
            return start
        return infix(start, "+", self.integer(offset, INT32))

    def address(self, node: ir.Address) -> Code:
        return self.window(node.buffer, *node.indices) if node.window else super().address(node)

    def select(self, condition: ir.Expr, chosen: ir.Expr, otherwise: ir.Expr) -> Code:
        """Short formulas of registers are both worked out, or a special function in one would get a branch."""
        nodes = walk.nodes((chosen, otherwise))
        names = {walk.operation_of(node) for node in nodes} & {*values.MATH, "div", "ieee_div"}
        is_quick = names <= (_QUICK_IF_FAST if self.fast_math else _QUICK) and len(nodes) <= _SHORT
        if names and is_quick and all(map(_is_register, walk.loads(nodes))):
            return call("sm_select", *map(self.code, (condition, chosen, otherwise)))
        return super().select(condition, chosen, otherwise)

    def logic(self, node: ir.Op) -> Code:
        """Likewise for a mask that is made from data or quotients: NVCC would branch around its longer parts."""
        second = walk.nodes(node.operands[1:])
        is_plain = not any(walk.operation_of(each) in (*values.MATH, "div", "ieee_div") for each in second)
        if (
            any(map(_is_involved, second))
            and is_plain
            and len(second) > _TRIVIAL
            and all(map(_is_register, walk.loads(second)))
        ):
            return call(f"sm_{'either' if node.name == 'or' else 'both'}", *map(self.code, node.operands))
        return super().logic(node)

    def helper(self, name: str, feature: str) -> str:
        """The name of a helper that only some dialects have."""
        if name not in self.helpers:
            raise self.lacks(feature)
        return name

    def on_for(self, loop: ir.For) -> None:
        """A loop that rounds floats into neighbouring registers takes two at a time, as the hardware does."""
        store = _rounding_store(loop)
        if store is None or (pack := f"sm_pack_{SHORT[store.buffer.dtype]}") not in self.helpers:
            super().on_for(loop)
            return
        (first,) = store.value.operands
        second = walk.substitute(first, {loop.var: loop.var + 1})
        with self.loop(loop, step=2):
            self.loops += 1
            self.do(pack, self.pointer_to(store.buffer, store.indices), self.code(first), self.code(second))
            self.loops -= 1

    def on_move(self, move: ir.Move) -> None:
        if move.source.extents == (1,):
            self.assign(move.target.buffer, move.target.start, self.element(move.source.buffer, move.source.start))
        else:
            self.do(f"sm_move_{run_bytes(move.source)}", self.pointer(move.target), self.pointer(move.source))

    def on_async_move(self, move: ir.AsyncMove) -> None:
        """Without a copy engine, the move is over at once."""
        zero = values.const(0, move.target.buffer.dtype)
        (start,) = move.target.start
        clear = ir.build.repeat(
            "i", move.target.extent[0], lambda i: [ir.Store(move.target.buffer, (start + i,), zero)]
        )
        self.body(ir.build.when(move.valid, [ir.Move(move.source, move.target)], clear))

    def on_commit(self, commit: ir.Commit) -> None:
        """Nothing is ever in flight."""

    def on_wait_group(self, wait: ir.WaitGroup) -> None:
        """Nothing is ever in flight."""

    def on_pin(self, pin: ir.Pin) -> None:
        """Nothing is ever in flight."""

    def on_set_registers(self, statement: ir.SetRegisters) -> None:
        """It is only a hint."""

    def on_fence(self, fence: ir.Fence) -> None:
        if fence.kind in ("block", "device", "system"):
            self.do(f"sm_fence_{fence.kind}")

    def on_assert(self, statement: ir.Assert) -> None:
        if not statement.assumed:
            span = statement.span or self.span
            message, file = (names.string_literal(text) for text in (statement.message, names.file_name(span)))
            condition = self.code(values.negate(statement.condition))
            self.line(f"if ({condition}) {call('sm_fail', message, file, span.line if span else 0)};")

    def on_extern(self, extern: ir.Extern) -> None:
        arguments = list(map(self._extern_argument, extern.arguments))
        loose = {place: text for place, (text, is_loose) in enumerate(arguments) if is_loose}
        code = call(extern.function, *(f"sm_{n}" if n in loose else text for n, (text, _) in enumerate(arguments)))
        if loose:  # try them with their own types first, so that overloads and templates see those
            parameters = ", ".join(f"auto sm_{place}" for place in loose)
            code = call("sm_call", 0, f"[&]({parameters}) -> decltype({code}) {{ return {code}; }}", *loose.values())
        if extern.result is None:
            self.line(f"{code};")
        else:
            dtype = extern.result.dtype
            wide = FLOAT32 if is_narrow_float(dtype) else dtype
            if (keeping := f"sm_result_{SHORT[dtype]}") in self.helpers:
                self.define(extern.result, call(keeping, code))
            else:
                self.define(extern.result, self.narrowed(Code(f"({TYPES[wide]}){code}"), dtype))

    def _extern_argument(self, argument: str | ir.Expr | ir.TensorMap) -> tuple[str, bool]:
        """The text, and whether it may be an address, which converts to any pointer or integer."""
        if isinstance(argument, str):
            return names.string_literal(argument), False
        if isinstance(argument, ir.TensorMap):
            return f"*(const struct CUtensorMap_st*)&{self.maps[argument]}", False
        if isinstance(argument, ir.Address) and not argument.window:
            vendors = f"sm_vendor_{SHORT[argument.buffer.dtype]}"
            kind = vendors if vendors in self.helpers else TYPES[argument.buffer.dtype]
            return f"({kind}*)&{self.element(argument.buffer, argument.indices)}", True
        return self.widened(argument).text, argument.dtype is UINT64 and not isinstance(argument, ir.Const)

    def lanes(self, mask: ir.Expr | None) -> Code:
        """The lanes that take part in a warp's operation."""
        whole, rest = divmod(self.kernel.threads, WARP)
        if mask is None and not rest:
            return Code("SM_ALL_LANES")
        if mask is None:
            every, last = (values.const((1 << count) - 1, UINT32) for count in (WARP, rest))
            mask = values.select(values.less(self.kernel.thread, whole * WARP), every, last)
        return self.integer(mask, UINT32)

    def indices(self) -> list[tuple[ir.Var, str]]:
        """The indices that the kernel uses, each with its axis: "" for the thread, else the block's."""
        kernel = self.kernel
        ragged = kernel.threads % WARP and walk.contains(kernel.body, ir.Shuffle, ir.Vote, ir.Barrier)
        used = walk.free_vars(kernel.body) | ({kernel.thread} if ragged else set())
        pairs = zip((kernel.thread, *kernel.blocks), ("", *"xyz"), strict=False)
        return [(var, axis) for var, axis in pairs if var in used]

    def width(self, shuffle: ir.Shuffle) -> int:
        if shuffle.width > self.widest_shuffle:
            raise self.lacks(f"shuffle among {shuffle.width} lanes", f"Use a width of {self.widest_shuffle} or less.")
        return shuffle.width

    def on_shuffle(self, shuffle: ir.Shuffle) -> None:
        dtype = shuffle.value.dtype
        lane = self.integer(shuffle.lane, INT32)
        code = call(
            f"SM_SHUFFLE_{shuffle.kind.upper()}",
            self.lanes(shuffle.mask),
            self.code(shuffle.value),
            lane,
            self.width(shuffle),
        )
        self.define(shuffle.result, self.convert(code, dtype if dtype.bits >= 32 else INT32, shuffle.result.dtype))

    def on_vote(self, vote: ir.Vote) -> None:
        self.define(vote.result, call(f"SM_VOTE_{vote.kind.upper()}", self.lanes(vote.mask), self.code(vote.condition)))

    def on_barrier(self, barrier: ir.Barrier) -> None:
        if barrier.scope == "warp":
            self.do("sm_sync_warp", self.lanes(None))
        elif barrier.scope == "grid" and barrier.name is not None:
            self.named_barrier(barrier, barrier.name)
            self.do("sm_meet_other_blocks")
            self.named_barrier(barrier, barrier.name)
        elif barrier.scope != "block":
            self.do(self.helper(f"sm_sync_{barrier.scope}", f"barrier for a whole {barrier.scope}"))
        elif barrier.name is None:
            self.do("sm_sync_block")
        else:
            self.named_barrier(barrier, barrier.name)

    def named_barrier(self, barrier: ir.Barrier, name: ir.Expr) -> None:
        threads = math.ceil((barrier.threads or self.kernel.threads) / WARP) * WARP
        helper = "sm_sync_named" if barrier.wait else "sm_arrive_named"
        if helper not in self.helpers and barrier.wait and threads >= self.kernel.threads:
            self.do("sm_sync_block")
        else:
            self.do(self.helper(helper, "barrier for a part of a block"), self.integer(name, INT32), threads)

    def on_atomic_add_move(self, move: ir.AtomicAddMove) -> None:
        def add(offset: ir.Expr) -> ir.Body:
            value = ir.build.load(move.source.buffer, move.source.start[0] + offset)
            return (ir.Atomic("add", move.target.buffer, (move.target.start[0] + offset,), value),)

        self.body(ir.build.repeat("i", move.source.extent[0], add))

    def on_atomic(self, atomic: ir.Atomic) -> None:
        """A relaxed operation, with fences for its order."""
        fence = "block" if atomic.buffer.scope == "shared" and self.kernel.cluster == (1, 1, 1) else atomic.scope
        if atomic.order not in ("relaxed", "acquire"):
            self.do(f"sm_fence_{fence}")
        code = self.relaxed_atomic(atomic)
        if atomic.result is None:
            self.simple(code)
        else:
            self.define(atomic.result, code)
        if atomic.order not in ("relaxed", "release"):
            self.do(f"sm_fence_{fence}")

    def relaxed_atomic(self, atomic: ir.Atomic) -> Code:
        """The hardware's own operation if the headers have it, else a loop of compare-and-swap."""
        dtype, operation = atomic.buffer.dtype, atomic.operation
        target = self.pointer_to(atomic.buffer, atomic.indices)
        if operation == "load":
            return call("sm_load_volatile", target)
        if operation == "store":
            return call("sm_store_volatile", target, self.code(atomic.value))
        if atomic.expected is None and (native := self.native_atomic(atomic)):
            return call(native, target, self.code(atomic.value))
        operands = [ir.Var("old", dtype), ir.Var("value", atomic.value.dtype), ir.Var("expected", dtype)]
        old, value, expected = operands
        if operation == "cas":
            bits = dtypes.DTYPES[f"uint{dtype.bits}"]
            same = ir.Op("eq", (values.reinterpret(old, bits), values.reinterpret(expected, bits)), dtypes.BOOL)
            new = values.select(same, value, old)
        else:
            new = value if operation == "exchange" else ir.build.combined(operation, old, value)
        given = [self.code(each) for each in (atomic.value, atomic.expected) if each is not None]
        return self.update(target, operands[: 1 + len(given)], new, given, atomic.scope == "system")

    def update(self, target: str, operands: list[ir.Var], new: ir.Expr, given: list[Code], system: bool) -> Code:
        """A loop of compare-and-swap. `new` is made of `operands`: what the element holds, then those `given`."""
        parameters = ", ".join(f"{TYPES[var.dtype]} {self.bind(var)}" for var in operands)
        change = f"[]({parameters}) -> {TYPES[new.dtype]} {{ return {self.code(new)}; }}"
        return call(f"sm_atomic_update<{str(system).lower()}>", target, change, *given)

    def native_atomic(self, atomic: ir.Atomic) -> str | None:
        name = f"sm_atomic_{atomic.operation}_{SHORT[atomic.buffer.dtype]}"
        return name if name in self.helpers and atomic.scope == "device" and not atomic.is_wide else None


def _is_involved(node: ir.Expr) -> bool:
    if walk.operation_of(node) in ("floordiv", "floormod"):
        return (index.constant(node.operands[1]) or 1).bit_count() > 1
    return isinstance(node, ir.Load) or (isinstance(node, ir.Var) and not node.is_index)


def _is_register(load: ir.Load) -> bool:
    inside = (at.low >= 0 and at.high < load.buffer.count for at in load.indices)
    return load.buffer.scope == "local" and all(inside)


def _reach(statement: ir.Atomic | ir.Fence) -> str:
    return statement.scope if isinstance(statement, ir.Atomic) else statement.kind


def _rounding_store(loop: ir.For) -> ir.Store | None:
    """The only statement of an unrolled loop, if it rounds floats into aligned pairs of elements of a local buffer."""
    if (
        loop.kind not in ("unrolled", "vector")
        or len(loop.body) != 1
        or not isinstance(store := loop.body[0], ir.Store)
    ):
        return None
    value = store.value
    if not (isinstance(value, ir.Op) and value.name == "cast" and value.operands[0].dtype is FLOAT32):
        return None
    if store.buffer.scope != "local" or any(load.buffer.root is store.buffer.root for load in walk.loads([value])):
        return None
    start = store.indices[0] - loop.var
    even = all(index.is_multiple(each, 2) for each in (start, loop.start, loop.stop))
    return store if even and loop.var not in start.vars and not start.loads else None
