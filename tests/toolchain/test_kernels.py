"""Tile programs through the toolchain: what the cache tells apart, and linking against a user's code."""

from pathlib import Path

import pytest
from toolchain.support import callee, real_provider, run_python

import smalti
import smalti.language as T
from smalti.toolchain import CudaSource, ToolchainError, cuda, frontends

CALLEE = CudaSource('extern "C" __device__ int scale(int x) { return 3 * x; }')


def mapping(change):
    @T.prim_func
    def mapped(values: T.Tensor((100,), "int32"), out: T.Tensor((100,), "int32")):
        with T.Kernel(1, threads=64):
            T.import_source('extern "C" __device__ int scale(int);')
            for i in T.Parallel(100):
                out[i] = change(values[i])

    return mapped


def times(factor):
    return lambda value: value * factor


def scaled(value):
    return T.call_extern("int32", "scale", value)


def build(change, **keywords):
    return smalti.compile(mapping(change), -1, **{"target": "cuda/sm_80", **keywords}).binary


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """The sources that reach the compiler, with an empty cache."""
    sources, real = [], cuda.compile_cuda
    monkeypatch.setenv("SMALTI_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "compile_cuda", lambda text, *a, **k: sources.append(text) or real(text, *a, **k))
    return sources


def test_each_change_is_a_miss_and_each_repeat_a_hit(compiles, monkeypatch):
    def macro(step):
        @T.macro
        def stepped(value):
            return value + step

        return stepped

    requests = [
        (times(3), {}),
        (times(5), {}),
        (macro(1), {}),
        (macro(2), {}),
        (times(3), {"compile_flags": "-DLEVEL=1"}),
        (times(3), {"compile_flags": "-DLEVEL=2"}),
        (times(3), {"pass_configs": {"tl.enable_fast_math": True}}),
        (times(3), {"target": "cuda/sm_90a"}),
        (scaled, {"link": callee(3)}),
        (scaled, {"link": callee(4)}),
    ]
    binaries = [build(change, **keywords) for change, keywords in requests]
    assert [build(change, **keywords) for change, keywords in requests] == binaries
    assert len(compiles) == len(requests) and len({*binaries[:4], *binaries[-3:]}) == 7
    monkeypatch.setattr(frontends.find_frontend(), "identity", "NVRTC 99.0")
    build(times(3))
    assert len(compiles) == len(requests) + 1


def test_damaged_entries_are_built_again(compiles, tmp_path):
    binary = build(times(3))
    for entry in tmp_path.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + bytes([1] * 9))
    assert [build(times(3)), build(times(3))] == [binary] * 2 and len(compiles) == 2


def test_sixteen_processes_compile_one_kernel_once(tmp_path):
    said = run_python(
        """
        import os, sys, zlib
        sys.path.append(sys.argv[1])
        from toolchain.test_kernels import build, cuda, times

        build(times(2))  # for the imports
        real = cuda.compile_cuda
        cuda.compile_cuda = lambda *a, **k: os.write(1, b"compiled ") and real(*a, **k)
        for _ in range(16):
            if not os.fork():
                os.write(1, b"%d " % zlib.crc32(build(times(3))))
                os._exit(0)
        sys.exit(any([os.wait()[1] for _ in range(16)]))
        """,
        Path(__file__).parents[1],
        SMALTI_CACHE_DIR=tmp_path,
    ).split()
    assert said == ["compiled"] + said[-1:] * 16


def test_a_function_that_nothing_defines_is_named():
    for link in ((), callee(name="other")):
        with pytest.raises(ToolchainError, match="scale"):
            build(scaled, link=link)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["ptxas", "nvjitlink", "driver"])
def test_kernels_run_through_each_provider(provider, monkeypatch):
    torch = pytest.importorskip("torch")
    from smalti.examples.matmul import matmul

    monkeypatch.setenv("SMALTI_PROVIDER", real_provider(provider).name)
    values = torch.randint(-99, 99, (100,), dtype=torch.int32, device="cuda")
    for link, factor in [(CALLEE, 3), (callee(7), 7)]:
        assert torch.equal(smalti.compile(mapping(scaled), -1, link=link)(values), factor * values)
    left, right = (torch.randint(-1, 2, shape, device="cuda").bfloat16() for shape in [(256, 192), (192, 512)])
    product = smalti.compile(matmul.get_tir(256, 512, 192), -1)(left, right)
    assert torch.equal(product.double(), left.double() @ right.double())
