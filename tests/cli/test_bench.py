import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from smalti.cli import app
from smalti.cli.bench import cases

# Workers import this too. It spoils the variants that ask for it, as a broken compiler would.
SABOTAGE = """
import os
from smalti.cli.bench.cases import Variant

def compile(self, *arguments, honest=Variant.compile):
    kernel = honest(Variant(), *arguments)

    def spoiled(*tensors):
        if self.tiles["threads"] == 1:
            os._exit(1)
        kernel(*tensors)
        tensors[-1].view(-1)[-1] = {2: 0.0, 3: float("nan")}[self.tiles["threads"]]

    return spoiled if self.tiles else kernel

Variant.compile = compile
"""


def smalti(*arguments, **environment):
    command = [sys.executable, "-m", "smalti", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=900)


def test_every_program_is_checked_timed_and_drawn(tmp_path):
    names = ["matmul:33x47x29", "attention:1x2x70x16:causal", "add:5000", "rms_norm:9x300", "softmax:9x300:rows=2"]
    chart = tmp_path / "chart.svg"
    options = "--target", "cpu", "--dtype", "bfloat16", "--rounds", 1, "--variant", "tile_m=16|32"
    done = smalti("bench", *names, *options, "--json", "--plot", chart)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["version"] == 1 and report["machine"]["device"] in done.stderr
    assert [case["case"] for case in report["cases"]] == names
    baseline, *ours = report["cases"][0]["scores"]
    assert [score["name"] for score in ours] == ["smalti", "smalti tile_m=16", "smalti tile_m=32"]
    for score in ours:
        assert score["ratio"] == pytest.approx(baseline["seconds"] / score["seconds"])
        assert score["rate"] == pytest.approx(2 * 33 * 47 * 29 / score["seconds"] / 1e12)
    assert len(ElementTree.parse(chart).findall("{*}rect")) == 1 + 3 + 4


def test_a_contender_that_fails_costs_only_its_own_figure(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    path = os.pathsep.join([str(tmp_path), str(Path(cases.__file__).parents[3])])
    options = "--target", "cpu", "--rounds", 1, "--variant", "threads=1|2|3", "--json"
    done = smalti("bench", "add:100", "add:200", "add:300", *options, PYTHONPATH=path)
    assert done.returncode == 1, done.stderr
    for case, crash in zip(json.loads(done.stdout)["cases"], ["crashed", "crashed", "skipped"], strict=True):
        _, right, crashed, wrong, unwritten = case["scores"]
        assert right["ratio"] and not right["problem"]
        assert crash in crashed["problem"] and "wrong" in wrong["problem"] and "NaN" in unwritten["problem"]
        assert not (crashed["seconds"] or wrong["seconds"] or unwritten["seconds"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("matmuls", "no suite 'matmuls'"),
        ("conv:3x3", "no program 'conv'"),
        ("matmul:3x3", "matmul:MxNxK"),
        ("matmul:0x3x3", "positive"),
        ("add:8:causal", "NAME=VALUE"),
        ("add:8:tile_m=4", "takes no argument tile_m"),
        ("add:8 --variant tile_m=4", "tile_m"),
        ("add:8 --dtype int8", "--dtype"),
        ("add:8 --plot no/such/folder.svg", "no folder"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(arguments, cause):
    done = CliRunner().invoke(app, ["bench", "--target", "cpu", *arguments.split()])
    assert done.exit_code == 2 and cause in done.output


@pytest.mark.parametrize("on_gpu", [False, True])
def test_each_suite_suits_its_programs(on_gpu):
    for case in cases.select(cases.GPU_SUITES if on_gpu else cases.CPU_SUITES, on_gpu):
        assert cases.example(case.program).get_tir(*case.arguments, **case.tiles).kernels


def test_the_demo_says_where_it_ran():
    done = smalti("demo")
    assert done.returncode == 0, done.stderr
    assert "binary of" in done.stdout and "It ran on the" in done.stdout and "is right" in done.stdout
