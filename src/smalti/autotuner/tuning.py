"""One call to tune: its candidates, its device, and its winner on disk."""

import contextlib
import functools
import hashlib
import os
import platform
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from smalti import ir, toolchain
from smalti.autotuner import records
from smalti.autotuner.candidates import Candidate, Config
from smalti.autotuner.checks import Checker
from smalti.autotuner.inputs import Inputs, digest
from smalti.autotuner.records import SWITCHES, Outcome, with_switches
from smalti.autotuner.search import Search, run_here
from smalti.autotuner.settings import AutotuneError, Settings
from smalti.autotuner.worker import TrialFailed
from smalti.errors import PerformanceWarning
from smalti.kernel.backends import find_backend
from smalti.kernel.jit import JitFunction
from smalti.kernel.kernel import Kernel
from smalti.kernel.options import Options
from smalti.kernel.pass_configs import OWN_PREFIX
from smalti.kernel.target import parse_target
from smalti.profiler.places import device_of
from smalti.runtime.devices import CPU, Device, current_device, devices
from smalti.runtime.plan import TensorParameter

_MISSING = object()
_IGNORED = "ignored checks"  # a part of the cache's entry: the occasions of those that no candidate passed


def arguments_of(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != SWITCHES}


def positional_names(function: JitFunction) -> list[str]:
    parameters = function.signature.parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


