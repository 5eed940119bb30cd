"""The figures of docs/toolchain.md. It needs no GPU: `python benchmarks/toolchain.py`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from smalti.toolchain import ToolchainError, compile_to_ptx, get_provider, link_in_parallel
from smalti.toolchain.provider import map_in_parallel, usable_cores

ARCH = "sm_90a"
MODULES = 16
REPEATS = 3
KERNELS = [
    ("rowwise", "add", "1 << 20"),
    ("matmul", "matmul", "4096, 4096, 4096"),
    ("attention", "attention", "4, 16, 4096, 128, True"),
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
kernel = {{1}}({{2}})
start = time.perf_counter()
kernel.build("cuda/{ARCH}")
print(time.perf_counter() - start)
"""


def seconds(work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_fresh_process(code: str, **environment: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment))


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
    for module, name, arguments in KERNELS:
        with tempfile.TemporaryDirectory() as folder:
            build = partial(in_fresh_process, BUILD.format(module, name, arguments), SMALTI_CACHE_DIR=folder)
            cold = build(CUDA_CACHE_DISABLE="1")
            hit = statistics.median(build() for _ in range(REPEATS))
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
        print(f"{name}: cold {cold:.3f} s, hit {hit:.3f} s: {hit / cold:.3f} of it; {size >> 10} KiB stored")


if __name__ == "__main__":
    print(f"{usable_cores()} cores")
    print(f"import smalti, after numpy: {statistics.median(in_fresh_process(IMPORT) for _ in range(5)):.3f} s")
    cache_hits()
    parallel_assembly()
