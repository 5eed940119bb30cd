"""Every way of handing out tiles, for sizes and numbers of SMs that are known only at the call."""

from dataclasses import replace

import numpy as np
import pytest
from compiler.lowered import AMPERE, GPU, GPU_MMA, HOPPER, applied, on, simulated_sms
from conformance.data import assert_equal, integers, wide
from conformance.targets import BY_NAME, blank
from matmul import matmul

import smalti.language as T
from smalti import interpret
from smalti.compiler import pipeline
from smalti.compiler.analysis.needed import resolver
from smalti.compiler.schedule.tiles.order import TileOrder
from smalti.ir import Var, index, numeric

WAYS = {
    "one each, split": {"last_wave": True, "persistence": False, "multicast": False},
    "strided, split": {"last_wave": True, "persistence": True, "multicast": False},
    "paired": {"last_wave": False, "persistence": False, "multicast": True},
    "paired, split": {"last_wave": True, "persistence": True, "multicast": True},
    "by counter": {"last_wave": True, "persistence": True, "multicast": False, "tile_counter": True},
}
DYNAMIC = matmul.__wrapped__(T.dynamic("m"), T.dynamic("n") * 8, T.dynamic("k") * 8, 64, 32, 32, 2, 128, "float16")


def configs(way):
    return {f"smalti.{name}": value for name, value in WAYS[way].items()}


def check(target, kernel, m, n, k):
    left, right = integers((m, k), "float16", -2, 2), integers((k, n), "float16", -2, 2, seed=1)
    target.call(kernel, left, right, out := blank((m, n), "float16"))
    assert_equal(out, wide(left) @ wide(right))


@pytest.mark.parametrize("way", WAYS)
def test_dynamic_sizes_on_six_sms(way):
    """One tile, a last wave that is nearly full or nearly empty, odd grids, fewer steps than blocks, and none."""
    assert applied(DYNAMIC, switches=configs(way)) >= {name for name, value in WAYS[way].items() if value}
    with simulated_sms(6):
        kernel = HOPPER.compile(DYNAMIC, configs(way))
    for sizes in (10, 24, 232), (130, 88, 104), (250, 32, 96), (420, 24, 40), (64, 160, 8), (64, 32, 0), (0, 32, 32):
        check(HOPPER, kernel, *sizes)


def test_a_split_loop_without_tma():
    with simulated_sms(5):
        kernel = AMPERE.compile(DYNAMIC, {"smalti.last_wave": True})
    for sizes in (10, 24, 232), (420, 24, 72):
        check(AMPERE, kernel, *sizes)


@on(GPU, GPU_MMA)
@pytest.mark.parametrize("way", WAYS)
def test_dynamic_sizes_on_the_gpu(target, way):
    kernel, dice = target.compile(DYNAMIC, configs(way)), np.random.default_rng(0)
    for _ in range(40):
        m, n, k = (int(2 ** dice.uniform(0, most)) for most in (11, 7, 6))
        check(target, kernel, m, n * 8, k * 8)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["paired, split", "by counter"])
def test_a_cuda_graph_gives_the_same_bits_at_each_replay(way):
    import torch

    kernel = BY_NAME["cuda/sm_90a"].compile(DYNAMIC, configs(way))
    left, right = torch.randn(1100, 2048, device="cuda").half(), torch.randn(2048, 520, device="cuda").half()
    first, out = torch.empty(2, 1100, 520, device="cuda").half()
    kernel(left, right, first)
    torch.testing.assert_close(first, left @ right, atol=0.1, rtol=0.01)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel(left, right, out)
    for _ in range(3):
        out.fill_(float("nan"))
        graph.replay()
        assert torch.equal(out, first)


@pytest.mark.parametrize("grid", [(3,), (1, 5), (3, 3), (4, 7), (5, 3, 3), (9, 2, 1)])
@pytest.mark.parametrize("panel", [None, (2, "row"), (4, "column")])
def test_each_tile_is_numbered_once_and_pairs_are_neighbours(grid, panel):
    blocks, tile = tuple(Var.ranging("block", extent) for extent in grid), Var.ranging("tile", 1000)
    ways = [(None, 0), *((axis, 0) for axis in range(len(grid))), *[(0, 1), (1, 1)] * (len(grid) > 1)]
    for paired, turned in ways:
        order = TileOrder(tuple(map(index.lift, grid)), panel, (0,), paired, index.lift(turned))

        def at(value, number):
            return int(numeric.evaluate(value, {tile: number}))

        named, count = resolver(tuple(order.naming(blocks, tile))), order.units.low * order.cluster
        places = [tuple(at(named(block), number) for block in blocks) for number in range(count)]
        real = [place for number, place in enumerate(places) if at(order.is_real(tile), number)]
        assert sorted(real) == list(np.ndindex(grid)) and set(places) == set(real)
        for number in range(0, count, 2) if paired is not None else ():
            apart = np.flatnonzero(np.subtract(places[number], places[number + 1])).tolist()
            assert not at(order.has_neighbour(tile), number) or apart == [paired ^ turned]


