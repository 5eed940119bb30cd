"""The search: build all candidates side by side, then check and time them one at a time."""

import contextlib
import importlib
import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from smalti.autotuner import trials
from smalti.autotuner.candidates import Candidate, Config
from smalti.autotuner.checks import Checker
from smalti.autotuner.inputs import Inputs
from smalti.autotuner.settings import AutotuneError, AutotuneWarning, Settings
from smalti.autotuner.trials import HostBinary, Timing
from smalti.autotuner.worker import TrialFailed, Worker, describe
from smalti.errors import PerformanceWarning, SmaltiError
from smalti.kernel.kernel import Kernel
from smalti.profiler.compare import clone
from smalti.profiler.places import torch_device, torch_module
from smalti.runtime.code import Code, HostCode, PythonCode
from smalti.runtime.devices import Device
from smalti.toolchain.parallel import usable_cores

Neighbours: TypeAlias = Callable[[Config], list[Config]]
Result = TypeVar("Result")

_FINALISTS = 3
_WORTH_ANOTHER_ROUND = 0.99
_REASONS_SHOWN = 8


class Search:
    """`prepare` traces a config, and returns what builds its kernel."""

    def __init__(
        self,
        name: str,
        prepare: Callable[[Config], Callable[[], Kernel]],
        inputs: Inputs,
        device: Device,
        settings: Settings,
    ) -> None:
        self._name = name
        self._prepare = prepare
        self._inputs = inputs
        self._device = device
        self._settings = settings
        self._timing = Timing(settings.warmup, settings.rep, settings.backend, str(device))
        self._worker = Worker(partial(_start, device))
        self.checker: Checker
        self._first_error: Exception | None = None
        self._built: list[Candidate] = []
        self._by_code: dict[Code | None, Candidate] = {}
        self._duplicates: dict[Candidate, Candidate] = {}  # a candidate, and an earlier one with identical code

    def run(self, candidates: list[Candidate], neighbours: Neighbours) -> tuple[Candidate, float | None]:
        """The winner, and the reference's latency. Every candidate is left with its latency or its problem.

        The `neighbours` of the best config are added to the list and tried, while the best time improves.
        """
        if self._device.platform != "cpu" and not importlib.util.find_spec("torch"):
            raise AutotuneError("tuning on a GPU needs PyTorch, to copy and compare tensors")
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="smalti-tuning-"))
            self.checker = Checker(self._inputs, self._settings, self._run, folder)
            stack.callback(trials.forget)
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
            for candidate, problem in self.checker.ruled_out().items():
                candidate.latency, candidate.problem = None, problem
            winner = self._final()
            ref_latency = self._time_reference(winner) if winner else None
        for duplicate, first in self._duplicates.items():
            duplicate.latency, duplicate.problem = first.latency, first.problem
        if winner is None:
            raise AutotuneError(f"no config of {self._name} works:{_reasons(candidates)}") from self._first_error
        if wrong := [candidate for candidate in self._built if candidate.problem]:
            message = f"{len(wrong)} of the configs of {self._name} compiled, but then failed:{_reasons(wrong)}"
            warnings.warn(message, AutotuneWarning, stacklevel=2)
        return winner, ref_latency

    def _round(self, candidates: Sequence[Candidate], progress: Progress) -> Candidate | None:
        """Build, check and time these. Return the fastest so far that is not ruled out."""
        self._build_all(candidates, progress)
        self.checker.expect(one.kernel for one in candidates if one.kernel and not one.problem)
        start = len(self._built)
        for candidate in (one for one in candidates if not one.problem):
            if (first := self._by_code.setdefault(candidate.code, candidate)) is candidate:
                self._built.append(candidate)
            else:
                self._duplicates[candidate] = first
        for candidate in progress.track(self._built[start:], description=f"Timing {self._name}"):
            best = self._ranked(self._built) if self._settings.early_stop else []
            self._try(candidate, best[0].latency if best else None)
        return next(iter(self._ranked(self._built)), None)

    def _ranked(self, among: Sequence[Candidate]) -> list[Candidate]:
        outvoted = self.checker.ruled_out()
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
        try:
            self.checker.check(candidate)
            self._time(candidate, best * self._settings.early_stop_factor if best else None)
        except TrialFailed as failure:
            candidate.problem = str(failure)

    def _time(self, candidate: Candidate, give_up_above: float | None) -> None:
        timing = replace(self._timing, give_up_above=give_up_above)
        candidate.latency = self._run(trials.time, candidate, self.checker.inputs(candidate), timing)

    def _run(self, trial: Callable[..., Result], candidate: Candidate, *arguments: object) -> Result:
        if isinstance(candidate.code, PythonCode):
            return run_here(trial, candidate, *arguments)
        return self._worker.call(partial(trial, candidate.code, *arguments), self._settings.timeout)

    def _final(self) -> Candidate | None:
        """Time the best few again, back to back: the GPU was cooler for the first candidates."""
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
        copies = [clone(value) for value in self.checker.inputs(winner).get()]
        return self._timing.measure(lambda: reference(*copies))


def run_here(trial: Callable[..., Result], candidate: Candidate, *arguments: object) -> Result:
    try:
        return trial(candidate.code, *arguments)
    except SmaltiError as error:
        raise TrialFailed(describe(error)) from None


def _start(device: Device) -> None:
    if device.platform != "cpu":
        torch = importlib.import_module("torch")
        torch_module(device).set_device(device.index)
        torch.zeros(1, device=torch_device(device))


def _progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    shown = console.is_terminal or console.is_jupyter
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not shown)


def _reasons(candidates: Sequence[Candidate]) -> str:
    lines = [f"{candidate.config}: {candidate.problem}" for candidate in candidates[:_REASONS_SHOWN]]
    more = [f"and {len(candidates) - len(lines)} more"] * (len(candidates) > len(lines))
    return "".join(f"\n  {line}" for line in lines + more)
