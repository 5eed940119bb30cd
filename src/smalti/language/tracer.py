"""The state of a trace: the open blocks of statements, the kernel that they belong to, and the user's place."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Literal, NoReturn

from smalti import ir
from smalti.errors import CompileError, Span, closest

WARP = 32
MOST_STATEMENTS = 20_000
MOST_STEPS = 100_000  # of compile-time loops and macro calls together
MOST_DEPTH = 64  # of macros inside macros, and of run-time blocks inside each other
_LONGEST_FOLLOWED = 64  # nodes: a longer formula of the thread index is taken to differ in every thread

_OWN_FOLDERS = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), package, "") for package in ("language", "compat", "ir")
)
_known_positions: dict[int, list[tuple[int | None, ...]]] = {}

BlockKind = Literal["function", "kernel", "branch", "loop", "parallel"]


@dataclass(eq=False)
class Block:
    """A body that is being traced. Run-time values made in it may be used while it is open."""

    kind: BlockKind
    parent: Block | None
    span: Span | None
    opened: int  # the trace's clock when it began
    depth: int
    statements: list[ir.Statement] = field(default_factory=list)
    late: dict[int, list[ir.Statement]] = field(default_factory=dict)  # to go before the statement at each position
    first_serial: int = field(default_factory=lambda: ir.Var("", ir.dtypes.INT32).rank[1])  # its own variables' follow
    is_open: bool = True
    is_watched: bool = False  # for changes of Python's state
    side: tuple[ir.Expr, Block] | None = None  # of a branch: its condition, and the block that will hold it
    members: tuple[ir.Expr | None] | None = None  # the lanes of a warp that run it, once that has been asked
    counter: tuple[ir.Var, ir.Expr, ir.Expr] | None = None  # of a serial loop: its variable, start and stop
    test: ir.Expr = ir.TRUE  # of a `while`: its condition
    jumped: ir.Buffer | None = None  # of a loop in which only some lanes of a warp may jump: how this one has
    lanes: ir.Var | None = None  # of a loop that may lose lanes: those that begin this step
    coming: ir.Buffer | None = None  # and the variable with those of its next step
    scanned: int = 0  # how many of its statements `members` allows for
    agreed: list[ir.Expr] = field(default_factory=list)  # what a warp's lanes were taken to agree on, inside it
    loop: Any = None  # what the loop that made it wants to remember

    def body(self) -> ir.Body:
        if not self.late:
            return tuple(self.statements)
        merged: list[ir.Statement] = []
        for position in range(len(self.statements) + 1):
            merged += self.late.get(position, [])
            merged += self.statements[position : position + 1]
        return tuple(merged)

    def outward(self) -> Iterator[Block]:
        block: Block | None = self
        while block:
            yield block
            block = block.parent


@dataclass(eq=False)
class Launch:
    """What is known so far of the kernel that is being traced."""

    grid: tuple[ir.Expr, ...]
    blocks: tuple[ir.Var, ...]
    threads: tuple[int, int, int]
    thread: ir.Var
    cluster: tuple[int, int, int]
    preludes: list[str]
    panel: tuple[int, Literal["row", "column"]] | None = None
    when: ir.Expr = ir.TRUE
    switches: dict[str, Any] = field(default_factory=dict)
    layouts: dict[ir.Buffer, ir.ThreadMap] = field(default_factory=dict)
    storage: dict[ir.Buffer, Any] = field(default_factory=dict)  # the T.Layout of each other buffer that has one
    fragments: set[ir.Buffer] = field(default_factory=set)  # those that are used at all
    tiled: set[ir.Buffer] = field(default_factory=set)  # the roots that a tile operation or parallel loop touches
    spare: set[ir.Var] = field(default_factory=set)  # bindings and results that may turn out to have no use
    has_lost_lanes: bool = False  # whether only some lanes of a warp may have returned
    parted: set[ir.Buffer] = field(default_factory=set)  # variables that a loop's step leaves different in a warp
    warp_totals: set[ir.Var] = field(default_factory=set)  # the results of warp reductions
    tile_loops: set[Span | None] = field(default_factory=set)  # where tile operations became loops over elements
    constants: set[ir.Buffer] = field(default_factory=set)  # of T.annotate_constant
    before_sync: ir.Body | None = None  # what surely runs before the first T.pdl_sync, if there is one
    first: list[ir.Statement] = field(default_factory=list)  # what must run before all that is traced
    codes: dict[ir.Buffer, Any] = field(default_factory=dict)  # the other form of each shared tile of float4
    cluster_barriers: set[ir.Buffer] = field(default_factory=set)
    copies: set[ir.Store] = field(default_factory=set)  # the stores that an "async_scope" lets be cp.async
    freed: dict[ir.Buffer, Block] = field(default_factory=dict)  # where T.deallocate_tmem stands
    generator: Any = None  # the state of T.rng_init
    reducer: Any = None  # that of the open T.attr
    from_thread: dict[ir.Expr, ir.Expr] = field(default_factory=dict)  # names and variables that follow from its index
    arrays: dict[ir.Buffer, ir.Expr] = field(default_factory=dict)  # the last such value that each local array got

    def source_of(self, part: ir.Expr) -> ir.Expr | None:
        """What a name or an element has from the thread index. An element that is not known may be any other."""
        if part in self.from_thread or not isinstance(part, ir.Load):
            return self.from_thread.get(part)
        return self.arrays.get(part.buffer)

    def is_from_thread(self, value: ir.Expr) -> bool:
        parts = (*value.vars, *ir.walk.loads([value])) if self.from_thread else ()
        return self.thread in value.vars or any(self.source_of(part) is not None for part in parts)

    def follow(self, statement: ir.Statement) -> None:
        """Note what it gives each thread of its own."""
        own, thread = self.from_thread, self.thread
        if isinstance(statement, ir.Let) and self.is_from_thread(statement.value):
            own[statement.var] = own.get(statement.value, statement.value)
        elif isinstance(statement, ir.Atomic) and statement.result and statement.operation == "add":
            own[statement.result] = thread  # no two threads get one ticket
        elif isinstance(statement, ir.Shuffle) and statement.value.vars == {thread} and not statement.value.loads:
            own[statement.result] = ir.walk.substitute(statement.value, {thread: thread // WARP * WARP})
        elif isinstance(statement, ir.Store) and statement.buffer.scope == "local":
            value = self._spelt_out(statement.value) if self.is_from_thread(statement.value) else None
            own.pop(variable := ir.Load(statement.buffer, statement.indices), None)
            if value is not None:
                own[variable] = value if value.size <= _LONGEST_FOLLOWED else thread
                if statement.indices:
                    self.arrays[statement.buffer] = own[variable]
            elif statement.buffer in self.arrays and not any(at.vars or at.loads for at in statement.indices):
                own[variable] = ir.index.lift(0)

    def _spelt_out(self, value: ir.Expr) -> ir.Expr:
        """With no variable in it, since those change. One that all threads agree on counts as 0."""
        parts = (*value.vars, *ir.walk.loads([value]))
        known = {each: self._spelt_out(source) for each in parts if (source := self.source_of(each)) is not None}
        others = (each for each in parts if isinstance(each, ir.Load) and each.buffer.scope == "local")
        known = dict.fromkeys(others, ir.index.lift(0)) | known
        return ir.walk.substitute(value, {each: ir.values.cast(new, each.dtype) for each, new in known.items()})


class Trace:
    """One run of a kernel function."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.block = Block("function", None, None, 0, 0)
        self.launch: Launch | None = None
        self.parallel: Block | None = None  # the outermost open T.Parallel
        self.kernels: list[ir.Kernel] = []
        self.from_source: set[int] = set()  # the numbers of those that T.CUDASourceCodeKernel made
        self.workspaces: list[ir.Buffer] = []
        self.outputs: list[ir.Buffer] = []
        self.preludes: list[str] = []
        self.safe_values: dict[ir.Buffer, ir.Expr] = {}
        self.padded: set[ir.Buffer] = set()  # the tensors whose safe value a copy has already used
        self.loaded: dict[ir.Expr, tuple[ir.Var, Block]] = {}  # the loads that have a name, since the last tick
        self.homes: dict[ir.Buffer, Launch] = {}  # the kernel that uses each on-chip buffer
        self.matched: dict[ir.Var, ir.Buffer] = {}  # the pointer parameters that T.match_buffer made tensors
        self.options: dict[str, Any] = {}  # the keywords of `compile` that the body asks for
        self.call: Any = None  # the arguments of an eager-style function
        self.clock = 0  # ticks whenever memory may have changed
        self.macros = 0
        self.reaches: dict[CodeType, Callable[[], Any]] = {}  # for each function, one that mentions all its names
        self.own_names: dict[int, Callable[[Any], bool]] = {}  # by a cell's id: whether a `Scope` gave it this value
        self.assigned: dict[tuple[int, Any], Any] = {}  # the items and attributes that rewritten code has assigned
        self.bound_blocks: dict[int, tuple[ir.Expr, ir.Var]] = {}  # by axis, T.launch_thread's extent and index
        self.frames = contextlib.ExitStack()  # what T.launch_thread has opened
        self.cleanup = contextlib.ExitStack()  # runs when the trace ends
        self.is_building = False  # while IR is built for a loop that is no open block
        self._statements = 0
        self._steps = 0

    def tick(self) -> None:
        self.clock += 1
        self.loaded.clear()

    def emit(self, *statements: ir.Statement) -> None:
        """Add statements to the open block. Those with no span get the user's current place."""
        if self.launch is None and not all(isinstance(statement, ir.Assert) for statement in statements):
            fail("this runs on the device, but is outside any kernel", "Move it into a `with T.Kernel(...)` block.")
        self._statements += len(statements)
        if self._statements > MOST_STATEMENTS:
            fail(f"the program has more than the limit of {MOST_STATEMENTS} statements", _USE_A_LOOP)
        if not all(statement.span for statement in statements):
            statements = ir.walk.located(statements, here())
        self.block.statements += statements
        if self.launch:
            for statement in statements:
                self.launch.follow(statement)
        if not all(isinstance(statement, ir.Let) for statement in statements):
            self.tick()

    def safe_value(self, tensor: ir.Buffer) -> ir.Expr:
        """A view with none of its own has its tensor's, if their dtypes agree."""
        inherited = self.safe_values.get(tensor.root) if tensor.dtype is tensor.root.dtype else None
        return self.safe_values.get(tensor) or inherited or ir.values.const(0, tensor.dtype)

    def let(self, name: str, value: ir.Expr) -> ir.Var:
        var = ir.Var.holding(name, value)
        self.emit(ir.Let(var, value, span=here()))
        return var

    def step(self) -> None:
        """Count one step of compile-time work."""
        self._steps += 1
        if self._steps > MOST_STEPS:
            fail(f"compile-time loops and macros took more than the limit of {MOST_STEPS} steps", _USE_A_LOOP)

    def open(self, kind: BlockKind, span: Span | None = None) -> Block:
        if self.block.depth >= MOST_DEPTH:
            fail(f"run-time branches and loops are nested past the limit of {MOST_DEPTH}", "Flatten them.")
        if kind != "branch":
            self.tick()
        self.block = Block(kind, self.block, span or here(), self.clock, self.block.depth + 1)
        if kind == "parallel":
            self.parallel = self.parallel or self.block
        return self.block

    def close(self) -> ir.Body:
        block = self.block
        assert block.parent is not None
        block.is_open, self.block = False, block.parent
        if block is self.parallel:
            self.parallel = None
        return block.body()

    def mark(self) -> Callable[[], None]:
        """A function that drops all that is traced from now on. The same block must be open when it is called."""
        block, statements = self.block, self._statements
        lists: list[list[Any]] = [block.statements, self.workspaces, self.outputs]
        lists += [self.parallel.loop.before, self.parallel.loop.after] if self.parallel else []
        lengths, late = list(map(len, lists)), {position: [*lets] for position, lets in block.late.items()}

        def rewind() -> None:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            block.late = {position: lets for position, lets in block.late.items() if position < lengths[0]} | late
            self._statements = statements
            self.tick()

        return rewind

    def open_side(self, condition: ir.Expr, span: Span | None = None, host: Block | None = None) -> Block:
        """Open a side of a branch, which `host` or else the open block will hold."""
        side = condition, host or self.block
        self.open("branch", span).side = side
        return self.block

    def collect(self, action: Callable[[], Any], condition: ir.Expr = ir.TRUE) -> tuple[Any, ir.Body]:
        """The result of an action that runs under a condition, and the statements that it made."""
        self.open_side(condition)
        result = action()
        return result, self.close()


