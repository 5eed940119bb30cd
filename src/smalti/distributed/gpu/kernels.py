"""The collectives' kernels by name: compiled at their first use, or taken from a bundle."""

import hashlib
import os
import threading
import warnings
from collections.abc import Iterable
from pathlib import Path

import smalti
from smalti import ir
from smalti.distributed._native import KERNELS
from smalti.distributed.errors import UsageError
from smalti.distributed.gpu import layout, programs
from smalti.kernel.kernel import Kernel
from smalti.runtime.launcher import Launcher

REDUCTIONS = {index: name for name, index in KERNELS.items()}  # "float32.sum"
_SOURCES = Path(layout.__file__), *sorted(Path(programs.__file__).parent.glob("*.py"))
EDITION = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8]  # ranks must run one protocol


def program(name: str) -> ir.Program:
    """`name` is like "barrier" or "reduce.float32.sum"."""
    maker, *arguments = name.split(".")
    made: ir.Program = (programs.PLAIN | programs.REDUCING)[maker](*arguments)
    return made


def build(name: str, target: str | None = None) -> Kernel:
    return smalti.compile(program(name), target=target)


def names(reductions: Iterable[str]) -> list[str]:
    return [*programs.PLAIN, *(f"{program}.{each}" for each in reductions for program in programs.REDUCING)]


class Kernels(dict[str, Launcher]):
    def __init__(self, bundle: str | None) -> None:
        self._lock = threading.Lock()
        if bundle:
            found = {name.partition("@")[::2]: kernel for name, kernel in smalti.load(bundle).items()}
            self.update({name: kernel for (name, edition), kernel in found.items() if edition == EDITION})
            if not any(edition for _, edition in found):
                raise UsageError(f"{bundle} was not written by save_kernels")
            if not self:
                problem = f"{bundle} holds the collectives of another version of smalti, so they are compiled"
                warnings.warn(f"{problem}. To spare that, call save_kernels again", stacklevel=2)

    def __missing__(self, name: str) -> Launcher:
        with self._lock:  # channels connect side by side
            return self.get(name) or self.setdefault(name, build(name))


def save(path: str | os.PathLike[str], targets: Iterable[str] | str | None, reductions: list[str]) -> None:
    if unknown := [each for each in reductions if each not in KERNELS]:
        raise UsageError(f'a reduction is written like "float32.sum" or "int64.max", and {unknown[0]!r} is none')
    smalti.save(path, {f"{name}@{EDITION}": build(name) for name in names(reductions)}, targets)
