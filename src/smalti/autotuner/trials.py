"""Running one candidate: for its results, or for its time. These functions run here or in a worker alike."""

import contextlib
import functools
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from smalti.profiler.bench import Backend, do_bench
from smalti.profiler.compare import clone, identical
from smalti.profiler.results import Results, launcher_of, run_poisoned
from smalti.runtime.code import Code
from smalti.runtime.devices import Device
from smalti.runtime.frameworks import is_torch
from smalti.runtime.plan import TensorParameter

Value = TypeVar("Value")


class Held(Generic[Value]):
    """Tensors that reach another process by a file in `folder`, which is written once however often they are sent."""

    def __init__(self, value: Value, folder: str) -> None:
        tensors: Any = value.tensors.values() if isinstance(value, Results) else value
        self._value: Value | None = value
        self._path = os.path.join(folder, os.urandom(8).hex() + (".pt" if any(map(is_torch, tensors)) else ".pickle"))
        self.folder = folder

    def get(self) -> Value:
        return cast(Value, _read(self._path)) if self._value is None else self._value

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)

    def __getstate__(self) -> dict[str, Any]:
        if not os.path.exists(self._path):
            with open(self._path, "wb") as file:
                (sys.modules["torch"].save if self._path.endswith(".pt") else pickle.dump)(self._value, file)
        return vars(self) | {"_value": None}


@functools.lru_cache(maxsize=4)
def _read(path: str) -> object:
    """The file is one that this run wrote, in a private temporary folder."""
    with open(path, "rb") as file:
        if path.endswith(".pt"):
            return importlib.import_module("torch").load(file, weights_only=False)
        return pickle.load(file)


def forget() -> None:
    """Free the tensors that this process has read."""
    _read.cache_clear()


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
    device: str
    give_up_above: float | None = None

    def measure(self, work: Callable[[], object], setup: Callable[[], object] | None = None) -> float:
        milliseconds = do_bench(
            work,
            self.warmup,
            self.rep,
            backend=self.backend,
            return_mode="median",
            device=self.device,
            early_stop_baseline=self.give_up_above,
            setup=setup,
        )
        return float(milliseconds)


def compare(
    code: Code, inputs: Held[list[Any]], written: Set[str], previous: Held[Results] | None
) -> Held[Results] | None:
    """The candidate's results, or None if they equal the previous ones bit for bit, as most do."""
    new = run_poisoned(code, inputs.get(), written)
    if previous and (old := previous.get()).unwritten == new.unwritten and old.tensors.keys() == new.tensors.keys():
        if all(identical(tensor, old.tensors[name]) for name, tensor in new.tensors.items()):
            return None
    return Held(new, inputs.folder)


def time(code: Code, inputs: Held[list[Any]], timing: Timing) -> float:
    """Milliseconds. A tensor that the kernel both reads and writes is restored before each run."""
    kernel, originals = launcher_of(code), inputs.get()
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
