"""Small programs, stand-in tools and child processes for the tests of libraries, the toolchain and bundles."""

import ctypes
import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import smalti
from smalti.runtime.devices import devices
from smalti.toolchain import Ptx, ToolchainError, get_provider

HEAD = ".version 8.0\n.target sm_80\n.address_size 64\n"

CALLER = Ptx(
    HEAD
    + """
.extern .func (.param .b32 result) scale(.param .b32 value);
.visible .entry apply(.param .u64 data) {
  .reg .b32 %r<3>; .reg .b64 %address;
  ld.param.u64 %address, [data];
  mov.u32 %r0, %tid.x;
  mad.wide.u32 %address, %r0, 4, %address;
  ld.u32 %r1, [%address];
  { .param .b32 value; .param .b32 result;
    st.param.b32 [value], %r1;
    call (result), scale, (value);
    ld.param.b32 %r2, [result]; }
  st.u32 [%address], %r2;
  ret;
}
"""
)


def callee(factor=3, name="scale"):
    return Ptx(
        HEAD
        + f""".visible .func (.param .b32 result) {name}(.param .b32 value) {{
  .reg .b32 %r; ld.param.b32 %r, [value]; mul.lo.s32 %r, %r, {factor}; st.param.b32 [result], %r; ret;
}}
"""
    )


WHOLE = Ptx(callee(5).text + CALLER.text.split("value);", 1)[1])

SPILLING = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {
  float kept[64];
  #pragma unroll
  for (int i = 0; i < 64; ++i) kept[i] = x[i];
  #pragma unroll
  for (int i = 0; i < 64; ++i) x[i] = kept[63 - i];
}"""


def real_provider(name):
    try:
        return get_provider(name)
    except ToolchainError as error:
        pytest.skip(error.problem)


def gpu_arch():
    return devices()[0].arch


def run_apply(cubin, values):
    """Run the kernel `apply` on these integers with nothing but NVIDIA's own bindings."""
    from cuda.bindings import driver

    def checked(result):
        assert not int(result[0]), result[0]
        return result[1] if len(result) > 1 else None

    values = np.array(values, np.int32)
    checked(driver.cuInit(0))
    checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(0))))
    function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), b"apply"))
    memory = checked(driver.cuMemAlloc(values.nbytes))
    checked(driver.cuMemcpyHtoD(memory, values, values.nbytes))
    checked(driver.cuLaunchKernel(function, 1, 1, 1, len(values), 1, 1, 0, 0, ((int(memory),), (ctypes.c_void_p,)), 0))
    checked(driver.cuMemcpyDtoH(values, memory, values.nbytes))
    checked(driver.cuMemFree(memory))
    return values.tolist()


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def fake_tool(path, version, body="exit 1"):
    release = version.rpartition(".")[0]
    return script(path, f'[ "$1" = --version ] && {{ echo "release {release}, V{version}"; exit; }}\n{body}')


def shared_library(path, source, *needed):
    if not (compiler := shutil.which("cc")):
        pytest.skip("needs a C compiler")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [compiler, "-shared", "-fPIC", "-w", f"-Wl,-soname,{path.name}", "-o", path, "-x", "c", "-"]
    command += ["-x", "none", "-Wl,--no-as-needed", *needed] if needed else []
    subprocess.run(command, input=source, text=True, check=True)
    return path


def start_python(code, *arguments, **environment):
    package = os.path.dirname(os.path.dirname(smalti.__file__))
    environment = os.environ | {"PYTHONPATH": package} | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=environment, text=True, stdin=pipe, stdout=pipe, stderr=pipe)


def run_python(code, *arguments, **environment):
    """What the code prints in a fresh process, which has loaded no library yet."""
    with start_python(code, *arguments, **environment) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.strip()