def overridden(
    names: Sequence[str], arguments: Sequence[Any], keywords: Mapping[str, Any], tuned: Config
) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments and keywords, with the tuned values in place of any that it has for them."""
    rest = dict(tuned)
    named = [rest.pop(name, value) for name, value in zip(names, arguments, strict=False)]
    return [*named, *arguments[len(names) :]], {**keywords, **rest}


def options_of(function: JitFunction, config: Config) -> Options:
    switches = Options(pass_configs=config.get(SWITCHES)).settings
    return replace(function.options, pass_configs={**function.options.settings, **switches})


def layout_text(value: Any) -> str:
    return f"{value.dtype}{tuple(value.shape)}" if hasattr(value, "shape") and hasattr(value, "dtype") else ""


@dataclass(frozen=True)
class Tuning:
    """`captured` are the inputs of set_autotune_inputs."""

    function: JitFunction
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    configs: Sequence[Config]
    settings: Settings
    captured: Sequence[Any] | None

    def outcome(self) -> Outcome:
        """From the disk cache if its winner is still right, else from a search."""
        candidates, device, switches = [Candidate(config) for config in self.configs], self._device(), self._switches()
        inputs = Inputs(self.captured, self._passed, device, self.settings)

        def search() -> dict[str, bytes]:
            name = getattr(self.function, "__name__", "the kernel")
            searcher = Search(name, self._prepare, inputs, device, self.settings)
            winner, ref_latency = searcher.run(candidates, partial(self._neighbours, switches))
            outcome = Outcome(winner.config, winner.latency or 0.0, ref_latency, candidates)
            assert winner.kernel
            parts = {"record": records.encode(outcome, self.configs, self._evidence(winner.kernel, inputs, device))}
            return parts | ({_IGNORED: "\n".join(ignored).encode()} if (ignored := searcher.checker.ignored()) else {})

        @functools.cache
        def holds(record: bytes, ignored: bytes) -> bool:
            try:
                outcome, evidence = records.decode(record, self.configs)
                with warnings.catch_warnings(action="ignore", category=PerformanceWarning):
                    kernel = self._prepare(outcome.config)()
                    winner = Candidate(outcome.config, kernel=kernel, code=kernel.code(device))
            except Exception:  # a damaged record, or a config that no longer builds, which the search reports
                return False
            skipped = ignored.decode(errors="replace").splitlines()
            return evidence == self._evidence(kernel, inputs, device) and self._passes(winner, inputs, skipped)

        def is_fresh(parts: Mapping[str, bytes]) -> bool:
            return holds(parts.get("record", b""), parts.get(_IGNORED, b""))

        return records.decode(toolchain.cached(self._key(device), search, is_fresh)["record"], self.configs)[0]

    def _evidence(self, winner: Kernel, inputs: Inputs, device: Device) -> str:
        """A hash of what the verdict rests on: the winner's code, and for a vote all voters and the supplied inputs."""
        build = winner.build(winner.target or f"{device.platform}{'' if device == CPU else '/' + device.arch}")
        parts: list[object] = [ir.show(winner.program), build.source, hashlib.sha256(build.binary).hexdigest()]
        if not (self.settings.skip_check or self.settings.ref_prog):
            parts += map(self._fingerprint, self.configs)
            parts.append(digest(inputs.for_kernel(winner)) if inputs.are_supplied else "")
        return digest(parts)

    def _passes(self, winner: Candidate, inputs: Inputs, skipped: Sequence[str]) -> bool:
        """Check a recalled winner again. No key could cover all that a reference or a manual check may read."""
        if not (self.settings.ref_prog or self.settings.manual_check_prog):
            return True
        checker = Checker(inputs, self.settings, run_here, "", skipped)
        checker.expect(filter(None, [winner.kernel]))
        try:
            checker.check(winner)
        except TrialFailed:
            return False
        return not checker.ignored()

    def _switches(self) -> list[str]:
        """The keys of the schedule switches to search."""
        if not (wanted := self.settings.switches):
            return []
        from smalti import schedule

        known = [OWN_PREFIX + name.removeprefix(OWN_PREFIX) for name in schedule.SWITCHES]
        names = known if wanted is True else [wanted] if isinstance(wanted, str) else wanted
        keys = [OWN_PREFIX + name.removeprefix(OWN_PREFIX) for name in names]
        if unknown := [key for key in keys if key not in known]:
            raise AutotuneError(f"{unknown[0]!r} is not a schedule switch; they are {', '.join(known)}")
        return keys

    def _neighbours(self, switches: Sequence[str], config: Config) -> list[Config]:
        """The config with one more switch forced on or off. One that the user or an earlier round has set stays."""
        fixed = options_of(self.function, config).settings
        return [with_switches(config, {key: on}) for key in switches if key not in fixed for on in (False, True)]

    def _trace(self, config: Config) -> ir.Program:
        names = positional_names(self.function)
        arguments, keywords = overridden(names, self.arguments, self.keywords, arguments_of(config))
        return self.function.get_tir(*arguments, **keywords)

    def _prepare(self, config: Config) -> Callable[[], Kernel]:
        return partial(Kernel, self._trace(config), options_of(self.function, config))

    def _fingerprint(self, config: Config) -> str:
        """Empty for a config that cannot be traced."""
        with contextlib.suppress(Exception):  # the search reports it
            return hashlib.sha256(ir.show(self._trace(config)).encode(errors="replace")).hexdigest()
        return ""

    def _key(self, device: Device) -> list[str]:
        """The first program that traces stands for the function, its arguments and all that it closes over."""
        options, settings = self.function.options, self.settings
        checks = [_code_of(settings.ref_prog), _code_of(settings.manual_check_prog), _code_of(settings.supply_prog)]
        return [
            f"autotune {records.VERSION}",
            next(filter(None, map(self._fingerprint, self.configs)), ""),
            repr([sorted(config.items()) for config in self.configs]),
            repr((self.captured is None, [layout_text(value) for value in self._tensors()])),
            repr(
                (
                    _model(device),
                    device.sm_count,
                    str(self._target()),
                    options.out_idx,
                    options.settings,
                    options.aliases,
                )
            ),
            repr((*checks, replace(settings, ref_prog=None, manual_check_prog=None, supply_prog=None))),
            toolchain.identity(flags=options.flags, link=options.link) if device.platform == "cuda" else "",
            toolchain.package_digest(),
        ]

    def _target(self) -> Any:
        return parse_target(self.function.options.target) or parse_target(os.environ.get("SMALTI_TARGET"))

    def _tensors(self) -> list[Any]:
        values = (*self.arguments, *self.keywords.values()) if self.captured is None else self.captured
        return [value for value in values if hasattr(value, "__dlpack__")]

    def _device(self) -> Device:
        """Where the tensors are, else where the target runs."""
        target = self._target()
        vendor = (find_backend(target.backend).platform or "cpu") if target else "cuda" if devices() else "cpu"
        if vendor != "cpu" and not devices(vendor):
            raise AutotuneError(f"tuning for {target} needs such a GPU to measure on, and there is none")
        return device_of(self._tensors(), current_device(vendor))

    def _passed(self, kernel: Kernel) -> Sequence[Any] | None:
        """The call's own arguments for the kernel, if it has them all."""
        if self.function.is_lazy:
            return None
        signature = self.function.signature
        known = {name: value for name, value in self.keywords.items() if name in signature.parameters}
        bound = signature.bind_partial(*self.arguments, **known)
        bound.apply_defaults()
        values = [bound.arguments.get(given.name, _MISSING) for given in kernel.inputs]
        stands_in = (
            isinstance(given, TensorParameter) and value is not None and not hasattr(value, "__dlpack__")
            for given, value in zip(kernel.plan.given, values, strict=True)
        )
        return None if any(stands_in) or any(value is _MISSING for value in values) else values


def _model(device: Device) -> str:
    """A cluster's nodes may share one cache, and not one kind of processor."""
    if device.platform != "cpu":
        return device.name
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as facts:
        return next((line for line in facts if line.startswith(("model name", "CPU part"))), "")
    return platform.processor()


def _code_of(function: object) -> str:
    """Enough of a function to tell, in another process, that it has been replaced or edited."""
    code = getattr(function, "__code__", None)
    if code is None:
        return str(getattr(function, "__qualname__", type(function).__qualname__))
    return repr((code.co_code, code.co_names, [one for one in code.co_consts if isinstance(one, int | float | str)]))
