"""The figures of docs/toolchain.md. It needs no GPU: `python benchmarks/toolchain.py`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from smalti.toolchain import ToolchainError, compile_to_ptx, get_provider, link_in_parallel
from smalti.toolchain.parallel import map_in_parallel, usable_cores

ARCH = "sm_90a"
MODULES = 16
REPEATS = 3
KERNELS = [
    ("rowwise", "add", "size * 256"),
    ("matmul", "matmul", "size, size, size"),
    ("attention", "attention", "4, 16, size, 128, True"),
]

MODULE = """extern "C" __global__ void mix_%d(float* x) {
  float a = x[threadIdx.x], b = x[blockIdx.x];
  #pragma unroll
  for (int i = 0; i < 256; ++i) { a = __sinf(a * b + i); b = x[(i + (int)a) & 1023] - a * b; }
  x[threadIdx.x] = a + b;
}"""

IMPORT = "import time, numpy; start = time.perf_counter(); import smalti; print(time.perf_counter() - start)"

BUILD = f"""
import time
from smalti.examples.{{0}} import {{1}}
for size in (4096, 8192):
    kernel = {{1}}({{2}})
    start = time.perf_counter()
    kernel.build("cuda/{ARCH}")
    print(time.perf_counter() - start)
"""


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_fresh_process(code: str, **environment: str) -> list[float]:
    said = subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    return [float(word) for word in said.split()]


def parallel_assembly() -> None:
    modules = map_in_parallel(lambda number: compile_to_ptx(MODULE % number, ARCH, linkable=True), range(MODULES))
    for name in ("ptxas", "nvjitlink"):
        try:
            link = partial(link_in_parallel, get_provider(name), ARCH, modules)
        except ToolchainError as error:
            print(f"{name}: {error.problem}")
            continue
        serial = seconds(partial(link, workers=1))
        parallel = statistics.median(seconds(link) for _ in range(REPEATS))
        times = f"{serial:.2f} s on one thread, {parallel:.2f} s on all"
        print(f"{MODULES} modules, {name}: {times}: {serial / parallel:.1f}x")


def cache_hits() -> None:
    """The first build of a process also pays for imports, and for finding the compiler."""
    for module, name, arguments in KERNELS:
        colds, hits = [], []
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as folder:
                build = partial(in_fresh_process, BUILD.format(module, name, arguments), SMALTI_CACHE_DIR=folder)
                colds.append(build(CUDA_CACHE_DISABLE="1"))
                hits.append(build())
        for position, which in enumerate(("first", "later")):
            cold, hit = (statistics.median(run[position] for run in runs) for runs in (colds, hits))
            print(f"{name}, {which} kernel: cold {cold * 1e3:.0f} ms, hit {hit * 1e3:.1f} ms: {hit / cold:.3f} of it")


if __name__ == "__main__":
    print(f"{usable_cores()} cores")
    with tempfile.TemporaryDirectory() as bytecode:  # an installed package has it, and a checkout may not
        os.environ.update(PYTHONPYCACHEPREFIX=bytecode, PYTHONDONTWRITEBYTECODE="")
        in_fresh_process(BUILD.format(*KERNELS[1]), SMALTI_CACHE_DIR=bytecode)
        print(f"import smalti, after numpy: {statistics.median(in_fresh_process(IMPORT)[0] for _ in range(5)):.3f} s")
        cache_hits()
    parallel_assembly()
