"""`@autotune`, and the tuned function that it makes."""

import contextlib
import contextvars
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from smalti import forks
from smalti.autotuner.candidates import Candidate, Config
from smalti.autotuner.memory import Captured, Choice, Memory
from smalti.autotuner.records import SWITCHES, with_switches
from smalti.autotuner.settings import AutotuneError, Settings
from smalti.autotuner.tuning import Tuning, arguments_of, options_of, overridden, positional_names
from smalti.kernel.jit import JitFunction
from smalti.kernel.kernel import Kernel
from smalti.kernel.options import Options
from smalti.kernel.pass_configs import OWN_PREFIX
from smalti.language.eager import runtime_parameters
from smalti.runtime.operators import unseen_by_dynamo

Space: TypeAlias = Iterable[Mapping[str, Any]] | Mapping[str, Iterable[Any]]
"""A list of configs, or each argument's values, of which every combination is one."""

Configs: TypeAlias = Space | Callable[..., Space]

MOST_CONFIGS = 100_000

_captured: contextvars.ContextVar[Captured | None] = contextvars.ContextVar("autotune inputs", default=None)


@contextlib.contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Tune on these inputs, given one by one or as a list, instead of on random ones. They are not changed."""
    token = _captured.set(Captured(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else inputs))
    try:
        yield
    finally:
        _captured.reset(token)


def get_autotune_inputs() -> list[Any] | None:
    return _captured.get()


@dataclass(frozen=True)
class AutotuneResult:
    """Latencies are in milliseconds. `candidates` has every config, with its latency or its problem."""

    kernel: Kernel
    config: Config
    latency: float
    ref_latency: float | None
    candidates: list[Candidate]

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()

    @property
    def func(self) -> Any:
        return self.kernel.program


class TunedFunction:
    """Called like the @jit function below it, less the tuned arguments. Passing one fixes it, unless `ignored`."""

    def __init__(self, function: Any, configs: Configs, settings: Settings, ignored: Iterable[str] = ()) -> None:
        self.function = function if isinstance(function, JitFunction) else JitFunction(function, Options())
        functools.update_wrapper(self, self.function.function)
        self._configs = configs if callable(configs) else list_configs(configs)
        self._settings = settings
        self._ignored = frozenset([ignored] if isinstance(ignored, str) else ignored)
        self._names = positional_names(self.function)
        self._memories: dict[Hashable, Memory] = {}
        self._lock = forks.Lock()

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        choice = self._choose(arguments, keywords)
        values, named = overridden(self._names, arguments, keywords, choice.arguments)
        result = choice.function(*values, **named)
        return _labelled(result, choice) if self.function.is_lazy else result

    def compile(self, /, *arguments: Any, **keywords: Any) -> Kernel:
        """The best kernel for these arguments, in either style."""
        choice = self._choose(arguments, keywords)
        values, named = overridden(self._names, arguments, keywords, choice.arguments)
        return _labelled(choice.function.compile(*values, **named), choice)

    def tune(self, /, *arguments: Any, **keywords: Any) -> AutotuneResult:
        """The best kernel, and what became of every config."""
        if not (outcome := self._choose(arguments, keywords).outcome):
            raise AutotuneError("there is nothing to tune: the call gives every argument that the configs have")
        return AutotuneResult(self.compile(*arguments, **keywords), **vars(outcome))

    @functools.cached_property
    def _run_time(self) -> frozenset[str]:
        return frozenset(runtime_parameters(self.function.function) or ())

    @unseen_by_dynamo
    def _choose(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Choice:
        """The key only picks a config. The kernel always comes from the call's own arguments."""
        passed = dict(zip(self._names, arguments, strict=False)) | keywords
        key = tuple(
            (name, None if name in self._ignored else _mark(value, name in self._run_time))
            for name, value in (*passed.items(), *(("*", extra) for extra in arguments[len(self._names) :]))
        )
        if (captured := None if self._ignored else _captured.get()) is not None:
            key += tuple(("input", _mark(value, True)) for value in captured)
        memory = self._memories.get(key) or self._memories.setdefault(key, Memory(self._names, self._pinned(passed)))
        if choice := memory.find(arguments, keywords, captured):
            return choice
        with self._lock:
            if not (choice := memory.find(arguments, keywords, captured)):
                choice = self._search(arguments, keywords, set(passed) - self._ignored)
                memory.add(choice, arguments, keywords, self._grounds(passed))
            return choice

    def _grounds(self, passed: Config) -> list[object]:
        """What a verdict rests on, besides the winner's program. A vote rests on all that the other configs read."""
        settings = self._settings
        checks = settings.ref_prog, settings.manual_check_prog, settings.supply_prog, self._configs
        grounds: list[object] = [*filter(callable, checks)]
        if not settings.skip_check and (not settings.ref_prog or self._pinned(passed) is None):
            constants = (value for name, value in passed.items() if name not in self._run_time | self._ignored)
            grounds += [self.function.function, *filter(_is_mutable_object, constants)]
        return grounds

    def _pinned(self, passed: Config) -> Config | None:
        names = self._ignored.intersection(passed)
        return None if names & self._run_time else {name: passed[name] for name in names}

    def _search(self, arguments: tuple[Any, ...], keywords: dict[str, Any], passed: set[str]) -> Choice:
        configs = list_configs(_call(self._configs, arguments, keywords)) if callable(self._configs) else self._configs
        tuned = {name for config in configs for name in arguments_of(config)}
        parameters = self.function.signature.parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        if (unknown := sorted(tuned - parameters.keys())) and not takes_any:
            raise AutotuneError(
                f"the configs have {', '.join(unknown)}, and the function takes {', '.join(parameters)}"
            )
        if tuned and tuned <= passed and not self._settings.switches and not any(SWITCHES in one for one in configs):
            return Choice(self.function, {}, None)
        rest = ({name: value for name, value in config.items() if name not in passed} for config in configs)
        distinct = list({repr(sorted(config.items())): config for config in rest}.values())
        outcome = Tuning(self.function, arguments, keywords, distinct, self._settings, _captured.get()).outcome()
        function = self.function.with_options(pass_configs=options_of(self.function, outcome.config).pass_configs)
        return Choice(function, arguments_of(outcome.config), outcome)


