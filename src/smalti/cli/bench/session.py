"""Runs the cases in worker processes, so that a kernel that faults or hangs costs only its own figure."""

import multiprocessing
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from multiprocessing.connection import Connection
from typing import Any

from smalti.cli.bench.cases import Case, Variant
from smalti.cli.bench.records import Outcome, Settings

_LOADING_SECONDS = 300
_STRIKES = 2  # a contender that has brought down this many workers sits out that program's other cases

# Workers are forked from a server that has imported torch and has not touched the GPU, so they start at once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["smalti.cli.bench.measure", "smalti.cli.bench.session", "smalti.kernel.jit", "smalti.language"]
)


def prepare(cases: Sequence[Case], settings: Settings) -> dict[str, str]:
    """Describe the machine, and meanwhile fill the disk caches on all cores. A failed build shows again later."""
    builds = [(variant, case) for case in cases for variant in settings.variants if variant.suits(case)]
    programs = {case.program for case in cases if settings.triton}
    workers = min(os.cpu_count() or 1, len(builds) + len(programs))
    # A build that crashes its process breaks its whole pool.
    with ProcessPoolExecutor(1, _CONTEXT) as apart, ProcessPoolExecutor(workers, _CONTEXT) as pool:
        machine = apart.submit(_in_worker, "describe_machine", settings.device)
        jobs = [
            pool.submit(_in_worker, "warm_triton", [case for case in cases if case.program == program], settings)
            for program in programs
        ]
        wait([*jobs, *(pool.submit(_build, variant, case, settings) for variant, case in builds)])
        return dict(machine.result())


def run(cases: Sequence[Case], settings: Settings) -> Iterator[Outcome]:
    lost: dict[str, dict[str, str]] = defaultdict(dict)
    strikes: Counter[tuple[str, str]] = Counter()
    waiting = list(cases)
    while waiting:
        try:
            for outcome in _supervise(tuple(waiting), settings, lost):
                waiting.pop(0)
                yield outcome
        except _WorkerDown as down:
            name, problem = down.args
            if not name:
                yield Outcome(waiting.pop(0), problem=problem)
                continue
            program = waiting[0].program
            lost[str(waiting[0])][name] = problem
            strikes[program, name] += 1
            for case in waiting:
                if case.program == program and strikes[program, name] >= _STRIKES:
                    lost[str(case)].setdefault(name, "skipped after its earlier failures")


class _WorkerDown(Exception):
    """Its arguments are the contender that was running, if any, and what happened."""


def _supervise(cases: Sequence[Case], settings: Settings, lost: Mapping[str, dict[str, str]]) -> Iterator[Outcome]:
    inbox, outbox = _CONTEXT.Pipe(duplex=False)
    worker = _CONTEXT.Process(target=_work, args=(cases, settings, dict(lost), outbox))
    worker.start()
    outbox.close()
    try:
        for _ in cases:
            yield _await_outcome(inbox, settings)
        worker.join(settings.patience)  # a sanitizer or profiler reports as the process ends
    finally:
        worker.kill()
        worker.join()
        inbox.close()


def _await_outcome(inbox: Connection, settings: Settings) -> Outcome:
    name, seconds = "", float(_LOADING_SECONDS)
    while inbox.poll(seconds):
        try:
            message = inbox.recv()
        except EOFError:
            raise _WorkerDown(name, "crashed its process") from None
        if isinstance(message, Outcome):
            return message
        if isinstance(message, str):
            raise _WorkerDown(name, message)
        name, seconds = message[0], settings.patience if message[1] else _LOADING_SECONDS
    raise _WorkerDown(name, f"hung: no answer in {seconds:g} s (see --patience)")


def _work(cases: Sequence[Case], settings: Settings, lost: Mapping[str, dict[str, str]], outbox: Connection) -> None:
    def announce(name: str, timed: bool = False) -> None:
        outbox.send((name, timed))

    try:
        for case in cases:
            outbox.send(_in_worker("measure", case, settings, lost.get(str(case), {}), announce))
    except Exception as error:
        outbox.send(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")


def _in_worker(function: str, *arguments: object) -> Any:
    """Only workers import torch."""
    from smalti.cli.bench import measure

    return getattr(measure, function)(*arguments)


def _build(variant: Variant, case: Case, settings: Settings) -> int:
    with warnings.catch_warnings(action="ignore"):
        return len(variant.compile(case, settings.dtype, settings.target).binary)
