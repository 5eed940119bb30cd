"""Turning functions into programs and macros."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, FunctionType, MethodType
from typing import Any

from smalti import ir
from smalti.errors import CompileError
from smalti.language import dtypes, missing, parameters, scalars, source, sources, tracer
from smalti.language.buffers import Tile
from smalti.language.scope import Scope
from smalti.language.tracer import MOST_DEPTH, Trace, fail


def plain_function(function: Any, decorator: str) -> FunctionType:
    if not isinstance(function, FunctionType):
        fail(f"{decorator} takes a function, not {scalars.describe(function)}", "Put it directly above a `def`.")
    return function


def annotation(function: FunctionType, name: str) -> Any:
    """A parameter's annotation. A postponed one may use the locals of the functions that are defining this one."""
    given = function.__annotations__.get(name)
    if not isinstance(given, str) or isinstance(given, dtypes.dtype) or dtypes.is_name(given):
        return given
    code = function.__code__
    outer: list[Any] = [inspect.getclosurevars(function).nonlocals]
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals is function.__globals__ and code.co_qualname.startswith(frame.f_code.co_qualname + "."):
            outer.append(frame.f_locals)
        frame = frame.f_back
    line = source.outline(function).lines[name]
    try:
        text = compile("\n" * (line - 1) + f"({given})", code.co_filename, "eval")
        return eval(text, function.__globals__ | dict(ChainMap(*outer)))
    except NameError as error:
        remedy = "Use that name in the function's body too, so that Python keeps it."
        raise CompileError(f"in the annotation of {name}, {error}", ir.Span(code.co_filename, line), remedy) from None


def run(function: FunctionType, trace: Trace, arguments: Iterable[Any]) -> Any:
    """Trace a kernel function, given one argument for each parameter."""
    with tracer.tracing(trace):
        try:
            with trace.frames:
                return tracer.run(source.twin(function)(Scope()), arguments)
        except (TypeError, ValueError) as error:
            if better := missing.explained(error, trace):
                raise better.with_traceback(error.__traceback__) from None
            raise


def prim_func(function: Callable[..., Any]) -> ir.Program:
    """Trace a function whose parameters are annotated tensors and scalars."""
    function = plain_function(function, "@T.prim_func")
    if source.outline(function).declared:  # its body types its parameters
        from smalti.language import eager

        return eager.trace(function, {})
    span = source.span_of(function)
    names = inspect.signature(function).parameters
    given = [parameters.make(name, annotation(function, name), span) for name in names]
    trace = Trace(function.__name__)
    return program(trace, given, run(function, trace, [parameter.handle for parameter in given]), span)


def program(trace: Trace, declared: Sequence[parameters.Parameter], result: Any, span: ir.Span) -> ir.Program:
    """The program of a finished trace, whose function returned `result`."""
    given = [trace.matched.get(node, node) if isinstance(node, ir.Var) else node for _, node, _ in declared]
    pointers = [
        node for node, each in zip(given, declared, strict=True) if each.is_pointer and isinstance(node, ir.Var)
    ]
    returned = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
    outputs = tuple(item.memory for item in returned if isinstance(item, Tile) and item.memory in trace.outputs)
    if len(outputs) != len(returned):
        fail("a kernel function can only return tensors from T.empty", "Write other results into a parameter.", span)
    for buffer in trace.outputs:
        if buffer not in outputs:
            fail(f"{buffer.name} is never returned", "Return it, or make it a workspace: T.alloc_global.", buffer.span)
    if not trace.kernels:
        fail(f"{trace.name} launches no kernel", "Put its work in a `with T.Kernel(...)` block.", span)
    everything = (*given, *trace.outputs, *trace.workspaces)
    sizes = _sizes(trace, everything)
    _make_names_distinct((*given, *sizes, *trace.outputs, *trace.workspaces))
    tensors = [each for each in (*given, *trace.outputs) if isinstance(each, ir.Buffer)]
    kernels = (
        sources.with_arguments(kernel, tensors) if number in trace.from_source else kernel
        for number, kernel in enumerate(trace.kernels)
    )
    return ir.Program(
        trace.name,
        (*given, *trace.outputs),
        tuple(kernels),
        sizes,
        outputs,
        tuple(trace.workspaces),
        tuple(pointers),
        span,
        trace.options,
    )


def _sizes(trace: Trace, everything: Sequence[ir.Buffer | ir.Var]) -> tuple[ir.Var, ...]:
    """The dynamic sizes of the tensors, in order of appearance."""
    tensors = [thing for thing in everything if isinstance(thing, ir.Buffer)]
    extents = [extent for tensor in tensors for extent in (*tensor.shape, *(tensor.strides or ()))]
    sizes = tuple(node for node in ir.walk.nodes(extents) if isinstance(node, ir.Var) and node in parameters.SIZES)
    if not parameters.SIZES.issubset(sizes):
        for kernel in trace.kernels:
            used = ir.walk.free_vars(kernel.body).union(*[extent.vars for extent in (*kernel.grid, kernel.when)])
            for size in (used & parameters.SIZES).difference(sizes):
                fail(
                    f"the dynamic size {size.name} is in no tensor's shape or strides, so a call cannot tell its value",
                    "Use it in a parameter's shape, or pass it as a scalar parameter.",
                    kernel.span,
                )
    return sizes


def _make_names_distinct(things: Iterable[ir.Buffer | ir.Var]) -> None:
    taken = set()
    for thing in things:
        while thing.name in taken:
            object.__setattr__(thing, "name", thing.name + "_")
        taken.add(thing.name)


class macro:
    """A function that is traced where it is called, so that it may branch and loop on run-time values."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = plain_function(function, "@T.macro")
        source.remember(function)
        functools.update_wrapper(self, function)

    @functools.cached_property
    def _parts(self) -> tuple[Callable[[Scope], Callable[..., Any]], inspect.Signature, frozenset[str]]:
        annotations = source.outline(self._function).annotations
        marked = (name for name, text in annotations.items() if "Ref" in text.partition("[")[0].split("."))
        return source.twin(self._function), inspect.signature(self._function, follow_wrapped=False), frozenset(marked)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        trace = tracer.current()
        twin, signature, references = self._parts
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            fail(f"the macro {self._function.__name__} cannot take these arguments: {error}", "Check the call.")
        bound.apply_defaults()
        trace.step()
        if trace.macros >= MOST_DEPTH:
            fail(
                f"macros call each other past the limit of {MOST_DEPTH} levels",
                "Recursion must end on a compile-time condition: both sides of a run-time `if` are traced.",
            )
        trace.macros += 1
        try:
            return twin(Scope(references))(*bound.arguments.values())
        finally:
            trace.macros -= 1
