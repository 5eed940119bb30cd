"""do_bench, a kernel's Profiler, and smalti.testing."""

import itertools
import time
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import smalti
import smalti.language as T
from smalti import testing
from smalti.profiler import ProfilerError, TensorSupplyType, cupti, do_bench
from smalti.profiler.places import place_of
from smalti.profiler.timers import FLUSH_WORD
from smalti.runtime.devices import Device


@pytest.fixture
def spend(monkeypatch):
    """A function that moves a stopped clock on by some milliseconds."""
    spent = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: spent[0] / 1024)
    return lambda milliseconds: spent.__setitem__(0, spent[0] + milliseconds * 1.024)


def test_summaries_and_quantiles(spend):
    def measure(**keywords):
        durations = itertools.cycle([1, 2, 9])
        return do_bench(lambda: spend(next(durations)), _n_warmup=3, _n_repeat=3, backend="wall", **keywords)

    assert [measure(return_mode=mode) for mode in ("min", "median", "mean", "max")] == pytest.approx([1, 2, 4, 9])
    assert measure(quantiles=[0.5, 0, 1]) == pytest.approx([2, 1, 9])
    assert measure(quantiles=[1]) == pytest.approx(9)


def test_budgets_are_kept_and_setup_is_not_timed(spend):
    calls = []
    taken = do_bench(lambda: (calls.append("run"), spend(1)), 40, 80, setup=lambda: (calls.append("set"), spend(3)))
    assert calls == ["set", "run"] * (len(calls) // 2)
    if not testing.devices():
        assert taken == pytest.approx(1) and len(calls) // 2 == pytest.approx(1 + 5 + 10 + 20, abs=2)


def test_a_slow_function_stops_early(spend):
    calls = []
    do_bench(lambda: (calls.append(1), spend(1)), rep=1000, early_stop_baseline=0.5, backend="wall")
    assert len(calls) == 6


@pytest.mark.parametrize("wrong", [{"backend": "sundial"}, {"return_mode": "mode"}, {"quantiles": [50]}])
def test_wrong_choices_are_named(wrong):
    with pytest.raises(ProfilerError, match=next(iter(wrong))):
        do_bench(int, **wrong)


def test_cupti_records_are_summed_between_flushes():
    flush, own, kernel = (cupti.MEMSET, FLUSH_WORD), (cupti.MEMSET, 0), (cupti.CONCURRENT_KERNEL, 0)
    records = [(*kernel, 0, 5), (*flush, 10, 19), (*kernel, 20, 23), (*own, 30, 34), (*flush, 40, 49), (*flush, 50, 59)]
    assert cupti.split_into_runs(cupti.Activity(*record) for record in reversed(records)) == [7, 0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("with_setup", [False, True])
@pytest.mark.parametrize("backend", ["event", "cupti", "cudagraph"])
def test_gpu_clocks_see_the_work_and_not_the_setup(backend, with_setup):
    torch.zeros(1, device="cuda")
    setup = (lambda: torch.cuda._sleep(8_000_000)) if with_setup else None
    taken = do_bench(lambda: torch.cuda._sleep(400_000), 1, 10, backend=backend, return_mode="min", setup=setup)
    assert 0.1 < taken < 2  # 400,000 cycles, and less than the 8,000,000, at any GPU's frequency


def scaling(dtype="float32", size=None):
    size = size or T.dynamic("size")

    @T.prim_func
    def scale(values: T.Tensor((size,), dtype), out: T.Tensor((size,), dtype)):
        with T.Kernel(T.ceildiv(size, 256), threads=32) as block:
            for i in T.Parallel(256):
                if block * 256 + i < size:
                    out[block * 256 + i] = values[block * 256 + i] * 2

    return scale


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_kernel_is_checked_against_its_reference(dtype):
    profiler = smalti.compile(scaling(dtype, 300), -1, target="interpret").get_profiler()
    profiler.assert_allclose(lambda values: values * 2)
    profiler.assert_consistent(2)
    with pytest.raises(AssertionError, match=r"scale differs from its reference: result 0: \d+ of 300 elements"):
        profiler.assert_allclose(lambda values: values * 3)


def test_a_kernel_that_works_in_place_is_checked_on_copies():
    profiler = smalti.compile(scaling(size=9), target="interpret").get_profiler()
    inputs = [np.arange(9, dtype="float32"), np.zeros(9, "float32")]
    profiler.assert_allclose(lambda values, out: out.__setitem__(..., 2 * values), inputs)
    with pytest.raises(AssertionError):
        profiler.assert_allclose(lambda values, out: None, inputs)
    assert not inputs[1].any()


def test_dynamic_sizes_must_be_given():
    profiler = smalti.compile(scaling(), -1, target="interpret").get_profiler(tensor_supply_type=TensorSupplyType.One)
    assert profiler.inputs({"size": 3})[0].tolist() == [1, 1, 1]
    assert profiler.do_bench(n_warmup=1, n_repeat=1, dynamic_symbolic_constraints={"size": 3}) > 0
    with pytest.raises(ProfilerError, match="the value of size is not known"):
        profiler.do_bench()


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_assert_close(kind):
    def close(left, right, **keywords):
        try:
            testing.assert_close(kind(left), kind(right), **keywords)
        except AssertionError:
            return False
        return True

    nan, inf, ones = float("nan"), float("inf"), [1.0] * 99
    assert close([1.005, nan, inf], [1.0, nan, inf]) and close([], [])
    assert not any(close([left], [right]) for left, right in [(1.02, 1.0), (nan, 1.0), (1.0, inf), (inf, -inf)])
    assert not close([nan], [nan], equal_nan=False) and not close([1.0], [[1.0]])
    assert not close([2**62 + 1], [2**62], rtol=0, atol=0)
    assert close([*ones, 5.0], [*ones, 1.0], max_mismatched_ratio=0.01)
    assert not close([*ones, nan], [*ones, 1.0], max_mismatched_ratio=0.01)


def test_libraries_and_dtypes_may_be_mixed_unless_torch_assert_close_is_used():
    testing.assert_close(np.array([1.5], ml_dtypes.bfloat16), torch.tensor([1.5], dtype=torch.bfloat16))
    with pytest.raises(AssertionError, match="the dtype of LHS"):
        testing.torch_assert_close(torch.ones(2), torch.ones(2).half())
    assert testing.torch_assert_close(torch.ones(2), torch.ones(2).half(), check_dtype=False)


def test_requirements_become_skips():
    def skipped(decorator):
        return decorator(type("Tests", (), {})).pytestmark[0].args[0]

    assert not skipped(testing.requires_package("numpy"))
    assert skipped(testing.requires_package("numpy", "no_such_package"))
    assert skipped(testing.requires_cuda_compute_version_ge(99))


@pytest.mark.parametrize(
    ("device", "place"),
    [
        ((1, 0), "cpu"),
        ((2, 1), "cuda:1"),
        ((3, 0), "cpu"),
        ((10, 2), "hip:2"),
        ((12, 1), "musa:1"),
        ((13, 0), "cuda:0"),
    ],
)
def test_a_call_runs_where_its_tensors_are(device, place):
    assert place_of([3, SimpleNamespace(__dlpack_device__=lambda: device)], Device("cpu")) == place
    assert place_of([3], Device("hip", 1)) == "hip:1"


def test_another_vendors_gpu_is_waited_for(spend, monkeypatch):
    queued = []
    musa = SimpleNamespace(is_available=lambda: True, synchronize=lambda index: (spend(sum(queued)), queued.clear()))
    monkeypatch.setattr(torch, "musa", musa, raising=False)
    taken = do_bench(lambda: queued.append(2), 1, 10, device="musa:0", setup=lambda: queued.append(5))
    assert taken == pytest.approx(2)
