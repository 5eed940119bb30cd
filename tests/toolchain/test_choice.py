import os
import time

import pytest
from toolchain.support import CALLER, WHOLE, callee, fake_tool, real_provider, script

from smalti.libraries import loader
from smalti.toolchain import Options, ToolchainError, choice, get_provider, identity, programs


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    """The only places where programs are looked for."""
    places = [tmp_path / name for name in ("first", "second")]
    monkeypatch.setattr(programs, "program_folders", lambda: places)
    get_provider.cache_clear()
    yield places
    get_provider.cache_clear()


def without(monkeypatch, *names):
    def absent():
        raise ToolchainError("it is not installed")

    for name in names:
        monkeypatch.setitem(choice.TOOLS, name, absent)


@pytest.mark.parametrize(("version", "reason"), [("11.8.89", "is older than"), ("12.6.77", "known to miscompile")])
def test_an_unfit_ptxas_is_passed_over_for_a_later_one(folders, version, reason):
    unfit = fake_tool(folders[0] / "ptxas", version)
    fake_tool(folders[0] / "nvlink", version)
    fit = [fake_tool(folders[1] / name, "99.0.1") for name in ("ptxas", "nvlink")]
    provider = get_provider()
    assert provider.name == "ptxas" and all(str(path) in provider.identity for path in fit)
    assert any(str(unfit) in note and reason in note for note in provider.passed_over)


def test_nvjitlink_does_it_all_where_ptxas_is_missing_or_broken(folders):
    real_provider("nvjitlink")
    script(folders[0] / "ptxas", "kill -SEGV $$")
    provider = get_provider()
    assert provider.name == "nvjitlink" and "crashed" in " ".join(provider.passed_over)
    assert "apply" in provider.compile_and_link("sm_80", [CALLER, callee()]).functions


def test_ptxas_without_nvlink_gets_a_linker_that_is_no_older(folders, monkeypatch):
    without(monkeypatch, "driver")
    major, minor = real_provider("nvjitlink").version
    fake_tool(folders[0] / "ptxas", f"{major}.{minor}.99")
    assert get_provider().name == "ptxas+nvjitlink"
    fake_tool(folders[1] / "ptxas", "99.0.1")
    monkeypatch.setenv("SMALTI_PTXAS_PATH", str(folders[1]))
    get_provider.cache_clear()
    with pytest.raises(ToolchainError, match=r"(?s)does not support compile_and_link.*older than the CUDA 99\.0"):
        get_provider().compile_and_link("sm_80", [CALLER, callee()])


def test_with_nothing_fit_the_least_bad_is_used_with_a_warning(folders, monkeypatch):
    without(monkeypatch, "nvjitlink", "driver")
    fake_tool(folders[0] / "ptxas", "12.1.105")
    with pytest.warns(UserWarning, match="may miscompile"):
        assert "used all the same" in get_provider().passed_over[-1]


def test_with_nothing_at_all_every_reason_is_given(monkeypatch):
    without(monkeypatch, "nvjitlink", "driver")
    with pytest.raises(ToolchainError, match=r"(?s)ptxas: .*nvjitlink: .*driver: .*pip install"):
        get_provider()


@pytest.mark.parametrize("variable", ["SMALTI_PTXAS_PATH", "SMALTI_NVJITLINK_PATH"])
def test_auto_does_not_get_around_a_bad_override(tmp_path, monkeypatch, variable):
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setenv(variable, str(tmp_path / "absent"))
    with pytest.raises(ToolchainError, match=variable):
        get_provider()


@pytest.mark.parametrize(
    ("body", "message"),
    [("echo last words; kill -SEGV $$", r"crashed \(signal 11"), ("echo last words", "success, but made no cubin")],
)
def test_a_tool_that_crashes_or_makes_nothing(folders, body, message):
    fake_tool(folders[0] / "ptxas", "99.0.1", body)
    with pytest.raises(ToolchainError, match=message) as caught:
        get_provider("ptxas").compile("sm_80", WHOLE)
    assert "last words" in caught.value.log


def test_a_tool_that_hangs_is_stopped_with_its_children(folders, tmp_path):
    held = tmp_path / "held"
    os.mkfifo(held)
    reader = os.open(held, os.O_RDONLY | os.O_NONBLOCK)
    fake_tool(folders[0] / "ptxas", "99.0.1", f"sleep 100 > {held} & wait")
    with pytest.raises(ToolchainError, match=r"hung: it was stopped after 0\.3 s"):
        get_provider("ptxas").compile("sm_80", WHOLE, Options(timeout=0.3))
    os.set_blocking(reader, True)
    started = time.monotonic()
    assert os.read(reader, 1) == b"" and time.monotonic() - started < 60  # the pipe ends when `sleep` does
    os.close(reader)


def test_another_tool_version_is_another_identity(folders, monkeypatch):
    seen = {identity()}
    for folder, version in zip(folders, ("99.0.1", "99.0.2"), strict=True):
        monkeypatch.setenv("SMALTI_PTXAS_PATH", str(fake_tool(folder / "ptxas", version)))
        get_provider.cache_clear()
        seen.add(identity(provider="ptxas"))
    assert len(seen) == 3
