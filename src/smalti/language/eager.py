"""The eager style, in which the function under @smalti.jit is itself the kernel and learns its sizes from a call."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import math
import re
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any, NoReturn, TypeAlias

from smalti import ir
from smalti.errors import ArgumentError, CompileError
from smalti.language import dtypes, functions, memory, parameters, scalars, source, tracer
from smalti.language.buffers import Tile
from smalti.language.outline import Place
from smalti.language.tracer import Trace, fail

_TYPED = re.compile(rf"(\w+\.)*(\w*Tensor|Buffer|ptr|Symmetric)\b|T\.Group$|\w+\.({'|'.join(dtypes.NAMES)})$")


def runtime_parameters(function: Callable[..., Any]) -> tuple[str, ...] | None:
    """The parameters of an eager-style function that are tensors or run-time scalars; None for the lazy style."""
    if not isinstance(function, FunctionType):
        return None
    try:
        text = source.outline(function)
    except CompileError:  # a lazy-style function needs no source
        return None
    if text.defines:
        return None
    typed = [name for name, annotation in text.annotations.items() if _is_typed(annotation)]
    names = tuple(name for name in inspect.signature(function).parameters if name in text.declared or name in typed)
    return names if text.launches or names else None


def _is_typed(annotation: str) -> bool:
    return bool(_TYPED.match(annotation)) and not annotation.startswith(("torch.", "np.", "numpy."))


Sizes: TypeAlias = dict[tuple[str, str, int | None], Any]
"""What a trace read of its tensors: by parameter, "shape", "strides", "dtype" or "ndim", and dimension or None."""


def agrees(sizes: Sizes, tensors: Mapping[str, Any]) -> bool:
    """Whether a trace would read the same of these tensors."""
    ranks = all(len(tensors[name].shape) == rank for (name, field, _), rank in sizes.items() if field == "ndim")
    return ranks and all(_size(tensors[name], *place) == seen for (name, *place), seen in sizes.items())


def _size(tensor: Any, field: Any, dim: Any) -> Any:
    if field in ("ndim", "dtype"):
        return len(tensor.shape) if field == "ndim" else tensor.dtype
    return tuple(map(int, getattr(tensor, field))) if dim is None else int(getattr(tensor, field)[dim])


@functools.lru_cache(maxsize=256)
def _item_taken(code: CodeType, offset: int, field: str) -> int | None:
    """The index, if the instruction at `offset` reads the attribute of `x.field[index]` and that is a literal."""
    instructions = list(dis.get_instructions(code))
    at = sum(each.offset <= offset for each in instructions) - 1
    if len(instructions) < at + 3:
        return None
    read, index, take = instructions[at : at + 3]
    is_literal = index.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(index.argval) is int
    is_item = take.opname == "BINARY_SUBSCR" or (take.opname, take.argrepr) == ("BINARY_OP", "[]")
    return index.argval if (read.opname, read.argval) == ("LOAD_ATTR", field) and is_literal and is_item else None


class Undeclared:
    """A run-time parameter before the statement that gives its type. What is read of it is fixed at compile time."""

    def __init__(self, call: Call, name: str) -> None:
        self._call, self._name = call, name

    @property
    def shape(self) -> Any:
        return self._extents("shape")

    @property
    def strides(self) -> Any:
        return self._extents("strides")

    @property
    def ndim(self) -> Any:
        return self._call.read(self._name, "ndim")

    @property
    def dtype(self) -> Any:
        name = self._call.read(self._name, "dtype")
        return dtypes.dtype(name) if name in dtypes.NAMES else name

    def _extents(self, field: str) -> Any:
        """`x.shape[1]` must not fix the other sizes, so code that is about to take one item is given only that."""
        caller = sys._getframe(2)
        dim = _item_taken(caller.f_code, caller.f_lasti, field)
        found = self._call.read(self._name, field, dim)
        return found if dim is None else {dim: found}

    def dim(self) -> Any:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self._call.read(self._name, "shape", dim)

    def stride(self, dim: int | None = None) -> Any:
        return self._call.read(self._name, "strides", dim)

    def numel(self) -> int:
        return int(math.prod(self.shape))

    def __len__(self) -> int:
        return int(self.size(0))

    def __bool__(self, *_: object) -> NoReturn:
        fail(f"{self._name} is used before it has a type", f"Move `{self._name}: ...` above this line.")

    __getitem__ = __index__ = __float__ = __eq__ = __bool__
    __hash__ = object.__hash__


class Call:
    """The arguments that an eager-style function is traced for."""

    def __init__(self, function: FunctionType, arguments: Mapping[str, Any], sizes: Sizes) -> None:
        self.function, self.arguments, self.sizes = function, arguments, sizes
        self._probed: _Probe | None = None
        self.text = source.outline(function)
        self.made: dict[str, parameters.Parameter] = {}

    def read(self, name: str, field: str, dim: int | None = None) -> Any:
        given = self.arguments[name]
        if not isinstance(getattr(given, "dtype", None), str):
            raise ArgumentError(f"{self.function.__name__}: {name!r} must be a tensor, not {type(given).__name__}")
        self.sizes[name, "ndim", None] = len(given.shape)
        return self.sizes.setdefault((name, field, dim), _size(given, field, dim))

    def declare(self, name: str, annotation: Any) -> Any:
        """The parameter `name`, now that its type is known."""
        if annotation in (parameters.Tensor, parameters.StridedTensor):
            annotation = self._like_argument(name)
        self.made[name] = parameters.make(name, annotation, tracer.here() or source.span_of(self.function))
        return self.made[name].handle

    def _like_argument(self, name: str) -> parameters.Tensor:
        if self.arguments.get(name) is None:
            raise ArgumentError(f"{self.function.__name__} needs the tensor {name} to learn its shape")
        return parameters.Tensor(self.read(name, "shape"), self.read(name, "dtype"), strides=self.read(name, "strides"))

    @property
    def _probe(self) -> _Probe:
        """Python that needs a size's value ends the probe, and then the text says where the size stands."""
        if self._probed is None:
            self._probed = _Probe(self.function, self.arguments, self.sizes)
            with contextlib.suppress(Exception):
                _run(self._probed)
        return self._probed

    def size(self, name: str, variable: str) -> Any:
        """The size that the keyword `name` gives, or else the first tensor whose type has it as an extent."""
        if name in self.arguments and name not in self.text.declared:
            return int(self.arguments[name])
        places = self._probe.found.get(name) or self.text.places.get(variable, [])
        for parameter, field, dim, rank in places:
            if self.arguments.get(parameter) is not None:
                if (found := self.read(parameter, "ndim")) != rank:
                    raise ArgumentError(f"{parameter} must have {rank} dimensions, and it has {found}")
                in_bytes = parameter in self._probe.packed and (field == "shape") == (dim == rank - 1)
                return self.read(parameter, field, dim) << in_bytes
        if not places:
            fail(f"{name} is no extent or stride of any parameter", f"Use it in a shape, or pass {name}= by keyword.")
        tensors = " or ".join(dict.fromkeys(place[0] for place in places))
        raise ArgumentError(f"{self.function.__name__} cannot tell the size {name}: pass {tensors}, or {name}=")


