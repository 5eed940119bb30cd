"""What a run measures: cases, suites of them, and the variants of smalti's own entry."""

import importlib
import inspect
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from smalti.cli.values import read_value
from smalti.errors import SmaltiError

PROGRAMS = {
    "matmul": ("matmul", "MxNxK"),
    "attention": ("attention", "BATCHxHEADSxLENGTHxWIDTH"),
    "add": ("rowwise", "SIZE"),
    "rms_norm": ("rowwise", "COUNTxWIDTH"),
    "softmax": ("rowwise", "COUNTxWIDTH"),
}
"""Each program's module among the examples, and how its sizes are written."""

GPU_SUITES = {
    "matmul": "matmul:2048x2048x2048 matmul:4096x4096x4096 matmul:8192x8192x8192 matmul:8192x8192x1024 "
    "matmul:4000x4104x4040",
    "attention": "attention:16x16x1024x128 attention:4x16x4096x128 attention:4x16x4096x128:causal "
    "attention:1x16x16384x128:causal",
    "rowwise": "add:134217728 rms_norm:16384x8192 softmax:16384x8192",
    "layers": "matmul:16x4096x4096:tile_m=16,tile_n=32,tile_k=256,stages=6,threads=128 "
    "matmul:16x14336x4096:tile_m=16,tile_n=128,tile_k=128,stages=5,threads=128 "
    "matmul:16x4096x14336:tile_m=16,tile_n=32,tile_k=256,stages=6,threads=128 "
    "matmul:128x4096x4096:tile_m=64,tile_n=64,tile_k=128,stages=6,threads=128 "
    "matmul:128x14336x4096:tile_n=128,stages=6 "
    "matmul:128x4096x14336:tile_m=64,tile_n=64,tile_k=128,stages=6,threads=128 "
    "matmul:1024x4096x4096 matmul:1024x14336x4096:tile_n=224,stages=4 matmul:1024x4096x14336 "
    "matmul:8192x4096x4096 matmul:8192x14336x4096 matmul:8192x4096x14336",
    "widths": "attention:4x32x4096x64:rows=192,threads=384 attention:4x32x4096x64:causal:rows=64,threads=128 "
    "attention:4x8x4096x256:cols=64 attention:4x8x4096x256:causal:cols=80",
    "ragged": "matmul:4000x4104x4040 matmul:1x1x1 matmul:127x255x33 attention:2x3x1000x64 attention:2x3x1000x64:causal "
    "attention:2x3x1000x128 attention:2x3x1000x128:causal add:100003 rms_norm:37x1000 softmax:37x1000",
}
CPU_SUITES = {
    "matmul": "matmul:1024x1024x1024:tile_m=256,tile_n=256,tile_k=128",
    "attention": "attention:1x8x1024x64 attention:1x8x1024x128 attention:1x8x1024x128:causal",
    "rowwise": "add:4194304 rms_norm:2048x2048 softmax:2048x2048",
    "ragged": "matmul:1x1x1 matmul:127x255x33 attention:1x2x200x64 attention:1x2x200x64:causal add:100003 "
    "rms_norm:37x1000 softmax:37x1000",
}
DEFAULT_SUITES = ("matmul", "attention", "rowwise")


class BenchError(SmaltiError):
    """A benchmark that cannot be run as it was asked for."""


@dataclass(frozen=True)
class Case:
    """A program at one size. `tiles` are arguments that it needs there in place of its defaults."""

    program: str
    sizes: tuple[int, ...]
    causal: bool = False
    tiles: Mapping[str, object] = field(default_factory=dict)
    suite: str = ""

    def __str__(self) -> str:
        tiles = ",".join(f"{name}={value}" for name, value in self.tiles.items())
        parts = self.program, "x".join(map(str, self.sizes)), "causal" if self.causal else "", tiles
        return ":".join(part for part in parts if part)

    @property
    def arguments(self) -> tuple[int | bool, ...]:
        return (*self.sizes, self.causal) if self.program == "attention" else self.sizes


