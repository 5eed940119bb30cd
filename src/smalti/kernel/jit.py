"""`@smalti.jit`: a function whose kernels are traced on demand and remembered while what they read is unchanged."""

import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, Unpack, overload

import numpy as np

from smalti import forks, ir
from smalti.errors import ArgumentError, CompileError, SmaltiError, Span
from smalti.kernel.guards import Argument, Guards, Watch
from smalti.kernel.kernel import Kernel, as_program, fixed
from smalti.kernel.options import Keywords, Options
from smalti.kernel.variants import Traced, Variant, Variants, outline
from smalti.language import Tensor, eager, source
from smalti.runtime._native import call_key, find_route
from smalti.runtime.constants import constant_of
from smalti.runtime.frameworks import layout_of
from smalti.runtime.operators import Backward, Traceable, dynamo_is_tracing
from smalti.runtime.plan import Plan
from smalti.runtime.signatures import Binding
from smalti.runtime.views import Layout, dense_strides

_REMEMBERED_CALLS = 4096


class _Route(NamedTuple):
    """How one form of call reaches its kernel. With no `pick`, the kernel is what the call returns."""

    guards: Guards
    kernel: Kernel
    pick: slice | Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]] | None


class _Call(NamedTuple):
    """`constants` has the sizes that are given by keyword too. `is_symbolic` if torch.compile gave any of them."""

    constants: dict[str, Any]
    run_time: dict[str, Any]
    bound: inspect.BoundArguments
    is_symbolic: bool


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
        self._fingerprints: dict[Hashable, tuple[Guards, str]] = {}
        self._variants = Variants()
        self._twins: weakref.WeakKeyDictionary[Kernel, Kernel] = weakref.WeakKeyDictionary()
        source.remember(function)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if dynamo_is_tracing():
            from smalti.runtime.frameworks.dynamo import call_function

            return call_function(self._token, arguments, keywords)
        route = find_route(self._routes, arguments, keywords, self._places)
        _, kernel, pick = route or self._route(arguments, keywords)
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
    def run_time_places(self) -> frozenset[int | str]:
        """The names of the run-time parameters, and the positions of those that have one."""
        names = self._run_time or ()
        return frozenset((*names, *(at for at, name in enumerate(self._positional()) if name in names)))

    @property
    def out_idx(self) -> int | Sequence[int] | None:
        return self.options.out_idx

    @property
    def pass_configs(self) -> Mapping[str, object] | None:
        return self.options.pass_configs

    def compile(self, /, *arguments: Any, **keywords: Any) -> Kernel:
        """The kernel for these arguments. In the eager style, a T.Tensor or sizes can stand in for a tensor."""
        return self._kernel(self._variant(self._bind(arguments, keywords, partly=True)))

    def fingerprint(self, /, *arguments: Any, **keywords: Any) -> str:
        """A hash of what `compile` would build now: the program, its flags and its headers. It builds nothing."""
        found = find_route(self._fingerprints, arguments, keywords, self._places)
        if found is None:
            call = self._bind(arguments, keywords, partly=True)
            key, variant = self._key(call, arguments, keywords), self._variant(call)
            found = variant.guards, variant.traced.fingerprint
            _remember(self._fingerprints, key, found)
        fingerprint: str = found[1]
        return fingerprint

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
        return self._trace(self._bind(arguments, keywords, partly=True), {})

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
        twin._routes, twin._twins = {}, weakref.WeakKeyDictionary()
        return twin

    def forget_calls(self) -> None:
        self._routes.clear()
        self._fingerprints.clear()

    @functools.cached_property
    def _run_time(self) -> tuple[str, ...] | None:
        return eager.runtime_parameters(self.function)

    def _route(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Route:
        call = self._bind(arguments, keywords, partly=False)
        key = self._key(call, arguments, keywords)
        variant = self._variant(call)
        kernel = self._kernel(variant)
        route = _Route(variant.guards, kernel, None if self.is_lazy else self._picker(kernel, len(arguments)))
        _remember(self._routes, key, route)
        return route

    def _key(self, call: _Call, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable:
        """What `find_route` will look for. None if the next such call must go the long way too."""
        self._places = self._places or self.run_time_places
        has_stand_in = any(isinstance(call.bound.arguments[name], Tensor) for name in call.run_time)
        if call.is_symbolic or has_stand_in or _torch_is_compiling():
            return None
        return call_key(arguments, keywords, self._places)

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

    @forks.compiling()
    def _bind(self, arguments: tuple[Any, ...], keywords: dict[str, Any], partly: bool) -> _Call:
        """Keywords that an eager function does not have are sizes."""
        parameters, run_time = self.signature.parameters, self._run_time or ()
        takes_any = self.is_lazy or any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        sizes = {name: value for name, value in keywords.items() if not takes_any and name not in parameters}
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
        given = {name: value for name, value in bound.arguments.items() if name not in run_time} | sizes
        for name, value in given.items():
            if isinstance(value, np.ndarray):  # most likely, it was meant for the kernel
                message = f"{self._name}: {name!r} is fixed at compile time, so it must be hashable"
                raise ArgumentError(f"{message}. To build an array's values in, pass its .tolist()")
        constants = constant_of(given)
        bound.arguments.update({name: value for name, value in constants.items() if name not in sizes})
        seen = {name: self._layout(name, value) for name, value in bound.arguments.items() if name in run_time}
        return _Call(constants, seen, bound, constants is not given)

    def _layout(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            shape, strides = (tuple(x) if isinstance(x, Sequence) else (x,) for x in (value.shape, value.strides or ()))
            if not all(isinstance(number, int) for number in (*shape, *strides)):
                raise ArgumentError(f"{self._name}: a T.Tensor that stands in for {name!r} must have plain sizes")
            return Layout(shape, strides or dense_strides(shape), str(value.dtype))
        try:
            return layout_of(value)
        except (BufferError, RuntimeError) as error:
            raise ArgumentError(f"{self._name}: {name!r} cannot be passed to a kernel: {error}") from error

    def _kernel(self, variant: Variant) -> Kernel:
        kernel = variant.traced.kernel
        if self.backward is None:
            return kernel
        return self._twins.get(kernel) or self._twins.setdefault(kernel, kernel.with_backward(self.backward))

    @forks.compiling()
    def _variant(self, call: _Call) -> Variant:
        """One whose guards hold, traced now if there is none."""
        arguments, keywords = self._arguments(call)
        given = {each.name: each.value for each in (*arguments, *keywords.values()) if each}
        owners: list[weakref.ref[Any]] = []
        kinds = [(name, isinstance(value, Layout)) for name, value in call.run_time.items() if value is not None]
        key = frozenset(kinds), frozenset((name, outline(value, owners)) for name, value in call.constants.items())
        watch = functools.partial(Watch, self.function, arguments, keywords, self._lists())
        with self._variants.lock(key):
            known = self._variants[key]
            found = next((each for each in known if each.guards.hold((), given) and self._serves(each, call)), None)
            for variant in [found] if found else self._traced(call, watch, known):
                variant.owners = tuple(owners)
                self._variants.use(key, variant)
        if not found and self._variants.trim():
            self.forget_calls()
        if variant.guards.steps and _torch_is_compiling():
            from smalti.kernel.guards.graphs import guard_graph

            guard_graph(self._name, variant.guards, given, watch)
        return variant

    def _arguments(self, call: _Call) -> tuple[list[Argument | None], dict[str, Argument | None]]:
        """The call's positional and other arguments, as guards find them in any call. Those of run time are None."""
        arguments: list[Argument | None] = []
        keywords: dict[str, Argument | None] = {}
        for name, parameter in self.signature.parameters.items():
            value, position = call.constants.get(name), len(arguments)
            if parameter.kind == parameter.VAR_POSITIONAL:
                arguments += [Argument(item, at, f"*{at}", None) for at, item in enumerate(value or (), position)]
            elif parameter.kind == parameter.VAR_KEYWORD:
                keywords |= {key: Argument(item, -1, key, None) for key, item in (value or {}).items()}
            elif parameter.kind == parameter.KEYWORD_ONLY:
                keywords[name] = Argument(value, -1, name, parameter.default) if name in call.constants else None
            else:
                arguments.append(Argument(value, position, name, parameter.default) if name in call.constants else None)
        sizes = call.constants.keys() - self.signature.parameters
        return arguments, keywords | {name: Argument(call.constants[name], -1, name, None) for name in sizes}

    def _lists(self) -> list[object]:
        """The options that can be changed in place."""
        return [each for each in (self.options.compile_flags, self.options.link) if isinstance(each, list)]

    def _traced(self, call: _Call, start: Callable[[], Watch], known: Sequence[Variant]) -> list[Variant]:
        sizes: dict[Any, Any] = {}
        watch = start()
        traced = Traced(watch.run(lambda: self._trace(call, sizes)), fixed(self.options))
        traced = next((each.traced for each in known if each.traced.is_like(traced)), traced)
        if not self.is_lazy:
            _check(traced.signature, call)  # so that a wrong call costs no build
        conditions = [traced.files_are_unchanged] if traced.has_files else []
        return [Variant(guards, sizes, traced, ()) for guards in watch.guards(conditions)]

    def _serves(self, variant: Variant, call: _Call) -> bool:
        """Any tensors will do that fit the program's signature, and agree in what the trace read of them."""
        try:
            return self.is_lazy or (
                eager.agrees(variant.sizes, call.run_time) and _check(variant.traced.signature, call)
            )
        except ArgumentError:
            return False

    def _trace(self, call: _Call, sizes: dict[Any, Any]) -> ir.Program:
        if not self.is_lazy:
            tensors = {name: value for name, value in call.run_time.items() if value is not None}
            return as_program(eager.trace(self.function, call.constants | tensors, sizes))
        result = self.function(*call.bound.args, **call.bound.kwargs)
        if not isinstance(getattr(result, "program", result), ir.Program):
            code = getattr(inspect.unwrap(self.function), "__code__", None)
            span = code and Span(code.co_filename, code.co_firstlineno)
            raise CompileError(
                f"{self._name} returned a {type(result).__name__}", span, "Return its @T.prim_func function."
            )
        return as_program(result)


class _Method:
    def __init__(self, function: JitFunction) -> None:
        self.__wrapped__ = function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.__wrapped__ if instance is None else functools.partial(self.__wrapped__, instance)


def _remember(routes: dict[Hashable, Any], key: Hashable, route: object) -> None:
    if len(routes) >= _REMEMBERED_CALLS:
        routes.clear()
    if key is not None:
        routes[key] = route


def _torch_is_compiling() -> bool:
    guards = sys.modules.get("torch._guards")
    return guards is not None and guards.TracingContext.try_get() is not None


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
