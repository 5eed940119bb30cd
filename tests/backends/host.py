"""Printed GPU source, compiled for the host against the headers in shim/, and run there."""

import atexit
import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
from backends.suite import Sampled

import smalti
from smalti.compiler.targets import get_target
from smalti.runtime.code import HostCode
from smalti.runtime.launcher import Launcher
from smalti.toolchain.host import load_library

SHIM = Path(__file__).with_name("shim")
FLAGS = ["-w", "-fPIC", "-shared", "-fno-exceptions", "-fno-strict-aliasing", "-ffp-contract=off", "-Wl,--no-undefined"]
_ASSEMBLY = re.compile(r'asm(?: volatile)?\(((?:"[^"]*"\s*)+)(:[^;]*)\);')


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert not done.returncode, done.stderr[:4000]
    return done.stdout


@functools.cache
def runtime():
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    folder = tempfile.mkdtemp(prefix="smalti-shim-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    sources = SHIM / "threads.cpp", SHIM / "ptx.cpp"
    run("g++", "-std=c++20", "-O1", *FLAGS, "-DSHIM_WAVE=32", *sources, "-o", f"{folder}/shim.so")
    return f"{folder}/shim.so"


def shim_flags(target):
    wave = get_target(target.arch).warp
    own = ["-DSHIM_HIP", f"-D__{target.arch}__"] * (target.backend == "hip")
    return ["-std=c++17", f"-DSHIM_WAVE={wave}", *own, "-include", SHIM / "shim.h"]


def _call_ptx(found):
    """An asm statement as a call for each instruction, with the operands in the order of the instruction's text."""
    text = "".join(re.findall('"([^"]*)"', found[1]))
    bound = re.findall(r'"([=+]?)\w"\(([^()]*)\)', found[2])
    if not (block := re.fullmatch(r"\{ \.reg \.b\d+ ([\w, ]+); (.*); \}", text)):
        return "".join(_call_instruction(each, bound) for each in text.rstrip(";").split("; ") if each)
    body = block[2]
    for name in block[1].split(", "):
        body = re.sub(rf" {name}\b", f" %{len(bound)}", body)
        bound.append(("+", name))
    return f"{{ shim_word {block[1]}; {''.join(_call_instruction(each, bound) for each in body.split('; '))} }}"


def _call_instruction(text, bound):
    name, _, rest = text.partition(" ")
    words = re.findall(r"%?\b(?:0x\w+|\d+)", rest)
    used = [bound[int(word[1:])] if word[0] == "%" else ("", word) for word in words]
    given = ", ".join("0" if access == "=" else f"shim_as<shim_word>({value})" for access, value in used)
    first = {value: place for place, (access, value) in reversed(list(enumerate(used))) if access}
    back = "".join(f"{value} = shim_as<__typeof__({value})>(o[{place}]); " for value, place in first.items())
    return f'{{ shim_word o[{len(used) + 2}] = {{{given}}}; shim_ptx("{name}", o, {len(used)}); {back}}}'


def build(source):
    """A shared library with a function launch_NAME(arguments, grid) for each of a `smalti.lower`'s kernels."""
    text = _ASSEMBLY.sub(_call_ptx, source.kernel_source)
    for name, width in set(re.findall(r"__ocml_(\w+)_f(32|64)\b", text)):
        text = text.replace(f"__ocml_{name}_f{width}", name + "f" * (width == "32"))
    for each in source.functions.values():
        text += f"SHIM_ENTRY({each.name}, {each.block[0]}, {each.dynamic_shared_bytes})\n"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cpp").write_text(text)
        libraries = "-nodefaultlibs", runtime(), "-lm", "-lc", "-lgcc"
        run("g++", *FLAGS, *shim_flags(source.target), f"{folder}/kernel.cpp", *libraries, "-o", f"{folder}/kernel.so")
        return load_library(Path(folder, "kernel.so").read_bytes())


@dataclass(frozen=True)
class OnHost(Sampled):
    def compile(self, program, pass_configs=None, **keywords):
        settings = self.pass_configs | (pass_configs or {})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", smalti.PerformanceWarning)
            source = smalti.lower(program, target=self.name, pass_configs=settings, **keywords)
        library = build(source)
        entries = {name: ctypes.cast(library[f"launch_{name}"], ctypes.c_void_p).value for name in source.functions}
        kernel = Launcher(source.plan, lambda device: HostCode(source.plan, entries, library), platform="cpu")
        kernel.program = program
        return kernel