def dequantising(rows):
    @T.prim_func
    def program(
        left: T.Tensor((rows, 192), "float16"),
        packed: T.Tensor((128, 96), "uint8"),
        scales: T.Tensor((128, 3), "float16"),
        out: T.Tensor((rows, 128), "float32"),
    ):
        with T.Kernel(2, T.ceildiv(rows, 128), threads=256) as (col, row):
            left_tile, packed_tile = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 32), "uint8")
            held, weights = T.alloc_fragment((64, 32), "uint8"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((128, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(left[row * 128, step * 64], left_tile)
                T.copy(packed[col * 64, step * 32], packed_tile)
                T.copy(packed_tile, held)
                for i, j in T.Parallel(64, 64):
                    nibble = T.int32(held[i, j // 2]) >> j % 2 * 4 & 15
                    weights[i, j] = T.float16(nibble - 8) * scales[col * 64 + i, step]
                T.gemm(left_tile, weights, total, transpose_B=True)
            T.copy(total, out[row * 128, col * 64])

    return program


def dequantised(rows):
    left, scales = integers((rows, 192), "float16", -2, 2), integers((128, 3), "float16", -2, 2, seed=2)
    packed = integers((128, 96), "uint8", 0, 255, seed=1)
    weights = (np.stack([packed & 15, packed >> 4], -1).reshape(128, 192) - 8.0) * wide(scales).repeat(64, 1)
    return (left, packed, scales), wide(left) @ weights.T


@on(HOPPER, GPU)
@pytest.mark.parametrize("way", ["paired", "strided, split", "by counter"])
def test_a_kernel_with_three_roles(target, way):
    rows, switches = 300 if target is HOPPER else 20000, configs(way) | {"smalti.transform": True}
    assert applied(dequantising(rows), switches=switches) >= {"producer", "transform"}
    arguments, expected = dequantised(rows)
    assert_equal(target.run(dequantising(rows), *arguments, pass_configs=switches), expected)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "gfx942"])
def test_a_schedule_means_the_same_until_it_is_expanded(arch):
    program, results = dequantising(100), {}
    pipeline.lower(program, arch, {"smalti.transform": True, "smalti.last_wave": False}, results.__setitem__)
    (left, packed, scales), expected = dequantised(100)
    values = {"left": left, "packed": packed, "scales": scales, "out": (out := blank((100, 128)))}
    interpret.run(replace(program, kernels=(results["schedule_tiles"],)), values)
    assert_equal(out, expected)


@on(HOPPER, GPU)
@pytest.mark.parametrize("scaled", ["once", "in each step"])
def test_the_third_role_gets_its_scales_through_shared_memory(target, scaled):
    @T.prim_func
    def program(
        left: T.Tensor((64, 128), "float16"),
        packed: T.Tensor((64, 128), "int8"),
        scales: T.Tensor((64,) if scaled == "once" else (64, 4), "float16"),
        out: T.Tensor((64, 64)),
    ):
        with T.Kernel(1, threads=128):
            left_tile, weights = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            packed_tile, gains = T.alloc_shared((64, 32), "int8"), T.alloc_shared(64, "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            if scaled == "once":
                T.copy(scales, gains)
            for step in T.Pipelined(4, num_stages=3):
                T.copy(left[0, step * 32], left_tile)
                T.copy(packed[0, step * 32], packed_tile)
                if scaled != "once":
                    T.copy(scales[:, step], gains)
                for i, j in T.Parallel(64, 32):
                    weights[i, j] = T.float16(packed_tile[i, j]) * gains[i]
                T.gemm(left_tile, weights, total, transpose_B=True)
            T.copy(total, out)

    left, packed = integers((64, 128), "float16", -2, 2), integers((64, 128), "int8", -3, 3, seed=1)
    scales = integers((64,) if scaled == "once" else (64, 4), "float16", -2, 2, seed=2)
    spread = wide(scales).reshape(64, -1).repeat(128 if scaled == "once" else 32, 1)
    switches = {"smalti.transform": True}
    assert "transform" in applied(program, switches=switches)
    assert_equal(target.run(program, left, packed, scales, pass_configs=switches), wide(left) @ (packed * spread).T)


@on(HOPPER)
def test_a_loop_with_a_break_is_not_split(target):
    @T.prim_func
    def program(left: T.Tensor((64, 256), "float16"), pages: T.Tensor(8, "int32"), out: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(8, num_stages=2):
                if pages[step] < 0:
                    break
                T.copy(left[0, pages[step] * 32], tile)
                T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, out)

    left, pages = integers((64, 256), "float16", -2, 2), np.array([1, 0, -1, 3, 4, 5, 6, 7], "int32")
    result = target.run(program, left, pages, pass_configs={"smalti.last_wave": True})
    assert_equal(result, wide(left[:, :64]) @ wide(left[:, :64]).T)
