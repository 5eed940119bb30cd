"""The same source under smalti and under TileLang, which must be installed.

python benchmarks/beside_tilelang.py kernels     the speed of examples/variations.py, checked first (needs a GPU)
python benchmarks/beside_tilelang.py lowering    tracing and lowering to CUDA source
python benchmarks/beside_tilelang.py first-call  from the first call to its result, all caches off (needs a GPU)
"""

import importlib.util
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from smalti.cli.bench import timing

EXAMPLES = Path(__file__).parents[1] / "examples"
COMPILERS = ("smalti", "tilelang")
STARTS = {
    "matmul": ("matmul", (4096, 4096, 4096), [(4096, 4096)] * 2),
    "attention": ("attention", (4, 16, 4096, 128, True), [(4, 16, 4096, 128)] * 3),
    "rms_norm": ("rowwise", (16384, 8192), [(16384, 8192), (8192,)]),
}


def example(compiler, module, folder):
    """One of the example files, with only its imports changed."""
    text = (EXAMPLES / f"{module}.py").read_text()
    path = Path(folder) / f"{compiler}_{module}.py"
    text = text.replace("import smalti\n", f"import {compiler} as smalti\n")
    path.write_text(text.replace("import smalti.", f"import {compiler}."))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def window_answer(query, key, value, slopes, window=1024):
    places = torch.arange(query.shape[1], device="cuda")
    distance = places[:, None] - places
    heads = []
    for head, slope in enumerate(slopes):
        score = query[:, :, head] @ key[:, :, head].mT / math.sqrt(query.shape[-1]) - slope * distance
        heads.append(
            score.masked_fill((distance < 0) | (distance >= window), -math.inf).softmax(-1) @ value[:, :, head]
        )
    return torch.stack(heads, dim=2)


def gated_answer(values, gate, up):
    return torch.nn.functional.silu(values @ gate.T) * (values @ up.T)


def grouped_answer(left, right, group_of):
    return torch.cat([band @ right[int(group)] for band, group in zip(left.split(128), group_of, strict=True)])


def kernels(folder):
    groups = (torch.arange(64, device="cuda") // 8).int()
    jobs = {
        "window_attention": (
            (4, 4096, 16, 128, 1024),
            lambda: [*(normal(4, 4096, 16, 128) for _ in range(3)), torch.rand(16, device="cuda") / 64],
            window_answer,
        ),
        "gated_matmul": ((4096, 8192, 4096), lambda: [normal(rows, 4096) for rows in (4096, 8192, 8192)], gated_answer),
        "grouped_matmul": (
            (8192, 4096, 4096, 8),
            lambda: [normal(8192, 4096), normal(8, 4096, 4096), groups],
            grouped_answer,
        ),
    }
    modules = {compiler: example(compiler, "variations", folder) for compiler in COMPILERS}
    print(torch.cuda.get_device_name())
    for name, (sizes, draw, answer) in jobs.items():
        sets = [draw() for _ in range(timing.INPUT_SETS)]
        exact = answer(*(tensor.double() for tensor in sets[0]))
        laps = {}
        for compiler, module in modules.items():
            kernel = getattr(module, name)(*sizes)
            error = float((kernel(*sets[0]).double() - exact).norm() / exact.norm())
            assert error < 2**-8, f"{name} under {compiler} is off by {error}"
            laps[compiler] = timing.gpu_lap(partial(lambda kernel, sets, at: kernel(*sets[at]), kernel, sets))
        ours, theirs = timing.race(laps, 9, lambda _: None).values()
        print(f"{name}{sizes}: {ours * 1e6:.1f} us, TileLang {theirs * 1e6:.1f} us, speed {theirs / ours:.3f}")


def one_start(folder, what, compiler, name):
    """Print the seconds that it takes a process that has only imported the compiler."""
    module, sizes, shapes = STARTS[name]
    factory, package = getattr(example(compiler, module, folder), name), importlib.import_module(compiler)
    package.disable_cache()
    inputs = [normal(*shape) for shape in shapes] if what == "first-call" else []
    start = time.perf_counter()
    if inputs:
        factory(*sizes)(*inputs)
        torch.cuda.synchronize()
    elif compiler == "smalti":
        assert package.lower(factory.get_tir(*sizes), target="cuda/sm_90a").kernel_source
    else:
        with package.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}) as target:
            assert package.lower(factory.get_tir(*sizes), target=target).kernel_source
    print(time.perf_counter() - start)


def starts(what, rounds=3):
    def once(compiler, name):
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(("SMALTI_CACHE_DIR", "TILELANG_CACHE_DIR"), empty) | {"CUDA_CACHE_DISABLE": "1"}
            command = [sys.executable, __file__, what, compiler, name]
            done = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, text=True, check=True)
        return float(done.stdout.split()[-1])

    for name in STARTS:
        pairs = [[once(compiler, name) for compiler in COMPILERS] for _ in range(rounds)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name}: {ours:.2f} s, TileLang {theirs:.2f} s, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        match sys.argv[1:]:
            case ["kernels"]:
                kernels(scratch)
            case ["lowering" | "first-call" as measure]:
                starts(measure)
            case [measure, chosen, program]:
                one_start(scratch, measure, chosen, program)
            case _:
                sys.exit(__doc__)
