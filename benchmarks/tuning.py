"""The figures of docs/tuning.md. It needs a GPU and PyTorch: `python benchmarks/tuning.py`."""

import os
import tempfile
import time
from functools import partial

import torch

import smalti
from smalti.examples.matmul import matmul
from smalti.profiler import do_bench

M, N, K = 128, 4096, 4096
CONFIGS = {"tile_m": [64, 128], "tile_n": [64, 128, 256], "tile_k": [64, 128], "stages": [4, 6], "threads": [128]}


def search():
    started = time.perf_counter()
    result = smalti.autotune(configs=CONFIGS, ref_prog=torch.matmul, warmup=5, rep=20)(matmul).tune(M, N, K)
    return result, time.perf_counter() - started


if __name__ == "__main__":
    left, right = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in [(M, K), (K, N)])
    with tempfile.TemporaryDirectory() as os.environ["SMALTI_CACHE_DIR"]:
        result, cold = search()
        _, remembered = search()
        kernels = {"default": matmul(M, N, K), "tuned": result.kernel, "cuBLAS": torch.matmul}
        print(f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores")
        for candidate in result.candidates:
            print(candidate.config, candidate.problem or f"{candidate.latency * 1e3:.1f} us")
        print(f"search {cold:.1f} s, remembered {remembered:.2f} s: {result.config}")
        for backend in ("event", "cupti"):
            measure = partial(do_bench, backend=backend, return_mode="median")
            times = {name: measure(partial(kernel, left, right)) for name, kernel in kernels.items()}
            print(f"{backend}:", ", ".join(f"{name} {taken * 1e3:.1f} us" for name, taken in times.items()))
