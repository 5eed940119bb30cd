"""The search: build all candidates side by side, then check and time them one at a time."""

import contextlib
import importlib
import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from smalti.autotuner import trials
from smalti.autotuner.settings import AutotuneError, AutotuneWarning, Settings
from smalti.autotuner.trials import Held, HostBinary, Timing
from smalti.autotuner.worker import TrialFailed, Worker, describe
from smalti.errors import PerformanceWarning, SmaltiError
from smalti.kernel.kernel import Kernel
from smalti.profiler.compare import clone, is_torch
from smalti.profiler.kernels import Profiler, Tolerance, results_of
from smalti.profiler.supply import supply
from smalti.runtime.code import Code, HostCode, PythonCode
from smalti.runtime.devices import Device
from smalti.toolchain.parallel import usable_cores

Config: TypeAlias = dict[str, Any]
Neighbours: TypeAlias = Callable[[Config], list[Config]]
Result = TypeVar("Result")

_FINALISTS = 3
_WORTH_ANOTHER_ROUND = 0.99
_MOST_ANSWERS = 4
_REASONS_SHOWN = 8


@dataclass(eq=False)
class Candidate:
    """One config. It ends with a latency in milliseconds, or with the problem that ruled it out."""

    config: Config
    latency: float | None = None
    problem: str = ""
    kernel: Kernel | None = field(default=None, repr=False)
    code: Code | None = field(default=None, repr=False)


@dataclass
class _Case:
    """The inputs of all candidates with the same parameters, and the answers to check against.

    With a reference that is its answer. Without, each new answer is added, and `supporters` are those that gave it.
    """

    inputs: Held
    answers: list[Held]
    supporters: list[list[Candidate]] = field(default_factory=list)


