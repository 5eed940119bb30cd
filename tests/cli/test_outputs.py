"""No command destroys a file that it did not write."""

import os
from pathlib import Path

import pytest
from typer.testing import CliRunner

from smalti.cli import app

SOURCE = """
import smalti, smalti.language as T

@smalti.jit(out_idx=-1)
def fill(causal=False):
    @T.prim_func
    def program(out: T.Tensor(8)):
        with T.Kernel(1):
            T.fill(out, 1 if causal else 2)
    return program
"""

BUILD = "build kernels.py:fill -t sm_80 -o"
EXPLAIN = "explain kernels.py:fill -t sm_80 --html"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("kernels.py").write_text(SOURCE)
    Path("header.cuh").write_text("// mine")
    for suffix in ("smalti", "html", "svg"):
        os.symlink("kernels.py", f"link.{suffix}")
    os.symlink("header.cuh", "header.smalti")
    os.symlink(".", "here")
    os.link("kernels.py", "hard")


def smalti(words):
    return CliRunner().invoke(app, words.split())


def files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("command", [BUILD, EXPLAIN, "bench add:8 --target cpu --plot"])
def test_sources_are_kept(command):
    before = files()
    for name in [
        "kernels.py",
        "here/kernels.py",
        "hard",
        "header.cuh",
        "header.smalti",
        "new.py",
        *Path().glob("link.*"),
    ]:
        done = smalti(f"{command} {name}")
        assert done.exit_code and ("is Python source" in done.output or "is not replaced" in done.output)
    assert files() == before


@pytest.mark.parametrize("command", [BUILD, EXPLAIN])
def test_an_earlier_output_is_replaced_only_by_a_whole_file(command, monkeypatch):
    def disk_is_full(descriptor):
        raise OSError(28, "No space left on device")

    assert smalti(f"{command} out causal=false").exit_code == 0
    before = files()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_is_full)
        assert "No space left" in smalti(f"{command} out causal=true").output and files() == before
    assert smalti(f"{command} out causal=False").exit_code == 0 and files() == before
    assert smalti(f"{command} out causal=true").exit_code == 0 and files() != before
