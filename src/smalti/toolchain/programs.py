"""The toolkit's programs: every copy that is installed, and running one under a time limit.

A cache hit runs no program, so subprocess and tempfile, which are slow to import, are imported late.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from smalti.libraries import places
from smalti.libraries.catalogue import NVIDIA
from smalti.libraries.loader import override_variable
from smalti.libraries.versions import Version, dotted, first_version_in
from smalti.toolchain.values import ToolchainError

if TYPE_CHECKING:
    import subprocess

_SECONDS_TO_TELL_VERSION = 30


@dataclass(frozen=True, slots=True)
class Program:
    name: str
    path: str
    version: Version

    def __str__(self) -> str:
        return f"{self.name} {dotted(self.version)} ({self.path})"

    def transform(self, flags: Sequence[str], files: Mapping[str, bytes], timeout: float) -> tuple[bytes, str]:
        """Run the program on these files in a folder of their own. Return its output file and what it printed."""
        import tempfile

        try:
            with tempfile.TemporaryDirectory(prefix="smalti-") as folder:
                for name, content in files.items():
                    Path(folder, name).write_bytes(content)
                log = run([self.path, *flags, *files, "-o", "output.bin"], timeout, folder)
                output = Path(folder, "output.bin")
                return output.read_bytes() if output.exists() else b"", log
        except OSError as error:
            problem = f"{self.name} needs temporary files, and they cannot be written: {error}"
            raise ToolchainError(problem, remedy="Set TMPDIR to a folder with free space.") from None


class ToolFailed(ToolchainError):
    """A tool finished and rejected its input, so a retry would fail too."""


def run(command: Sequence[str], timeout: float, folder: str | None = None) -> str:
    """Run a program, and return all that it printed."""
    import signal
    import subprocess

    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise ToolchainError(f"{command[0]} could not be started: {error}") from None
    try:
        log, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired as expired:
        _kill(process)
        raise ToolchainError(
            f"{command[0]} hung: it was stopped after {timeout:g} s",
            os.fsdecode(expired.output or b""),
            "If the input is just very large, raise Options.timeout.",
        ) from None
    except BaseException:
        _kill(process)
        raise
    if process.returncode < 0:
        cause = signal.strsignal(-process.returncode)
        raise ToolchainError(f"{command[0]} crashed (signal {-process.returncode}, {cause})", log)
    if process.returncode:
        raise ToolFailed(f"{command[0]} failed with exit status {process.returncode}", log)
    return log


def _kill(process: "subprocess.Popen[str]") -> None:
    """End the program along with those that it started, as nvcc and wrapper scripts do."""
    import signal

    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    with process:
        process.kill()


def installed(name: str, passed_over: list[str], beside: Program | None = None) -> Iterator[Program]:
    """Each working copy of a program, best place first. With an override that is the only one, and must work."""
    file_name = name + (".exe" if sys.platform == "win32" else "")
    variable = override_variable(name)
    if override := os.environ.get(variable):
        path = Path(override).expanduser().absolute()
        try:
            yield _examine(name, str(path / file_name if os.path.isdir(path) else path))
        except ToolchainError as error:
            raise BadOverride(f"{variable} is {override}, but {error.problem}", error.log) from None
        return
    folders = places.existing([*([Path(beside.path).parent] if beside else []), *program_folders()])
    paths = [folder / file_name for folder in folders if os.path.isfile(folder / file_name)]
    if not paths:
        passed_over.append(f"{name} is not in a wheel, the Python environment, CUDA_HOME, PATH or /usr/local/cuda")
    for path in paths:
        try:
            yield _examine(name, str(path))
        except ToolchainError as error:
            passed_over.append(error.problem)


class BadOverride(ToolchainError):
    """A variable names a tool that does not work. Nothing else is tried in its place."""


def program_folders() -> list[Path]:
    named = [root for variable in NVIDIA.variables for root in places.listed_in(variable)]
    return [
        *places.wheel_folders("nvidia/cu13/bin", "nvidia/cuda_nvcc/bin"),
        *(root / "bin" for root in (*places.environment_roots(), *named)),
        *places.listed_in("PATH"),
        *(Path(root, "bin") for root in NVIDIA.roots),
        *places.wheel_folders("triton/backends/nvidia/bin"),
    ]


@functools.cache
def _examine(name: str, path: str) -> Program:
    said = run([path, "--version"], _SECONDS_TO_TELL_VERSION)
    if not (release := re.search(r"release [\d.]+, V([\d.]+)", said)):
        raise ToolchainError(f"{path} does not report a CUDA version", said)
    return Program(name, path, first_version_in(release[1]))