_USE_A_LOOP = "Check that the loop or the recursion ends, or use a run-time loop such as T.serial."
_active: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)
active = _active.get


@contextlib.contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    token = _active.set(trace)
    try:
        yield
    finally:
        _active.reset(token)
        if trace is not None:
            trace.cleanup.close()


def current() -> Trace:
    return active() or fail(
        "this is only allowed inside a kernel function", "Put it in a function under @T.prim_func or @smalti.jit."
    )


def launch() -> Launch:
    return current().launch or fail("this is only allowed inside a kernel", "Move it into `with T.Kernel(...)`.")


def emit(*statements: ir.Statement) -> None:
    current().emit(*statements)


def run(function: Callable[..., Any], arguments: Iterable[Any]) -> Any:
    """Call a kernel function. The chain of callers in a span ends here."""
    return function(*arguments)


def is_own(file: str) -> bool:
    return file.startswith((*_OWN_FOLDERS, "<frozen importlib"))


def here() -> Span | None:
    """The place in the user's code that is running, with the calls that led there from the kernel function."""
    frames: list[FrameType] = []
    inline = False
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not run.__code__:
        code = frame.f_code
        if not is_own(code.co_filename):
            if not (inline and frames[-1].f_code.co_filename == code.co_filename):
                frames.append(frame)
            inline = code.co_name[0] == "<"  # a lambda or a comprehension is part of its caller's line
            if active() is None:
                break
        frame = frame.f_back
    span = None
    for frame in reversed(frames):
        code = frame.f_code
        line, last_line, column, end = _positions(code)[frame.f_lasti // 2]
        end = end if last_line == line else 1 << 10
        span = Span(code.co_filename, line or frame.f_lineno, column or 0, end or 0, span)
    return span


def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    """The source position of each instruction. A code object's hash reads all of it, so its id is the key."""
    if id(code) not in _known_positions:
        _known_positions[id(code)] = list(code.co_positions())
        weakref.finalize(code, _known_positions.pop, id(code), None)
    return _known_positions[id(code)]


def fail(problem: str, remedy: str, span: Span | None = None) -> NoReturn:
    raise CompileError(problem, span or here(), remedy)


def nearest(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A question that offers the known word closest to a misspelt one; empty if none is close."""
    return f"Did you mean {prefix}{close}?" if (close := closest(word, known)) else ""


def choose(what: str, word: object, choices: dict[Any, Any]) -> Any:
    """What `choices` holds for an option's value."""
    if not isinstance(word, str | int | None) or word not in choices:
        fail(f"{word!r} is not a valid {what}", f"Use one of {', '.join(map(repr, choices))}.")
    return choices[word]
