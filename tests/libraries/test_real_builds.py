"""Call a function in each real library that is installed. With CI set, those of the "test" extra must be."""

import ctypes
import os

import numpy as np
import pytest
from toolchain.support import gpu_arch, run_python

from smalti.libraries import CATALOGUE, LibraryNotFound, load

CHEAP = ("nvrtc", "nvjitlink", "nvtx", "nvjpeg", "cupti")


def installed(name):
    try:
        return load(name)
    except LibraryNotFound:
        if os.environ.get("CI") and name in CHEAP:
            raise
        pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize("name", [name for name, entry in CATALOGUE.items() if entry.version])
def test_library_tells_a_version(name):
    library = installed(name)
    told = CATALOGUE[name].version(library.function(CATALOGUE[name].symbol))
    assert os.path.isfile(library.path)
    assert told == library.version and 0 < max(told) < 100_000


@pytest.mark.parametrize("name", ["nvrtc", "nvjitlink", "nvjpeg", "cupti", "cublas", "cudnn", "cusparse", "lapack"])
def test_version_agrees_with_the_file_name(name):
    library = installed(name)
    assert f".so.{library.version[0]}" in library.path


def test_lapack_solves_a_system():
    matrix, answer = np.random.default_rng(0).normal(size=(2, 5, 5))
    factors, solution = np.array(matrix, order="F"), np.array(matrix @ answer, order="F")
    size, status = ctypes.byref(ctypes.c_int(5)), ctypes.c_int(-1)
    pivots = (ctypes.c_int * 5)()
    installed("lapack").dgesv_(size, size, factors.ctypes, size, pivots, solution.ctypes, size, ctypes.byref(status))
    assert status.value == 0
    np.testing.assert_allclose(solution, answer, atol=1e-10)


def test_hiprand_refuses_an_unknown_generator():
    assert installed("hiprand").hiprandCreateGenerator(ctypes.byref(ctypes.c_void_p()), 12345) != 0


def test_nvtx_takes_a_range():
    nvtx = installed("nvtx")
    assert nvtx.nvtxRangePushA(b"range") == nvtx.nvtxRangePop()


def test_cupti_names_an_error():
    text = ctypes.c_char_p()
    installed("cupti").cuptiGetResultString(1, ctypes.byref(text))
    assert text.value == b"CUPTI_ERROR_INVALID_PARAMETER"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "create", "destroy"),
    [
        ("cublas", "cublasCreate_v2", "cublasDestroy_v2"),
        ("cublasLt", "cublasLtCreate", "cublasLtDestroy"),
        ("cudnn", "cudnnCreate", "cudnnDestroy"),
        ("cusolver", "cusolverDnCreate", "cusolverDnDestroy"),
        ("cusparse", "cusparseCreate", "cusparseDestroy"),
        ("cufft", "cufftCreate", "cufftDestroy"),
        ("nvjpeg", "nvjpegCreateSimple", "nvjpegDestroy"),
    ],
)
def test_library_starts_on_the_gpu(name, create, destroy):
    library, handle = installed(name), ctypes.c_void_p()
    assert library.function(create)(ctypes.byref(handle)) == 0
    assert library.function(destroy)(handle) == 0


@pytest.mark.gpu
def test_a_real_profiler_sees_the_nvtx_ranges_of_a_compile_and_a_launch():
    said = run_python(
        """
        import ctypes, torch
        from smalti.examples.rowwise import add
        from smalti.profiler import cupti

        MARKER, NAME_OFFSET = 12, 40  # CUPTI_ACTIVITY_KIND_MARKER, and the place of its record's name
        library = cupti.load("cupti")

        @type(cupti._take_buffer)
        def show(context, stream, address, size, used):
            record, address, used = ctypes.c_void_p(), ctypes.c_void_p(address), ctypes.c_size_t(used)
            while not library.cuptiActivityGetNextRecord(address, used, ctypes.byref(record)):
                print((ctypes.c_char_p.from_address(record.value + NAME_OFFSET).value or b"").decode())

        ones = torch.ones(4096, dtype=torch.bfloat16, device="cuda")
        assert not library.cuptiActivityRegisterCallbacks(cupti._lend_buffer, show)
        assert not library.cuptiActivityEnable(MARKER)
        kernel = add(4096)
        assert kernel(ones, ones).eq(2).all()
        library.cuptiActivityFlushAll(1)
        library.cuptiActivityDisable(MARKER)
        print("kernel", kernel.name)
        """,
        SMALTI_NVTX=1,
        SMALTI_CACHE_SIZE=0,
        NVTX_INJECTION64_PATH=installed("cupti").path,
    )
    *ranges, last = said.splitlines()
    name = last.removeprefix("kernel ")
    assert {f"smalti: lower {name}", f"smalti: compile for {gpu_arch()}", name} <= set(ranges)
