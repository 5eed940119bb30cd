"""`@smalti.jit`: a function whose kernels are traced on demand and remembered by their compile-time arguments."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, Unpack, overload

from smalti import ir
from smalti.errors import ArgumentError, CompileError, SmaltiError, Span
from smalti.kernel.kernel import Kernel, as_program
from smalti.kernel.options import Keywords, Options
from smalti.kernel.planning import signature_of
from smalti.runtime._native import call_key
from smalti.runtime.constants import constant_of, frozen
from smalti.runtime.frameworks import layout_of
from smalti.runtime.operators import Backward, Traceable, dynamo_is_tracing
from smalti.runtime.plan import Plan
from smalti.runtime.signatures import Binding
from smalti.runtime.views import Layout, dense_strides

_REMEMBERED_CALLS = 4096


class _Route(NamedTuple):
    """How one form of call reaches its kernel. With no `pick`, the kernel is what the call returns."""

    kernel: Kernel
    pick: slice | Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]] | None


class _Call(NamedTuple):
    constants: dict[str, Any]
    run_time: dict[str, Any]
    bound: inspect.BoundArguments


class JitFunction(Traceable):
    """In the lazy style a call returns a `Kernel`. In the eager style it runs one, and returns its outputs."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        if not callable(function):
            raise CompileError(
                f"smalti.jit decorates a function, not a {type(function).__name__}",
                remedy="For a program, use smalti.compile.",
            )
        functools.update_wrapper(self, function)
        super().__init__()
        self.function = function
        self.options = options
        self.signature = inspect.signature(function)
        self._name = getattr(function, "__name__", "the kernel")
        self._places: frozenset[int | str] = frozenset()
        self._routes: dict[Hashable, _Route] = {}
        self._kernels: dict[Hashable, list[Kernel]] = {}
        self._twins: dict[Kernel, Kernel] = {}
        self._locks: dict[Hashable, Any] = {}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if dynamo_is_tracing():
            from smalti.runtime.frameworks.dynamo import KernelInGraph, call_in_graph, is_lazy

            return (KernelInGraph if is_lazy(self._token) else call_in_graph)(self._token, arguments, keywords)
        kernel, pick = self._routes.get(call_key(arguments, keywords, self._places)) or self._route(arguments, keywords)
        if pick is None:
            return kernel
        passed = arguments[pick] if isinstance(pick, slice) else pick(arguments, keywords)
        return kernel._launch(kernel, kernel._executables, kernel._roles, passed, False)

    def __set_name__(self, owner: type, name: str) -> None:
        """With a `__get__` of its own, torch 2.11 could not compile a module that has one as an attribute."""
        setattr(owner, name, _Method(self))

    def __repr__(self) -> str:
        return f"<smalti.jit function {self._name}>"

    @property
    def is_lazy(self) -> bool:
        return self._run_time is None

    @property
    def out_idx(self) -> int | Sequence[int] | None:
        return self.options.out_idx

    @property
    def pass_configs(self) -> Mapping[str, object] | None:
        return self.options.pass_configs

    def compile(self, /, *arguments: Any, **keywords: Any) -> Kernel:
        """The kernel for these arguments. In the eager style, a T.Tensor or sizes can stand in for a tensor."""
        return self._kernel(self._bind(arguments, keywords, partly=True))

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[Kernel | None]:
        """`compile` for each dictionary of keywords or tuple of arguments, in threads. Ignored errors give None."""
        from concurrent.futures import ThreadPoolExecutor

        def compile_one(config: Any) -> Kernel | None:
            try:
                kernel = self.compile(**config) if isinstance(config, Mapping) else self.compile(*config)
                if not kernel.target and kernel.device.platform != "cpu":
                    kernel.code(kernel.device)
            except SmaltiError:
                if ignore_error:
                    return None
                raise
            return kernel

        with ThreadPoolExecutor(num_workers) as pool:
            return list(pool.map(compile_one, configs))

    def get_tir(self, /, *arguments: Any, **keywords: Any) -> ir.Program:
        """The traced program for these arguments, before `out_idx` is applied."""
        return self._trace(self._bind(arguments, keywords, partly=True))

    def get_kernel_source(self, /, *arguments: Any, **keywords: Any) -> str:
        return self.compile(*arguments, **keywords).get_kernel_source()

    def with_options(self, **changes: Any) -> "JitFunction":
        """The same function with other keywords of `jit`."""
        other = JitFunction(self.function, dataclasses.replace(self.options, **changes))
        other.backward = self.backward
        return other

    def with_backward(self, backward: Backward) -> Self:
        """A twin whose kernels all have this backward. Its inputs are the run-time arguments."""
        twin = super().with_backward(backward)
        twin._routes, twin._twins = {}, {}
        return twin

    @functools.cached_property
    def _run_time(self) -> tuple[str, ...] | None:
        from smalti.language.eager import runtime_parameters

        return runtime_parameters(self.function)

    def _route(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Route:
        call = self._bind(arguments, keywords, partly=False)
        kernel = self._kernel(call)
        route = _Route(kernel, None if self.is_lazy else self._picker(kernel, len(arguments)))
        positional = self._positional()
        self._places = frozenset((*call.run_time, *(at for at, name in enumerate(positional) if name in call.run_time)))
        if (key := call_key(arguments, keywords, self._places)) is not None:
            if len(self._routes) >= _REMEMBERED_CALLS:
                self._routes.clear()
            self._routes[key] = route
        return route

    def _positional(self) -> list[str]:
        return [
            name
            for name, parameter in self.signature.parameters.items()
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]

    def _picker(self, kernel: Kernel, count: int) -> Any:
        """What takes the kernel's arguments out of a call with `count` positional ones."""
        names, positional = [given.name for given in kernel.inputs], self._positional()[:count]
        if names == positional[: len(names)]:
            return slice(len(names))
        places = [
            (positional.index(name) if name in positional else None, name, self.signature.parameters[name].default)
            for name in names
        ]
        return lambda arguments, keywords: tuple(
            [keywords.get(name, default) if at is None else arguments[at] for at, name, default in places]
        )

    def _bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any], partly: bool) -> _Call:
        """Keywords that an eager function does not have are sizes."""
        parameters, run_time = self.signature.parameters, self._run_time or ()
        takes_any = self.is_lazy or any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        sizes = {
            name: constant_of(value) for name, value in keywords.items() if not takes_any and name not in parameters
        }
        try:
            bound = self.signature.bind_partial(
                *arguments, **{name: value for name, value in keywords.items() if name not in sizes}
            )
        except TypeError as error:
            raise ArgumentError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        for name in parameters:
            if name not in bound.arguments and not (partly and name in run_time):
                raise ArgumentError(f"{self._name}: the argument {name!r} is missing")
        bound.arguments.update(
            {name: constant_of(value) for name, value in bound.arguments.items() if name not in run_time}
        )
        constants = {name: value for name, value in bound.arguments.items() if name not in run_time}
        seen = {name: self._layout(name, value) for name, value in bound.arguments.items() if name in run_time}
        return _Call(constants | sizes, seen, bound)

    def _layout(self, name: str, value: Any) -> Any:
        from smalti.language import Tensor

        if isinstance(value, Tensor):
            shape, strides = (tuple(x) if isinstance(x, Sequence) else (x,) for x in (value.shape, value.strides or ()))
            if not all(isinstance(number, int) for number in (*shape, *strides)):
                raise ArgumentError(f"{self._name}: a T.Tensor that stands in for {name!r} must have plain sizes")
            return Layout(shape, strides or dense_strides(shape), str(value.dtype))
        try:
            return layout_of(value)
        except (BufferError, RuntimeError) as error:
            raise ArgumentError(f"{self._name}: {name!r} cannot be passed to a kernel: {error}") from error

    def _kernel(self, call: _Call) -> Kernel:
        absent = tuple(name for name, value in call.run_time.items() if value is None)
        key = absent, frozenset((name, self._frozen(name, value)) for name, value in call.constants.items())
        with self._locks.setdefault(key, threading.RLock()):
            known = self._kernels.setdefault(key, [])
            kernel = next((kernel for kernel in reversed(known) if self._serves(kernel, call)), None)
            if kernel is None:
                program = self._trace(call)
                kernel = next((kernel for kernel in known if ir.show(kernel.program) == ir.show(program)), None)
            if kernel is None:
                if not self.is_lazy:
                    _check(signature_of(program), call)  # so that a wrong call costs no build
                known.append(kernel := Kernel(program, self.options))
            if self.backward is not None and kernel not in self._twins:
                self._twins[kernel] = kernel.with_backward(self.backward)
            return self._twins.get(kernel, kernel)

    def _serves(self, kernel: Kernel, call: _Call) -> bool:
        """Tracing sees nothing of a tensor but what the program's signature then says, so any that fits will do."""
        try:
            return self.is_lazy or _check(kernel.plan, call)
        except ArgumentError:
            return False

    def _trace(self, call: _Call) -> ir.Program:
        if not self.is_lazy:
            from smalti.language.eager import trace

            tensors = {
                name: value for name, value in call.run_time.items() if value is None or isinstance(value, Layout)
            }
            return as_program(trace(self.function, call.constants | tensors))
        result = self.function(*call.bound.args, **call.bound.kwargs)
        if not isinstance(getattr(result, "program", result), ir.Program):
            code = getattr(inspect.unwrap(self.function), "__code__", None)
            span = code and Span(code.co_filename, code.co_firstlineno)
            raise CompileError(
                f"{self._name} returned a {type(result).__name__}", span, "Return its @T.prim_func function."
            )
        return as_program(result)

    def _frozen(self, name: str, value: Any) -> Hashable:
        try:
            return frozen(value)
        except TypeError as error:
            message = f"{self._name}: {name!r} is fixed at compile time, so it must be hashable: {error}"
            raise ArgumentError(message) from None


