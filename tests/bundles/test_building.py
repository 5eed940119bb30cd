"""smalti.save and smalti build, with the real compiler and no GPU."""

from pathlib import Path

import pytest
from bundles import programs
from typer.testing import CliRunner

import smalti
from smalti import BundleError
from smalti.bundles import read_targets
from smalti.cli import app
from smalti.toolchain.frontends import find_frontend
from smalti.toolchain.symbols import origin

SCALE = f"{programs.__file__}:scale"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernels.smalti"


@pytest.mark.parametrize(
    ("setting", "archs"),
    [("80;90a", "sm_80 sm_90a"), ("86-real;89-virtual", "sm_86 sm_89"), ("8.0 9.0+PTX", "sm_80 sm_90a")],
)
def test_cudaarchs_is_the_default(monkeypatch, setting, archs):
    monkeypatch.setenv("CUDAARCHS", setting)
    assert [target.arch for target in read_targets(None)] == archs.split()


def test_each_default_target_gets_machine_code_of_its_own(path, monkeypatch):
    monkeypatch.delenv("CUDAARCHS", raising=False)
    smalti.save(path, {"matmul": programs.matmul(128, 128, 128)})
    archs = {"sm_80": 80, "sm_90a": 90} | ({"sm_103": 103} if find_frontend().version >= (13,) else {})
    bundle = smalti.load(path)
    assert bundle.targets("matmul") == [f"cuda/{arch}" for arch in archs]
    assert {arch: origin(bundle.variant("matmul", arch).binary)[1] for arch in archs} == archs


def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path):
    path.write_bytes(b"old")
    for kernels, targets, message in [
        ({}, "sm_80", "by name"),
        ({"scale": programs.scale}, "sm_80", "JitFunction, not a kernel"),
        ({"scale": programs.scale()}, [], "at least one target"),
        ({"scale": programs.scale()}, "interpret", "makes none"),
    ]:
        with pytest.raises(BundleError, match=message):
            smalti.save(path, kernels, targets)
    assert path.read_bytes() == b"old"


def test_the_command(path):
    words = [f"small={programs.__file__}:matmul", "64", "64", "k=64", SCALE, "-t", "80", "-o", str(path)]
    result = CliRunner().invoke(app, ["build", *words])
    assert result.exit_code == 0 and "small, scale for cuda/sm_80" in result.output
    assert smalti.load(path)["small"].plan.given[0].shape == (64, 64)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py:kernel"], "there is no file absent.py"),
        ([f"{SCALE}s"], "defines no scales"),
        ([SCALE, "1"], "too many"),
        ([SCALE, SCALE], "two kernels are named scale"),
        (["4096"], "write file.py:function"),
        ([SCALE, "-t", "sm_11"], "sm_11"),
    ],
)
def test_the_command_names_mistakes(path, words, message):
    result = CliRunner().invoke(app, ["build", *words, "-o", str(path)])
    assert result.exit_code == 1 and message in result.output and not Path(path).exists()


@pytest.mark.gpu
def test_a_saved_kernel_equals_the_kernel(path):
    torch = pytest.importorskip("torch")
    smalti.save(path, {"matmul": programs.matmul(256, 128, 320)}, ["sm_80", "native"])
    left, right = (torch.randint(-3, 4, shape, device="cuda").half() for shape in [(256, 320), (320, 128)])
    assert torch.equal(smalti.load(path)["matmul"](left, right).double(), left.double() @ right.double())