@dataclass(frozen=True)
class Variant:
    """One of smalti's entries: arguments for the program, and pass_configs for the compiler."""

    name: str = "smalti"
    tiles: Mapping[str, object] = field(default_factory=dict)
    configs: Mapping[str, object] = field(default_factory=dict)

    def suits(self, case: Case) -> bool:
        return not _unknown(case.program, self.tiles)

    def compile(self, case: Case, dtype: str, target: str) -> Any:
        """The kernel takes its output as a last argument, so that the check can poison it."""
        import smalti

        factory = example(case.program)
        program = factory.get_tir(*case.arguments, **{"dtype": dtype, **case.tiles, **self.tiles})
        return smalti.compile(program, target=target, pass_configs={**(factory.pass_configs or {}), **self.configs})


def example(program: str) -> Any:
    return getattr(importlib.import_module(f"smalti.examples.{PROGRAMS[program][0]}"), program)


def _unknown(program: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in inspect.signature(example(program)).parameters]


def select(names: Iterable[str], on_gpu: bool) -> list[Case]:
    """The cases that suite names and case descriptions stand for, each once."""
    suites = GPU_SUITES if on_gpu else CPU_SUITES
    chosen: dict[str, Case] = {}
    for name in names:
        if name not in suites and ":" not in name:
            raise BenchError(
                f"there is no suite {name!r}: choose from {', '.join(suites)}, or give a case like matmul:512x512x64"
            )
        for text in suites.get(name, name).split():
            case = parse_case(text, name if name in suites else "")
            chosen.setdefault(str(case), case)
    return list(chosen.values())


def parse_case(text: str, suite: str = "") -> Case:
    """Read PROGRAM:SIZES[:causal][:NAME=VALUE,...]."""
    program, _, rest = text.partition(":")
    if program not in PROGRAMS:
        raise BenchError(f"there is no program {program!r}: choose from {', '.join(PROGRAMS)}")
    written, *extras = rest.split(":")
    sizes, form = written.split("x"), PROGRAMS[program][1]
    if len(sizes) != len(form.split("x")) or not all(size.isdecimal() and int(size) for size in sizes):
        raise BenchError(f"cannot read the case {text!r}: write {program}:{form}, with positive whole numbers")
    causal = program == "attention" and "causal" in extras
    others = [extra for extra in extras if not (causal and extra == "causal")]
    tiles = {
        name: read_value(value, inspect.signature(example(program)).parameters.get(name))
        for name, value in (_settings(",".join(others)) if others else {}).items()
    }
    causal = bool(tiles.pop("causal", causal)) if program == "attention" else False
    if unknown := _unknown(program, tiles):
        raise BenchError(f"{program} takes no argument {unknown[0]}")
    return Case(program, tuple(map(int, sizes)), causal, tiles, suite)


def parse_variants(text: str) -> list[Variant]:
    """Read NAME=VALUE,... A name with a dot is a key of pass_configs. A|B as a value makes a variant for each."""
    settings = _settings(text)
    variants = []
    for values in itertools.product(*(value.split("|") for value in settings.values())):
        chosen = dict(zip(settings, values, strict=True))
        label = ",".join(f"{name.removeprefix('smalti.')}={value}" for name, value in chosen.items())
        tiles = {name: read_value(value, _parameter(name)) for name, value in chosen.items() if "." not in name}
        configs = {name: read_value(value) for name, value in chosen.items() if "." in name}
        variants.append(Variant(f"smalti {label}", tiles, configs))
    return variants


def _settings(text: str) -> dict[str, str]:
    pairs = [[side.strip() for side in setting.split("=", 1)] for setting in text.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise BenchError(f"cannot read {text!r}: write NAME=VALUE, with commas between several")
    if len(settings := dict(pairs)) < len(pairs):
        raise BenchError(f"{text!r} gives a name twice")
    return settings


def _parameter(name: str) -> inspect.Parameter | None:
    """That of the first program that has one of this name."""
    return next(filter(None, (inspect.signature(example(program)).parameters.get(name) for program in PROGRAMS)), None)