class Search:
    """`prepare` traces a config, and returns what builds its kernel. `inputs` gives the caller's own, if any."""

    def __init__(
        self,
        name: str,
        prepare: Callable[[Config], Callable[[], Kernel]],
        inputs: Callable[[Kernel], Sequence[Any] | None],
        device: Device,
        settings: Settings,
    ) -> None:
        self._name = name
        self._prepare = prepare
        self._given_inputs = inputs
        self._device = device
        self._settings = settings
        self._timing = Timing(settings.warmup, settings.rep, settings.backend, str(device))
        self._cases: dict[object, _Case] = {}
        self._worker = Worker(partial(_start, str(device)))
        self._folder = ""
        self._first_error: Exception | None = None
        self._built: list[Candidate] = []
        self._by_code: dict[Code | None, Candidate] = {}
        self._twins: dict[Candidate, Candidate] = {}  # a candidate, and an earlier one with the very same code

    def run(self, candidates: list[Candidate], neighbours: Neighbours) -> tuple[Candidate, float | None]:
        """The winner, and the reference's latency. Every candidate is left with its latency or its problem.

        The `neighbours` of the best config are added to the list and tried, for as long as that pays.
        """
        if self._device.platform != "cpu" and not importlib.util.find_spec("torch"):
            raise AutotuneError("tuning on a GPU needs PyTorch, to copy and compare tensors")
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="smalti-tuning-"))
            stack.callback(self._worker.close)
            progress = stack.enter_context(_progress_bar())
            if self._device.platform != "cpu":
                self._worker.start()
            best = self._round(candidates, progress)
            while best:
                known = [candidate.config for candidate in candidates]
                more = [Candidate(config) for config in neighbours(best.config) if config not in known]
                candidates += more
                before, best = best.latency or 0, self._round(more, progress)
                if best and (best.latency or 0) >= before * _WORTH_ANOTHER_ROUND:
                    break
            self._outvote()
            winner = self._final()
            ref_latency = self._time_reference(winner) if winner else None
        for twin, first in self._twins.items():
            twin.latency, twin.problem = first.latency, first.problem
        if winner is None:
            raise AutotuneError(f"no config of {self._name} works:{_reasons(candidates)}") from self._first_error
        if wrong := [candidate for candidate in self._built if candidate.problem]:
            message = f"{len(wrong)} of the configs of {self._name} compiled, but then failed:{_reasons(wrong)}"
            warnings.warn(message, AutotuneWarning, stacklevel=2)
        return winner, ref_latency

    def _round(self, candidates: Sequence[Candidate], progress: Progress) -> Candidate | None:
        """Build, check and time these. Return the best so far of those that most agree with."""
        self._build_all(candidates, progress)
        start = len(self._built)
        for candidate in (one for one in candidates if not one.problem):
            if (first := self._by_code.setdefault(candidate.code, candidate)) is candidate:
                self._built.append(candidate)
            else:
                self._twins[candidate] = first
        for candidate in progress.track(self._built[start:], description=f"Timing {self._name}"):
            best = self._ranked(self._built) if self._settings.early_stop else []
            self._try(candidate, best[0].latency if best else None)
        return next(iter(self._ranked(self._built)), None)

    def _ranked(self, among: Sequence[Candidate]) -> list[Candidate]:
        outvoted = self._minorities()
        timed = (one for one in among if one.latency is not None and one not in outvoted)
        return sorted(timed, key=lambda one: one.latency or 0)

    def _build_all(self, candidates: Sequence[Candidate], progress: Progress) -> None:
        """Tracing runs the user's code, so it stays on this thread. The compilers run without the GIL."""

        def build(candidate: Candidate, make: Callable[[], Kernel]) -> None:
            with self._skipping(candidate):
                candidate.kernel = kernel = make()
                candidate.code = code = kernel.code(self._device)
                if isinstance(code, HostCode):
                    candidate.code = HostBinary(code.plan, kernel.build(kernel.target or "cpu").binary)

        task = progress.add_task(f"Compiling {self._name}", total=len(candidates))
        with warnings.catch_warnings(action="ignore", category=PerformanceWarning), contextlib.ExitStack() as stack:
            pool, builds = ThreadPoolExecutor(usable_cores(), "smalti-tune"), []
            stack.callback(pool.shutdown, cancel_futures=True)
            for candidate in candidates:
                with self._skipping(candidate):
                    builds.append(pool.submit(build, candidate, self._prepare(candidate.config)))
            progress.advance(task, len(candidates) - len(builds))
            for _ in as_completed(builds):
                progress.advance(task)

    @contextlib.contextmanager
    def _skipping(self, candidate: Candidate) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            candidate.problem = describe(error)
            self._first_error = self._first_error or error

    def _try(self, candidate: Candidate, best: float | None) -> None:
        case, settings = self._case(candidate), self._settings
        try:
            if not settings.skip_check:
                self._check(candidate, case)
            self._time(candidate, best * settings.early_stop_factor if best else None)
        except TrialFailed as failure:
            candidate.problem = str(failure)

    def _time(self, candidate: Candidate, give_up_above: float | None) -> None:
        timing = replace(self._timing, give_up_above=give_up_above)
        candidate.latency = self._run(trials.time, candidate, self._case(candidate).inputs, timing)

    def _check(self, candidate: Candidate, case: _Case) -> None:
        settings = self._settings
        tolerance = Tolerance(settings.rtol, settings.atol, settings.max_mismatched_ratio)
        by_hand = settings.ref_prog and settings.manual_check_prog
        keep = bool(by_hand) or (not settings.ref_prog and len(case.answers) < _MOST_ANSWERS)
        answers = [] if by_hand else case.answers
        arguments = case.inputs, answers, tolerance, keep, not settings.ref_prog
        differences, results = self._run(trials.compare, candidate, *arguments)
        if by_hand and results:
            try:
                by_hand(results.get(), case.answers[0].get())
            except AssertionError as error:
                raise TrialFailed(f"its result is wrong: {describe(error)}") from None
        elif settings.ref_prog:
            if differences[0]:
                raise TrialFailed(f"its result is wrong: {differences[0]}")
        elif results:
            case.answers.append(results)
            case.supporters.append([candidate])
        elif differences[-1]:
            raise TrialFailed(f"it disagrees with the other configs: {differences[0]}")
        else:
            case.supporters[len(differences) - 1].append(candidate)

    def _run(self, trial: Callable[..., Result], candidate: Candidate, *arguments: object) -> Result:
        work = partial(trial, candidate.code, *arguments)
        if not isinstance(candidate.code, PythonCode):
            return self._worker.call(work, self._settings.timeout)
        try:
            return work()
        except SmaltiError as error:
            raise TrialFailed(describe(error)) from None

    def _minorities(self) -> dict[Candidate, list[Candidate]]:
        """Without a reference, the answer that most candidates gave is taken as right; of equals, the first."""
        outvoted: dict[Candidate, list[Candidate]] = {}
        for case in self._cases.values():
            majority = max(case.supporters, key=len, default=[])
            outvoted |= {one: majority for group in case.supporters if group is not majority for one in group}
        return outvoted

    def _outvote(self) -> None:
        for candidate, majority in self._minorities().items():
            candidate.latency = None
            candidate.problem = f"its result differs from that of {majority[0].config}" + (
                f" and {len(majority) - 1} more" if len(majority) > 1 else ""
            )

    def _final(self) -> Candidate | None:
        """Time the best few again, back to back: the first of a long run met a cooler chip."""
        finalists = self._ranked(self._built)[:_FINALISTS]
        for candidate in finalists if len(finalists) > 1 else ():
            try:
                self._time(candidate, None)
            except TrialFailed as failure:
                candidate.latency, candidate.problem = None, str(failure)
        return next(iter(self._ranked(finalists) or self._ranked(self._built)), None)

    def _time_reference(self, winner: Candidate) -> float | None:
        if not (reference := self._settings.ref_prog):
            return None
        copies = [clone(value) for value in self._case(winner).inputs.get()]
        return self._timing.measure(lambda: reference(*copies))

    def _case(self, candidate: Candidate) -> _Case:
        kernel = candidate.kernel
        assert kernel
        key = tuple(
            tuple(getattr(parameter, fact, None) for fact in ("dtype", "shape", "strides", "origin"))
            for parameter in kernel.plan.parameters
        )
        if key not in self._cases:
            inputs, reference = self._inputs(kernel), not self._settings.skip_check and self._settings.ref_prog
            answers = [Held(results_of(reference, kernel.plan, inputs), self._folder)] if reference else []
            self._cases[key] = _Case(Held([_portable(value, self._device) for value in inputs], self._folder), answers)
        return self._cases[key]

    def _inputs(self, kernel: Kernel) -> Sequence[Any]:
        settings, parameters = self._settings, Profiler(kernel).parameters()
        if (inputs := self._given_inputs(kernel)) is None:
            if settings.supply_prog:
                inputs = settings.supply_prog(parameters)
            else:
                inputs = [supply(parameter, settings.supply_type, self._device, {}) for parameter in parameters]
        if len(inputs) != len(parameters):
            names = ", ".join(parameter.name for parameter in parameters)
            raise AutotuneError(
                f"{self._name} takes {len(parameters)} inputs ({names}), and {len(inputs)} were supplied"
            )
        return inputs


def _portable(value: Any, device: Device) -> Any:
    """As a torch tensor or a NumPy array of its own: what can be copied, compared and sent to the worker."""
    if is_torch(value) or not hasattr(value, "__dlpack__"):
        return clone(value)
    if device.platform == "cpu":
        return clone(value) if hasattr(value, "flags") else importlib.import_module("numpy").array(value)
    return clone(importlib.import_module("torch").from_dlpack(value))


def _start(place: str) -> None:
    if place != "cpu":
        torch = importlib.import_module("torch")
        torch.cuda.set_device(place)
        torch.zeros(1, device=place)


def _progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    shown = console.is_terminal or console.is_jupyter
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not shown)


def _reasons(candidates: Sequence[Candidate]) -> str:
    lines = [f"{candidate.config}: {candidate.problem}" for candidate in candidates[:_REASONS_SHOWN]]
    more = [f"and {len(candidates) - len(lines)} more"] * (len(candidates) > len(lines))
    return "".join(f"\n  {line}" for line in lines + more)