class _Probed(Exception):
    """The probe has seen all that it needs."""


class _Probe(Call):
    """A first run with unknown sizes, as far as the last declaration, that notes where each size stands."""

    def __init__(self, function: FunctionType, arguments: Mapping[str, Any], sizes: Sizes) -> None:
        super().__init__(function, arguments, sizes)
        self.found: dict[str, list[Place]] = {}
        self.packed: set[str] = set()  # the parameters with two elements to a byte, whose tensors count bytes
        self._names: dict[ir.Expr, str] = {}

    def size(self, name: str, variable: str) -> Any:
        unknown = ir.Var(name, ir.dtypes.INT32, (0, ir.dtypes.INT32.limits[1]), is_index=True)
        self._names[unknown] = name
        return scalars.Value(unknown)

    def declare(self, name: str, annotation: Any) -> Any:
        if isinstance(annotation, parameters.Tensor) and annotation.dtype.bits == 4:
            self.packed.add(name)
        for field in ("shape", "strides"):
            given = getattr(annotation, field, None)
            extents = () if given is None else memory.extents_of(given)
            for dim, extent in enumerate(extents):
                if extent in self._names:
                    self.found.setdefault(self._names[extent], []).append((name, field, dim, len(extents)))
        handle = super().declare(name, annotation)
        if self.text.declared and self.text.declared <= self.made.keys():
            raise _Probed
        return handle


def _call() -> Call:
    call: Call | None = tracer.current().call
    return call or fail("this belongs to the eager style", "Use it directly in a function under @smalti.jit.")


def const(name: str, dtype: Any = "int32") -> Any:
    """Sizes that are read from the arguments, with one compilation for each value."""
    if not isinstance(name, str):
        return scalars.cast(name, dtype)
    call, names, span = _call(), parameters.split_names(name), tracer.here()
    variables = call.text.targets.get(span.line if span else 0, names)
    sizes = tuple(map(call.size, names, variables if len(variables) == len(names) else names))
    return sizes if len(sizes) > 1 else sizes[0]


def empty(*shape: Any, dtype: Any = "float32") -> Tile:
    """An output, which each call allocates and returns."""
    if len(shape) == 2 and (isinstance(shape[0], tuple | list) or not scalars.is_number(shape[1])):
        return empty(shape[0], dtype=shape[1])
    return memory.global_tensor(shape[0] if len(shape) == 1 else shape, dtype, tracer.current().outputs)


def _run(call: Call) -> tuple[Trace, Any]:
    function, given = call.function, []
    state = Trace(function.__name__)
    state.call, names = call, runtime_parameters(function) or ()
    for name in inspect.signature(function).parameters:
        if name in names and name not in call.text.declared:
            with tracer.tracing(None):
                given.append(call.declare(name, functions.annotation(function, name)))
        elif name in names and call.arguments.get(name) is not None:
            given.append(Undeclared(call, name))
        else:
            given.append(call.arguments.get(name))
    return state, functions.run(function, state, given)


def trace(function: Callable[..., Any], arguments: Mapping[str, Any], sizes: Sizes | None = None) -> ir.Program:
    """The program of an eager-style function.

    `arguments` has the compile-time parameters, any sizes given by keyword, and the run-time arguments that the
    caller gave. A tensor is an object with `shape`, `strides` and `dtype`. What is read of those is added to `sizes`.
    """
    function = functions.plain_function(function, "@smalti.jit")
    names = runtime_parameters(function) or ()
    state, result = _run(call := Call(function, arguments, {} if sizes is None else sizes))
    span = source.span_of(function)
    # A parameter whose annotation is on a compile-time path that was not taken accepts anything.
    declared = [call.made.get(name) or parameters.make(name, parameters.ptr, span) for name in names]
    return functions.program(state, declared, result, span)