def _mark(value: Any, run_time: bool) -> Hashable:
    if hasattr(value, "__dlpack__"):
        return value.shape, value.dtype, getattr(value, "device", None) if run_time else None
    return value is None if run_time else repr(value)


def _is_mutable_object(value: object) -> bool:
    """Whether it is compared by address, and can be guarded without being kept alive."""
    kind: Any = type(value)
    return kind.__eq__ is object.__eq__ and bool(kind.__weakrefoffset__)


def _labelled(kernel: Kernel, choice: Choice) -> Kernel:
    if outcome := choice.outcome:
        kernel.config, kernel.latency, kernel.ref_latency = dict(outcome.config), outcome.latency, outcome.ref_latency
    return kernel


def _call(configs: Callable[..., Space], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Space:
    return configs(*arguments, **keywords) if inspect.signature(configs).parameters else configs()


def list_configs(space: Space) -> list[Config]:
    items: Iterable[Any] = space
    if isinstance(space, Mapping):
        choices = [values if isinstance(values, list | tuple | range) else [values] for values in space.values()]
        items = (dict(zip(space, values, strict=True)) for values in itertools.product(*choices))
    configs = list(itertools.islice(items, MOST_CONFIGS + 1)) if isinstance(items, Iterable) else []
    if not configs or not all(isinstance(config, Mapping) for config in configs):
        raise AutotuneError(
            "configs must be a list of one or more dicts, a dict of lists, or a function that gives one"
        )
    if len(configs) > MOST_CONFIGS:
        raise AutotuneError(f"there are more than {MOST_CONFIGS} configs")
    return [_gathered(config) for config in configs]


def _gathered(config: Mapping[str, Any]) -> Config:
    """With keys such as "smalti.NAME" moved under "pass_configs"."""
    switches = {key: value for key, value in config.items() if str(key).startswith((OWN_PREFIX, "tl."))}
    rest = {key: value for key, value in config.items() if key not in switches}
    gathered = with_switches(rest, switches)
    Options(pass_configs=gathered.get(SWITCHES))  # a misspelt switch is an error, not a candidate to skip
    return gathered


def autotune(
    func: Any = None, /, *, configs: Configs = ({},), do_not_specialize: Iterable[str] | None = None, **settings: Any
) -> Any:
    """Above `@smalti.jit`: measure each config at the first call with new arguments, and use the fastest.

    The other keywords are the fields of `Settings`. A change in an argument in `do_not_specialize` starts no search.
    """
    decorate = functools.partial(
        TunedFunction, configs=configs, settings=Settings(**settings), ignored=do_not_specialize or ()
    )
    return decorate if func is None else decorate(func)
