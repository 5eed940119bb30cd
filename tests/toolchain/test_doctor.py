import json

import pytest
from toolchain.support import script, shared_library
from typer.testing import CliRunner

from smalti.cli import app, doctor, probes
from smalti.libraries import CATALOGUE

ON_LOAD = "#include <stdio.h>\n__attribute__((constructor)) void start() {{ {} }}"


def test_libraries_that_crash_or_exit_on_load_are_reported(tmp_path, monkeypatch):
    crash = shared_library(tmp_path / "libcrash.so", ON_LOAD.format('dprintf(1, "noise"); *(volatile int*)0 = 0;'))
    monkeypatch.setenv("SMALTI_MUSA_PATH", str(crash))
    monkeypatch.setenv(
        "SMALTI_WARPRNNT_PATH", str(shared_library(tmp_path / "libexit.so", ON_LOAD.format("_exit(0);")))
    )
    monkeypatch.setenv("SMALTI_XPTI_PATH", str(tmp_path / "absent.so"))
    monkeypatch.setenv("SMALTI_MCC_PATH", str(script(tmp_path / "mcc", "echo clang version 14.0.3")))
    result = CliRunner().invoke(app, ["doctor", "--json", "--timeout", "300"])
    assert result.exit_code == 0, result.output
    report = json.loads(result.output)
    found = report["libraries"]
    assert found.keys() == CATALOGUE.keys()
    assert [name for name, answer in found.items() if answer["status"] == "broken"] == ["musa", "xpti", "warprnnt"]
    assert "signal 11" in found["musa"]["error"] and found["maca"]["tried"]
    assert report["compiler"]["status"] == report["providers"]["auto"]["status"] == "ok"
    text = "\n".join(doctor._lines(report))
    assert f"mcc 14.0.3 ({tmp_path}/mcc)" in text and report["backends"]["cpu"]["status"] == "ok"
    assert found["nvrtc"]["path"] in text and "library xpti: SMALTI_XPTI_PATH is" in text


def test_a_library_that_hangs_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("SMALTI_MUSA_PATH", str(shared_library(tmp_path / "libhang.so", ON_LOAD.format("sleep(100);"))))
    assert "hung" in probes.ask(["library musa"], timeout=0.5)["library musa"]["error"]


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({}, None),
        ({"cuda": [12, 8]}, "the driver is for CUDA 12.8, and cannot load what the CUDA 13.0 compiler makes"),
        ({"nvjitlink": [12, 9]}, "nvjitlink cannot read the PTX of the CUDA 13.0 compiler"),
        ({"cublasLt": [13, 0, 0]}, "cublas 13.1.0 and cublasLt 13.0.0 are from different releases"),
        ({"gpu": [7, 0]}, "the CUDA 13.0 compiler does not support a GPU"),
    ],
)
def test_conflicts(versions, expected):
    usual = {
        "cuda": [13, 0],
        "nvjitlink": [13, 0],
        "cublas": [13, 1, 0],
        "cublasLt": [13, 1, 0],
        "cupti": [],
        "gpu": [9, 0],
    }
    found = {name: {"version": one, "identity": name, "remedy": "upgrade"} for name, one in (usual | versions).items()}
    report = {
        "compiler": {"version": [13, 0]},
        "driver": found["cuda"],
        "devices": [{"name": "a GPU", "capability": found["gpu"]["version"]}],
        "providers": {"nvjitlink": found["nvjitlink"], "driver": found["cuda"]},
        "libraries": found,
        "cache": {"problem": "", "limit": 1},
    }
    assert next((problem for problem, _ in doctor.conflicts(report)), None) == expected
