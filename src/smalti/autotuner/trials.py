"""Running one candidate: for its results, or for its time. These functions run here or in a worker alike."""

import functools
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from smalti.profiler.bench import Backend, do_bench
from smalti.profiler.compare import as_list, clone, is_torch
from smalti.profiler.kernels import Tolerance, written_among
from smalti.runtime.code import Code
from smalti.runtime.devices import Device
from smalti.runtime.launcher import Launcher
from smalti.runtime.plan import TensorParameter


class Held:
    """Tensors that reach another process by a file in `folder`, which is written once however often they are sent."""

    def __init__(self, values: Sequence[Any], folder: str) -> None:
        self._values: list[Any] | None = list(values)
        self._path = os.path.join(folder, os.urandom(8).hex() + (".pt" if any(map(is_torch, values)) else ".pickle"))
        self.folder = folder

    def get(self) -> list[Any]:
        return _read(self._path) if self._values is None else self._values

    def __getstate__(self) -> dict[str, Any]:
        if not os.path.exists(self._path):
            with open(self._path, "wb") as file:
                (sys.modules["torch"].save if self._path.endswith(".pt") else pickle.dump)(self._values, file)
        return vars(self) | {"_values": None}


@functools.lru_cache(maxsize=4)
def _read(path: str) -> list[Any]:
    """The file is one that this run wrote, in a private temporary folder."""
    with open(path, "rb") as file:
        if path.endswith(".pt"):
            return list(importlib.import_module("torch").load(file, weights_only=False))
        return list(pickle.load(file))


@dataclass(frozen=True)
class HostBinary(Code):
    """CPU code in a form that another process can load."""

    binary: bytes

    def load(self, device: Device) -> object:
        from smalti.kernel import cpu

        return cpu.load(self.plan, self.binary).load(device)


@dataclass(frozen=True)
class Timing:
    warmup: float
    rep: float
    backend: Backend
    place: str  # as do_bench's `device`
    give_up_above: float | None = None

    def measure(self, work: Callable[[], object], setup: Callable[[], object] | None = None) -> float:
        milliseconds = do_bench(
            work,
            self.warmup,
            self.rep,
            backend=self.backend,
            return_mode="median",
            device=self.place,
            early_stop_baseline=self.give_up_above,
            setup=setup,
        )
        return float(milliseconds)


def compare(
    code: Code, inputs: Held, answers: Sequence[Held], tolerance: Tolerance, keep: bool, with_written: bool
) -> tuple[list[str], Held | None]:
    """How the candidate's results differ from each answer, up to the first that they match.

    If they match none, `keep` asks for the results themselves. `with_written` adds the inputs that it writes.
    """
    outputs, written = _results(code, inputs.get())
    results, differences = outputs + written if with_written or not outputs else outputs, []
    for answer in answers:
        differences.append(tolerance.mismatch(results, answer.get()))
        if not differences[-1]:
            return differences, None
    return differences, Held(results, inputs.folder) if keep else None


def time(code: Code, inputs: Held, timing: Timing) -> float:
    """Milliseconds. A tensor that the kernel both reads and writes is restored before each run."""
    kernel, originals = _launcher(code), inputs.get()
    copies = [clone(value) for value in originals]
    changing = [
        (copy, original)
        for parameter, copy, original in zip(code.plan.given, copies, originals, strict=True)
        if isinstance(parameter, TensorParameter) and parameter.read and parameter.written and copy is not None
    ]

    def restore() -> None:
        for copy, original in changing:
            copy[...] = original

    return timing.measure(lambda: kernel(*copies), restore if changing else None)


def _launcher(code: Code) -> Launcher:
    return Launcher(code.plan, lambda _: code)


def _results(code: Code, inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The outputs, and the inputs that it writes.

    Fresh outputs may hold what the last candidate left there, so it runs again on poisoned ones.
    """
    plan, copies = code.plan, [clone(value) for value in inputs]
    if not (outputs := as_list(_launcher(code)(*copies))):
        return [], written_among(plan, copies)
    for output in outputs:
        output[...] = float("nan") if "float" in str(output.dtype) and "e2m1" not in str(output.dtype) else 0x5A
    values = dict(zip((given.name for given in plan.given), map(clone, inputs), strict=True))
    values |= zip(plan.results, outputs, strict=True)
    parameters = tuple(
        replace(one, origin="given") if isinstance(one, TensorParameter) and one.name in plan.results else one
        for one in plan.parameters
    )
    plan = replace(plan, parameters=parameters, results=())
    _launcher(replace(code, plan=plan))(*(values[given.name] for given in plan.given))
    return outputs, written_among(code.plan, copies)
