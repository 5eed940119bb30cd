"""matmul and attention through the CuTe DSL, against the same programs through CUDA C++.

python benchmarks/cutedsl.py build FOLDER    # on any machine with smalti[cuda,cute]
python benchmarks/cutedsl.py time FOLDER     # on a Hopper GPU, which needs neither extra
"""

import math
import sys
from pathlib import Path

import torch

import smalti
from smalti.cli.bench import timing

BACKENDS = ("cuda", "cutedsl")
CASES = {
    **{f"matmul {size}": (size, size, size) for size in (2048, 4096, 8192)},
    "attention": (4, 16, 4096, 128, False),
    "attention, causal": (4, 16, 4096, 128, True),
    "attention, width 64": (4, 16, 4096, 64, False),
}
ROUNDS = 7


def build(folder: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from attention import attention
    from matmul import matmul

    folder.mkdir(parents=True, exist_ok=True)
    kernels = {name: (matmul if name.startswith("matmul") else attention)(*sizes) for name, sizes in CASES.items()}
    for backend in BACKENDS:
        smalti.save(folder / f"{backend}.smalti", kernels, [f"{backend}/sm_90a"])


def time(folder: Path) -> None:
    bundles = {backend: smalti.load(folder / f"{backend}.smalti") for backend in BACKENDS}
    print(f"{torch.cuda.get_device_name()}\n{'':22}{'CUDA':>10}{'CuTe DSL':>10}{'ratio':>7}   TFLOP/s")
    for name, sizes in CASES.items():
        operations, seconds = compare(sizes, {backend: bundle[name] for backend, bundle in bundles.items()})
        rates = [operations / seconds[backend] / 1e12 for backend in BACKENDS]
        print(f"{name:22}{rates[0]:10.0f}{rates[1]:10.0f}{rates[1] / rates[0]:7.3f}")


def compare(sizes, kernels):
    """Each kernel's error against float64 must be at most twice torch's. Then they are timed in turns."""
    if len(sizes) == 3:
        shape, count, operations, reference = sizes[:2], 2, 2 * math.prod(sizes), torch.matmul
    else:
        shape, count, causal = sizes[:4], 3, sizes[4]
        operations = 4 * math.prod(shape) * shape[2] // (1 + causal)

        def reference(*given):
            return torch.nn.functional.scaled_dot_product_attention(*given, is_causal=causal)

    sets = [[torch.randn(shape, device="cuda").bfloat16() for _ in range(count)] for _ in range(timing.INPUT_SETS)]
    part = (slice(-1, None), slice(-2, None)) if count == 3 else ...
    exact = reference(*(tensor[part].double() for tensor in sets[0]))
    allowed = 2 * (reference(*sets[0])[part] - exact).abs().max()
    for backend, kernel in kernels.items():
        if not (error := (kernel(*sets[0])[part] - exact).abs().max()) <= allowed:
            raise SystemExit(f"{backend} is wrong at {sizes}: off by {error:.3g}, where {allowed:.3g} is allowed")
    laps = {name: timing.gpu_lap(lambda index, run=run: run(*sets[index])) for name, run in kernels.items()}
    return operations, timing.race(laps, ROUNDS, lambda _: None)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("build", "time"):
        raise SystemExit(__doc__)
    (build if sys.argv[1] == "build" else time)(Path(sys.argv[2]))
