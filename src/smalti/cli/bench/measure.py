"""Checks and times the contenders of one case. This runs in a worker process, which a bad kernel may crash."""

import importlib.util
import math
import platform
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from smalti.cli.bench import timing, workloads
from smalti.cli.bench.cases import Case
from smalti.cli.bench.records import Outcome, Score, Settings
from smalti.cli.bench.workloads import Entry, Workload
from smalti.errors import SmaltiError

ERROR_LIMIT = 2.0
TRITON = "Triton"


class Announce(Protocol):
    def __call__(self, name: str, timed: bool = False) -> None:
        """Name the contender to blame if this process dies. A `timed` step has nothing to load or compile."""


def describe_machine(device: str) -> dict[str, str]:
    facts = {"torch": str(torch.__version__)}
    if device == "cpu":
        return {"device": f"{_processor_name()}, {torch.get_num_threads()} threads", **facts}
    if not torch.cuda.is_available():
        raise SmaltiError(f"torch {torch.__version__} sees no GPU: install its CUDA build, or give --target cpu")
    return {"device": torch.cuda.get_device_name(), **facts, "CUDA": str(torch.version.cuda)}


def warm_triton(cases: Sequence[Case], settings: Settings) -> None:
    """Fill Triton's disk cache."""
    for case in cases:
        if entry := _triton_entry(case, settings):
            job = workloads.workload(case)
            entry(*(_empty(shape, settings) for shape in (*job.inputs, job.output)))
            _finish(settings)


def measure(case: Case, settings: Settings, lost: Mapping[str, str], announce: Announce) -> Outcome:
    """`lost` has the contenders that have crashed or hung a worker, with the reason."""
    job = workloads.workload(case)
    vendor = job.library if settings.device == "cuda" else "torch"
    torch.manual_seed(0)
    sets = [[_empty(shape, settings).normal_() for shape in job.inputs] for _ in range(timing.INPUT_SETS)]
    out = _empty(job.output, settings)
    exact = job.exact(*(tensor.double() for tensor in sets[0]))
    vendor_errors = _errors(job.vendor, sets[0], out, exact)

    scores: dict[str, Score] = {}
    measurements = {}
    for name, make in _contenders(case, job, vendor, settings).items():
        score = scores[name] = Score(name, lost.get(name, ""))
        if score.problem:
            continue
        with _blamed(score, settings):
            announce(name)
            entry = make()
            announce(name, timed=score.ours and settings.device == "cuda")
            if entry is not workloads.copy:
                _judge(score, _errors(entry, sets[0], out, exact), vendor_errors)
            if settings.rounds and not score.problem:
                prepare = timing.gpu_lap if settings.device == "cuda" else timing.cpu_lap
                measurements[name] = prepare(partial(_call, entry, sets, out))

    times = timing.race(measurements, settings.rounds, partial(announce, timed=settings.device == "cuda"))
    amount = job.operations / 1e12 or sum(tensor.nbytes for tensor in (*sets[0], out)) / 1e9
    baseline = times.get(next(iter(scores)))
    for name, seconds in times.items():
        scores[name].seconds, scores[name].rate = seconds, amount / seconds
        scores[name].ratio = baseline and baseline / seconds
    return Outcome(case, "TFLOP/s" if job.operations else "GB/s", list(scores.values()))


def _contenders(case: Case, job: Workload, vendor: str, settings: Settings) -> dict[str, Callable[[], Entry]]:
    """How to make each entry, the baseline first."""
    makers: dict[str, Callable[[], Entry]] = {}
    if job.copy_bound and settings.device == "cuda" and settings.rounds:
        makers["device copy"] = lambda: workloads.copy
    makers[vendor] = lambda: job.vendor
    if triton := _triton_entry(case, settings):
        makers[TRITON] = lambda: triton
    for variant in settings.variants:
        if variant.suits(case):
            makers[variant.name] = partial(variant.compile, case, settings.dtype, settings.target)
    return makers


def _triton_entry(case: Case, settings: Settings) -> Entry | None:
    if not settings.triton or importlib.util.find_spec("triton") is None:
        return None
    from smalti.cli.bench import triton_entries

    return triton_entries.entry(case)


def _call(entry: Entry, sets: Sequence[Sequence[Tensor]], out: Tensor, index: int) -> None:
    entry(*sets[index], out)


def _errors(entry: Entry, inputs: Sequence[Tensor], out: Tensor, exact: Tensor) -> tuple[float, float]:
    """The Euclidean and the largest distance from the exact answer. An element left unwritten gives NaN."""
    result = entry(*inputs, out.fill_(math.nan))
    difference = (result if isinstance(result, Tensor) else out).double() - exact
    return float(difference.norm()), float(difference.abs_().max())


def _judge(score: Score, errors: Sequence[float], vendor_errors: Sequence[float]) -> None:
    if not all(map(math.isfinite, errors)):
        score.problem = "wrong: the result has NaN or infinity, or was not all written"
        return
    if any(error and not limit for error, limit in zip(errors, vendor_errors, strict=True)):
        score.problem = f"wrong: off by {errors[1]:.3g} where torch is exact"
        return
    score.error = max(error and error / limit for error, limit in zip(errors, vendor_errors, strict=True))
    if score.error > ERROR_LIMIT:
        score.problem = f"wrong: {score.error:.3g} times torch's error (the largest is {errors[1]:.3g})"


@contextmanager
def _blamed(score: Score, settings: Settings) -> Iterator[None]:
    """A failure counts against one contender. One that has corrupted the GPU's context ends the worker."""
    try:
        yield
    except SmaltiError as error:
        score.problem = str(error)
    except Exception:
        score.problem = traceback.format_exc(limit=-6).strip()
    _finish(settings)


def _finish(settings: Settings) -> None:
    if settings.device == "cuda":
        torch.cuda.synchronize()


def _empty(shape: Sequence[int], settings: Settings) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, settings.dtype), device=settings.device)


def _processor_name() -> str:
    facts = Path("/proc/cpuinfo")
    lines = facts.read_text().splitlines() if facts.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
