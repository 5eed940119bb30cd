"""How long the simulator takes, and how its time and memory grow: `python benchmarks/simulator.py`."""

import platform
import re
import time
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np

import smalti
import smalti.language as T
from smalti.examples.attention import attention
from smalti.examples.matmul import matmul

ARCHES = "sm_90a", "sm_80"
REPEATS = 5

# Each program's sizes, and those with ten times the blocks.
CASES = {
    "matmul, 256 x 256 x 256": (matmul, (256, 256, 256), (2560, 256, 256)),
    "attention, one head, length 256, width 128": (attention, (1, 1, 256, 128, False), (1, 10, 256, 128, False)),
}


@smalti.jit(out_idx=[-1])
def laps(steps):
    """A product that goes round and round the same operands, so that only its number of steps grows."""

    @T.prim_func
    def product(
        left: T.Tensor((256, 256), "bfloat16"),
        right: T.Tensor((256, 256), "bfloat16"),
        out: T.Tensor((256, 256), "float32"),
    ):
        with T.Kernel(2, 2, threads=256) as (col, row):
            left_tile, right_tile = T.alloc_shared((128, 64), "bfloat16"), T.alloc_shared((64, 128), "bfloat16")
            total = T.alloc_fragment((128, 128), "float32")
            T.clear(total)
            for step in T.Pipelined(steps, num_stages=3):
                T.copy(left[row * 128, step % 4 * 64], left_tile)
                T.copy(right[step % 4 * 64, col * 128], right_tile)
                T.gemm(left_tile, right_tile, total)
            T.copy(total, out[row * 128, col * 128])

    return product


def prepared(function, sizes, arch):
    """A call of the compiled kernel. It is kept whole at every size, so that the sizes can be compared."""
    program, settings = function.get_tir(*sizes), {**function.options.settings, "smalti.last_wave": False}
    kernel = smalti.compile(program, out_idx=[-1], target=f"simulate/{arch}", pass_configs=settings)
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(each.extents).astype(ml_dtypes.bfloat16) for each in program.parameters[:-1]]
    return lambda: kernel(*inputs)


def seconds(*calls):
    """The least CPU time of each, taken in turns."""
    times = np.empty((REPEATS, len(calls)))
    for repeat, position in np.ndindex(times.shape):
        start = time.process_time()
        calls[position]()
        times[repeat, position] = time.process_time() - start
    return times.min(axis=0)


def peak_mib(call):
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 2**20


def main():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    print(f"{model[1] if model else platform.machine()}, Python {platform.python_version()}, NumPy {np.__version__}")
    print("\n| Program | Chip | CPU time | At 10 times the blocks |\n|---|---|---|---|")
    for name, (function, *variants) in CASES.items():
        for arch in ARCHES:
            base, wide = seconds(*(prepared(function, sizes, arch) for sizes in variants))
            print(f"| {name} | {arch} | {base:.2f} s | {wide / base:.1f}x |", flush=True)
    print("\n| Chip | Peak memory at 8 steps | At 80 steps |\n|---|---|---|")
    for arch in ARCHES:
        peaks = (f"{peak_mib(prepared(laps, [steps], arch)):.1f} MiB" for steps in (8, 80))
        print(f"| {arch} | {' | '.join(peaks)} |", flush=True)


if __name__ == "__main__":
    main()
