"""Call a function in each real library that is installed. With CI set, those of the "test" extra must be."""

import ctypes
import os

import numpy as np
import pytest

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
