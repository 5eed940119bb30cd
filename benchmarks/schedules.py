"""What the tile scheduler and the roles are worth, on a GPU: python benchmarks/schedules.py [GROUP ...]

Each row times a few forms of one product beside cuBLAS, by the method of `smalti bench`, after checking their results.
"""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch
from torch import Tensor

import smalti
import smalti.language as T
from smalti.cli.bench.timing import gpu_lap, race
from smalti.examples.matmul import matmul

TARGET, SMS = "cuda/sm_90a", 132
M, N, K = (T.dynamic(name) for name in "mnk")


class Form(NamedTuple):
    program: Any
    switches: dict[str, bool]

    def compile(self) -> smalti.Kernel:
        settings = {f"smalti.{name}": value for name, value in self.switches.items()}
        return smalti.compile(self.program, target=TARGET, pass_configs=settings)


class Row(NamedTuple):
    """`operands` turns random matrices into the forms' arguments, and the right operand that those stand for."""

    sizes: tuple[int, int, int]
    forms: dict[str, Form]
    operands: Callable[[Tensor, Tensor], tuple[tuple[Tensor, ...], Tensor]] = lambda left, right: ((left, right), right)


def example(*sizes: Any, switches: dict[str, bool] | None = None, **tiles: Any) -> Form:
    return Form(matmul.get_tir(*sizes, **tiles), switches or {})


def sizes() -> Iterator[Row]:
    """Static and dynamic sizes: whole waves, ragged and odd grids, and few tiles with a deep sum."""
    shapes = "4096x4096x4096 4000x4104x4040 256x256x65536 2048x2048x2048 1100x4864x4096 1280x2048x8192 700x2048x8192"
    for shape in [tuple(map(int, each.split("x"))) for each in f"{shapes} 512x512x512".split()]:
        forms = {
            "static": example(*shape),
            "dynamic": example(M, N, K),
            "not split": example(M, N, K, switches={"last_wave": False}),
            "not paired": example(M, N, K, switches={"multicast": False}),
        }
        yield Row(shape, forms)


def by_hand(size: int, counts: bool) -> Any:
    """A persistent matmul that takes its tiles from a counter, or else strides over them and ends at a grid barrier."""
    square, across = T.Tensor((size, size), "bfloat16"), size // 256
    tiles = across * size // 128

    @T.prim_func
    def program(left: square, right: square, out: square) -> None:
        counter = T.alloc_global(1, "int32")
        if counts:
            with T.Kernel(1, threads=32):
                counter[0] = SMS
        with T.Kernel(SMS, threads=256) as block:
            left_tile, right_tile = T.alloc_shared((128, 64), "bfloat16"), T.alloc_shared((64, 256), "bfloat16")
            total, drawn = T.alloc_fragment((128, 256), "float32"), T.alloc_shared(1, "int32")
            tile = T.alloc_var("int32", block)
            for turn in T.serial(T.ceildiv(tiles - block, SMS) if not counts else tiles):
                number = tile if counts else block + turn * SMS
                if number >= tiles:
                    break
                row, col = number // (8 * across) * 8 + number % 8, number // 8 % across
                T.clear(total)
                for step in T.Pipelined(size // 64, num_stages=3):
                    T.copy(left[row * 128, step * 64], left_tile)
                    T.copy(right[step * 64, col * 256], right_tile)
                    T.gemm(left_tile, right_tile, total)
                T.copy(total, out[row * 128, col * 256])
                if counts:
                    if T.get_thread_binding() == 0:
                        drawn[0] = T.atomic_add(counter[0], 1)
                    tile = drawn[0]
            if not counts:
                T.sync_grid()

    return program


def hand_offs() -> Iterator[Row]:
    forms = {
        f"{name}{label}": Form(by_hand(4096, counts), switches)
        for name, counts in (("counter", True), ("grid barrier", False))
        for label, switches in (("", {}), (", no producer", {"producer": False}))
    }
    yield Row((4096, 4096, 4096), forms)


def quantised(m: int, n: int, k: int, tile_m: int, threads: int) -> Any:
    @T.prim_func
    def program(
        left: T.Tensor((m, k), "bfloat16"), weights: T.Tensor((n, k), "int8"), out: T.Tensor((m, n), "bfloat16")
    ) -> None:
        with T.Kernel(T.ceildiv(n, 128), T.ceildiv(m, tile_m), threads=threads) as (col, row):
            left_tile, narrow = T.alloc_shared((tile_m, 64), "bfloat16"), T.alloc_shared((128, 64), "int8")
            widened, total = T.alloc_shared((128, 64), "bfloat16"), T.alloc_fragment((tile_m, 128), "float32")
            T.clear(total)
            for step in T.Pipelined(k // 64, num_stages=3):
                T.copy(left[row * tile_m, step * 64], left_tile)
                T.copy(weights[col * 128, step * 64], narrow)
                for i, j in T.Parallel(128, 64):
                    widened[i, j] = T.float32(narrow[i, j]) * 0.125
                T.gemm(left_tile, widened, total, transpose_B=True)
            T.copy(total, out[row * tile_m, col * 128])

    return program


def _quantise(left: Tensor, right: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    weights = (right.T * 8).to(torch.int8).contiguous()
    return (left, weights), (weights / 8).bfloat16().T


def roles() -> Iterator[Row]:
    """int8 weights that are widened in the loop, by the user's threads or by a third role."""
    for m, tile_m, threads in (4096, 128, 256), (4096, 128, 128), (64, 64, 128), (128, 128, 256):
        program = quantised(m, 16384, 4096, tile_m, threads)
        forms = {f"{threads} threads, transform={on}": Form(program, {"transform": on}) for on in (True, False)}
        yield Row((m, 16384, 4096), forms, _quantise)


GROUPS = {"sizes": sizes, "hand-offs": hand_offs, "roles": roles}


ROWS = [row for name in sys.argv[1:] or GROUPS for row in GROUPS[name]()]
FORMS = [form for row in ROWS for form in row.forms.values()]


def _build(number: int) -> None:
    FORMS[number].compile()


def report(row: Row) -> bool:
    m, n, k = row.sizes
    sets = [
        (left, *row.operands(left, torch.randn(k, n, device="cuda").bfloat16()))
        for left in torch.randn(2, m, k, device="cuda").bfloat16()
    ]
    out = torch.empty(m, n, dtype=torch.bfloat16, device="cuda")
    exact = sets[0][0].double() @ sets[0][2].double()
    allowed, is_right = 2 * ((sets[0][0] @ sets[0][2]) - exact).norm(), True
    laps = {"cuBLAS": gpu_lap(lambda at: torch.mm(sets[at][0], sets[at][2], out=out))}
    for name, form in row.forms.items():
        kernel = form.compile()
        kernel(*sets[0][1], out.fill_(torch.nan))
        if (out - exact).norm() <= allowed:
            laps[name] = gpu_lap(lambda at, kernel=kernel: kernel(*sets[at][1], out))
        else:
            is_right = False
            print(f"{name} is WRONG")
    times = race(laps, 9, lambda _: None)
    speeds = "; ".join(f"{name} {times['cuBLAS'] / time:.3f}" for name, time in times.items() if name != "cuBLAS")
    print(f"{m}x{n}x{k}: cuBLAS {times['cuBLAS'] * 1e6:.1f} us; {speeds}")
    return is_right


if __name__ == "__main__":
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:  # fills the cache, before CUDA starts
        list(pool.map(_build, range(len(FORMS))))
    print(torch.cuda.get_device_name())
    sys.exit(not all([report(row) for row in ROWS]))  # noqa: C419
