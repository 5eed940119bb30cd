"""Runs the cases in a worker process, so that a kernel that faults or hangs costs only its own figure."""

import contextlib
import multiprocessing
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import partial
from typing import Any, Self

from smalti.autotuner import worker
from smalti.autotuner.worker import TrialFailed, Worker
from smalti.cli.bench.cases import Case, Variant
from smalti.cli.bench.records import Outcome, Settings

_LOADING_SECONDS = 300
_MOST_CRASHES = 2  # a contender that has crashed or hung this often is left out of that program's other cases

# Builds run in processes forked from a server that has imported the compiler, so they start at once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "smalti.kernel.jit", "smalti.language"])


class Session:
    """Use it in a `with` block, which starts and ends its worker."""

    def __init__(self, cases: Sequence[Case], settings: Settings) -> None:
        self._cases, self._settings = cases, settings
        self._worker = Worker(partial(_in_worker, "describe_machine", "cpu"))

    def __enter__(self) -> Self:
        self._worker.start()
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        self._worker.close(grace=0 if kind else self._settings.patience)

    def prepare(self) -> dict[str, str]:
        """Fill the disk caches on all cores, and describe the machine. A failed build shows again later."""
        cases, settings = self._cases, self._settings
        builds = [(variant, case) for case in cases for variant in settings.variants if variant.suits(case)]
        programs = {case.program for case in cases if settings.triton}
        with ProcessPoolExecutor(min(os.cpu_count() or 1, len(builds) + len(programs)), _CONTEXT) as pool:
            for program in programs:
                pool.submit(_in_worker, "warm_triton", [case for case in cases if case.program == program], settings)
            for variant, case in builds:
                with contextlib.suppress(BrokenProcessPool):  # a build has crashed its process
                    pool.submit(_build, variant, case, settings)
            return dict(self._worker.call(partial(_in_worker, "describe_machine", settings.device), _LOADING_SECONDS))

    def run(self) -> Iterator[Outcome]:
        crashes: Counter[tuple[str, str]] = Counter()
        for case in self._cases:
            lost = {
                name: "skipped after its earlier failures"
                for (program, name), count in crashes.items()
                if program == case.program and count >= _MOST_CRASHES
            }
            while True:
                try:
                    outcome = self._worker.call(partial(_measure, case, self._settings, lost), _LOADING_SECONDS)
                except TrialFailed as failure:
                    problem = f"{failure} (see --patience)" if failure.has_hung else str(failure)
                    if failure.step:
                        lost[failure.step] = problem
                        crashes[case.program, failure.step] += 1
                        continue
                    outcome = Outcome(case, problem=problem)
                yield outcome
                break


def _measure(case: Case, settings: Settings, lost: Mapping[str, str]) -> Any:
    def announce(name: str, timed: bool = False) -> None:
        worker.announce(name, settings.patience if timed else _LOADING_SECONDS)

    return _in_worker("measure", case, settings, lost, announce)


def _in_worker(function: str, *arguments: object) -> Any:
    """Only workers import torch."""
    from smalti.cli.bench import measure

    return getattr(measure, function)(*arguments)


def _build(variant: Variant, case: Case, settings: Settings) -> int:
    with warnings.catch_warnings(action="ignore"):
        return len(variant.compile(case, settings.dtype, settings.target).binary)
