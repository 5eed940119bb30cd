"""The conformance suite's tests, for targets that it cannot simply compile for and call."""

import hashlib
import importlib
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from conformance.targets import Target

import smalti
from smalti import ir


def suite(name):
    """One of the suite's modules as a class of tests."""
    module = vars(importlib.import_module(f"conformance.test_{name}"))
    tests = {key: staticmethod(test) for key, test in module.items() if key.startswith("test_")}
    marks = module.get("pytestmark", [])
    return type(f"Test{name.title()}", (), {**tests, "pytestmark": marks if isinstance(marks, list) else [marks]})


@dataclass(frozen=True)
class Sampled(Target):
    sample: int = 0

    def bundle(self, program, pass_configs):
        """Where a program's bundle belongs, if SMALTI_TEST_BUNDLES names a folder."""
        if folder := os.environ.get("SMALTI_TEST_BUNDLES"):
            key = f"{self.name} {self.pass_configs} {pass_configs} {ir.show(program)}"
            return Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.smalti")
        return None


@dataclass(frozen=True)
class CompiledOnly(Sampled):
    """Builds each program with the vendor's compiler. The test then goes on with the interpreter."""

    def compile(self, program, pass_configs=None, **keywords):
        kernel = super().compile(program, pass_configs, **keywords)
        assert kernel.binary.startswith(b"\x7fELF")
        assert all(launch.function.encode() + b"\0" in kernel.binary for launch in kernel.build().plan.launches)
        if path := self.bundle(program, pass_configs):
            smalti.save(path, {"kernel": kernel}, [self.name])
        return Target("interpret", "").compile(program, pass_configs, **keywords)


@dataclass(frozen=True)
class Bundled(Sampled):
    """Runs on a GPU what `CompiledOnly` saved elsewhere, or else builds it here."""

    def compile(self, program, pass_configs=None, **keywords):
        if not (path := self.bundle(program, pass_configs)):
            pytest.importorskip("cutlass")
            return super().compile(program, pass_configs, **keywords)
        if not path.exists():
            pytest.skip("its bundle was not built")
        kernel = smalti.load(path)["kernel"]
        kernel.program = program
        return kernel