class _Method:
    def __init__(self, function: JitFunction) -> None:
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._function if instance is None else functools.partial(self._function, instance)


def _check(plan: Plan, call: _Call) -> bool:
    """Raises if the call's tensors do not fit the plan. False if some are missing, so that there is no telling."""
    tensors = [given.name for given in plan.given if hasattr(given, "shape")]
    if not all(name in call.run_time for name in tensors):
        return False
    values = [call.run_time.get(given.name) for given in plan.given]
    arguments = [
        value if given.name in tensors or isinstance(value, int) else None
        for given, value in zip(plan.given, values, strict=True)
    ]
    Binding(plan, arguments).check(lambda left, right: bool(left != right))
    return True


@overload
def jit(
    func: Callable[..., Any], /, *, out_idx: int | Sequence[int] | None = None, **keywords: Unpack[Keywords]
) -> JitFunction: ...
@overload
def jit(
    *, out_idx: int | Sequence[int] | None = None, **keywords: Unpack[Keywords]
) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(func: Any = None, /, *, out_idx: int | Sequence[int] | None = None, **keywords: Unpack[Keywords]) -> Any:
    """Decorate a function that returns a `@T.prim_func` (lazy), or that is a kernel itself (eager).

    See `Options` for the keywords.
    """
    options = Options(out_idx, **keywords)
    return functools.partial(JitFunction, options=options) if func is None else JitFunction(func, options)
