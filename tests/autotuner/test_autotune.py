"""The search, on the interpreter with a clock that the test sets; then in its child process, with real faults."""

import ctypes
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalti
import smalti.language as T
from smalti.autotuner import AutotuneError, AutoTuner, AutotuneWarning, records, set_autotune_inputs, trials
from smalti.autotuner.worker import TrialFailed, Worker
from smalti.runtime.devices import devices

pytestmark = pytest.mark.usefixtures("own_cache")

RIGHT, WRONG, UNWRITTEN, REFUSED, FAULTING, WILD = range(6)


def doubling(size, chunk=8, flaw=RIGHT, factor=2):
    assert flaw != REFUSED, "this does not fit"

    @T.prim_func
    def double(values: T.Tensor((size,), "float32"), out: T.Tensor((size,), "float32")):
        with T.Kernel(T.ceildiv(size, chunk), threads=32) as block:
            if flaw == FAULTING:
                T.device_assert(values[0] > 1000, "a planted fault")
            if flaw == WILD:
                T.import_source("__device__ void poke() { *(volatile int*)8 = 1; }")
                T.call_extern("void", "poke")
            for i in T.Parallel(chunk):
                if block * chunk + i < size - (flaw == UNWRITTEN):
                    out[block * chunk + i] = values[block * chunk + i] * (factor + (flaw == WRONG))

    return double


def numbers(size):
    return np.random.default_rng(size).integers(1, 99, size).astype("float32")


def supply(parameters):
    return [numbers(*parameter.shape) for parameter in parameters]


def tuned(configs, function=doubling, target="interpret", **settings):
    return smalti.autotune(configs=configs, **{"supply_prog": supply, **settings})(
        smalti.jit(out_idx=[-1], target=target)(function)
    )


def test_the_fastest_config_is_used(clock):
    kernel = tuned({"chunk": [4, 16, 8]})(50)
    assert (kernel.config, kernel.latency) == ({"chunk": 16}, 6.25)
    assert_array_equal(kernel(numbers(50)), 2 * numbers(50))


def test_configs_may_depend_on_the_arguments_and_a_passed_argument_is_fixed(clock):
    function = tuned(lambda size, **_: [{"chunk": size // parts, "factor": 2} for parts in (2, 4)])
    assert function(40).config == {"chunk": 20, "factor": 2}
    assert_array_equal(function(40, factor=5)(numbers(40)), 5 * numbers(40))
    clock.clear()
    assert function(40, chunk=4, factor=3).config is None and not clock


def test_the_winner_is_remembered_for_each_shape_and_program(clock):
    def searches(size, factor=2, chunks=(4, 8)):
        clock.clear()
        kernel = tuned({"chunk": chunks}, lambda size, chunk: doubling(size, chunk, factor=factor))(size)
        assert kernel.config == {"chunk": max(chunks)}
        assert_array_equal(kernel(numbers(size)), factor * numbers(size))
        return bool(clock)

    assert [searches(20), searches(20), searches(24), searches(20)] == [True, False, True, False]
    assert searches(20, factor=3) and searches(20, chunks=(4, 8, 16))


def test_a_change_that_only_the_winner_sees_starts_a_new_search(clock):
    def winner(flaw):
        def build(size, chunk):
            return doubling(size, chunk, flaw if chunk == 16 else RIGHT)

        return tuned({"chunk": [4, 8, 16]}, build)(20).config["chunk"]

    assert [winner(RIGHT), winner(REFUSED)] == [16, 8]


@pytest.mark.parametrize("reference", [None, lambda values: 2 * values])
@pytest.mark.parametrize("flaw", [WRONG, UNWRITTEN, FAULTING])
def test_a_faster_candidate_that_is_wrong_loses(clock, flaw, reference):
    configs = [{"chunk": 256, "flaw": flaw}, {"chunk": 64}, {"chunk": 128}, {"chunk": 512, "flaw": REFUSED}]
    with pytest.warns(AutotuneWarning, match="1 of the configs"):
        result = tuned(configs, ref_prog=reference, rep=1, warmup=0).tune(500)
    assert result.config == {"chunk": 128}
    assert [bool(candidate.problem) for candidate in result.candidates] == [True, False, False, True]
    assert "this does not fit" in result.candidates[3].problem
    assert (result.ref_latency is None) == (reference is None)


def test_a_check_by_hand_and_no_check(clock):
    def check(actual, expected):
        assert_array_equal(actual[0], expected[0])

    configs = [{"chunk": 16, "flaw": WRONG}, {"chunk": 8}]
    with pytest.warns(AutotuneWarning):
        assert tuned(configs, ref_prog=lambda x: 2 * x, manual_check_prog=check, rep=1)(20).config == configs[1]
    assert tuned(configs, skip_check=True)(20).config == configs[0]


def test_with_no_working_config_every_reason_is_given(clock):
    with pytest.raises(AutotuneError, match=r"(?s)this does not fit.*result is wrong"):
        tuned([{"flaw": REFUSED}, {"flaw": WRONG}], ref_prog=lambda values: 2 * values)(20)


def test_inputs_that_the_kernel_changes_are_restored_before_each_run_and_kept():
    @smalti.autotune(configs={"chunk": [4, 8]}, warmup=1, rep=5)
    @smalti.jit(target="interpret")
    def count_up(counts: T.Tensor((16,), "int32"), chunk):
        with T.Kernel(16 // chunk, threads=32) as block:
            for i in T.Parallel(chunk):
                T.device_assert(counts[block * chunk + i] == 7, "not restored")
                counts[block * chunk + i] += 1

    counts = np.full(16, 7, np.int32)
    count_up(counts)
    assert_array_equal(counts, 8)


def test_captured_inputs_are_used(clock):
    seen = []
    with set_autotune_inputs(np.full(20, 3, np.float32)):
        tuned({"chunk": [4]}, ref_prog=lambda values: seen.append(values[0]) or 2 * values, supply_prog=None, rep=1)(20)
    assert set(seen) == {3}


def test_an_ignored_argument_starts_no_search_and_still_shapes_the_kernel(clock):
    function = tuned({"chunk": [4, 8]}, do_not_specialize=["size"])
    function(20)
    clock.clear()
    assert_array_equal(function(30)(numbers(30)), 2 * numbers(30))
    assert not clock


def test_an_ignored_argument_that_the_configs_have_is_tuned_though_passed(clock):
    function = tuned({"chunk": [4, 8], "factor": [3]}, do_not_specialize=["chunk", "factor"])
    for kernel in (function(20, chunk=2, factor=5), function(20, 2, factor=7)):
        assert kernel.config == {"chunk": 8, "factor": 3}
        assert_array_equal(kernel(numbers(20)), 3 * numbers(20))


def test_the_long_form(clock):
    tuner = AutoTuner.from_kernel(partial(doubling, 20), {"chunk": [4, 8]})
    result = tuner.set_compile_args([-1], target="interpret").set_profile_args(supply_prog=supply).run(warmup=1)
    assert result.config == {"chunk": 8}
    assert_array_equal(result.kernel(numbers(20)), 2 * numbers(20))


def switch_names(count):
    from smalti.schedule import SWITCHES

    return ["smalti." + name.removeprefix("smalti.") for name in SWITCHES][:count]


def test_switches_in_the_configs_reach_the_kernel(clock):
    (name,) = switch_names(1)
    clock.cost = lambda config: 2 - config["pass_configs"][name]
    assert tuned({"chunk": [4], name: [False, True]})(20).options.settings == {name: True}


def test_switches_are_searched_one_by_one_while_it_pays_and_remembered(clock):
    first, second, third = names = switch_names(3)
    gains = {(first, True): 4, (second, False): 2, (third, True): -1}

    def cost(config):
        return 10 + 100 / config["chunk"] - sum(gains.get(pair, 0) for pair in config.get("pass_configs", {}).items())

    clock.cost = cost
    for searched in (True, False):
        clock.clear()
        kernel = tuned({"chunk": [4, 8]}, switches=names)(20)
        assert kernel.config == {"chunk": 8, "pass_configs": {first: True, second: False}}
        assert kernel.options.settings == kernel.config["pass_configs"]
        assert bool(clock) == searched


@pytest.mark.parametrize(
    ("configs", "settings", "message"),
    [
        ([], {}, "one or more dicts"),
        ({"chunck": [1]}, {}, "the configs have chunck"),
        ({name: range(100) for name in "abcdefgh"}, {}, "more than 100000"),
        ({"chunk": [4]}, {"timeout": 0}, "timeout"),
        ({"chunk": [4]}, {"backend": "sundial"}, "backend must be"),
        ({"chunk": [4]}, {"switches": ["warp_drive"]}, "not a schedule switch"),
        ({"chunk": [4]}, {"supply_prog": lambda parameters: []}, "takes 1 inputs"),
    ],
)
def test_a_wrong_setup_is_named(configs, settings, message):
    with pytest.raises(smalti.SmaltiError, match=message):
        tuned(configs, **settings)(20)


@pytest.mark.parametrize("version", range(1, records.VERSION + 1))
def test_every_version_of_the_record_opens_whole(version):
    """Each file was written by the release that introduced its version, and is never edited."""
    data = Path(__file__).with_name(f"record_version_{version}.json").read_bytes()
    configs = [{"chunk": 4}, {"chunk": 8, "flaw": WRONG}, {"chunk": 8, "flaw": REFUSED}, {"chunk": 16}]
    outcome, fingerprint = records.decode(data, configs)
    assert outcome.config == {"chunk": 16, "pass_configs": {"smalti.multicast": True}}
    assert (outcome.latency, outcome.ref_latency) == pytest.approx((0.822583, 0.001703))
    assert outcome.candidates[2].problem == "AssertionError: this does not fit"
    assert json.loads(records.encode(outcome, configs, fingerprint)) == json.loads(data)
    for other in (data.replace(b'"version": 1', b'"version": 99'), b"[]", b"{}", b"", data[:99]):
        with pytest.raises(ValueError):
            records.decode(other, configs)


def test_a_worker_outlives_errors_crashes_and_hangs():
    worker = Worker(int)
    try:
        for work, timeout, message in [
            (partial(int, "x"), 60, "ValueError"),
            (partial(ctypes.string_at, 8), 60, "crashed"),
            (partial(time.sleep, 60), 0.1, "did not finish in 0.1 s"),
        ]:
            before = worker.call(os.getpid, 60)
            with pytest.raises(TrialFailed, match=message):
                worker.call(work, timeout)
            with pytest.raises(ProcessLookupError):
                os.kill(before, 0)
    finally:
        worker.close()


def test_compiled_candidates_run_in_the_worker_and_equal_ones_once(monkeypatch):
    sent = []
    monkeypatch.setattr(Worker, "call", lambda *given, call=Worker.call: sent.append(given[1].func) or call(*given))

    def build(size, chunk, flaw=RIGHT, unused=0):
        return doubling(size, chunk, flaw)

    configs = [{"chunk": 16, "flaw": FAULTING}, {"chunk": 8}, {"chunk": 8, "unused": 1}]
    with pytest.warns(AutotuneWarning, match="a planted fault"):
        result = tuned(configs, build, "cpu", warmup=0, rep=1).tune(100)
    assert sent == [trials.compare] * 3 + [trials.time]  # the one that works also runs on smaller inputs
    assert result.candidates[1].latency == result.candidates[2].latency > 0
    assert_array_equal(result.kernel(numbers(100)), 2 * numbers(100))


def test_a_progress_bar_is_shown_on_a_terminal_only(clock, monkeypatch, capsys):
    tuned({"chunk": [4]})(20)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    tuned({"chunk": [8]})(20)
    assert "Compiling doubling" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_fault_on_the_gpu_spares_the_run_and_the_callers_context():
    torch = pytest.importorskip("torch")
    values = torch.randn(5000, device="cuda")
    configs = [{"chunk": 256, "flaw": flaw} for flaw in (FAULTING, WILD, UNWRITTEN)] + [{"chunk": 64}, {"chunk": 128}]
    with pytest.warns(AutotuneWarning, match=r"(?s)3 of the configs.*illegal.*differs"):
        kernel = tuned(configs, target=f"cuda/{devices()[0].arch}", supply_prog=None, warmup=1, rep=5)(5000)
    assert kernel.config in configs[3:]
    assert torch.equal(kernel(values), 2 * values)


@pytest.mark.gpu
def test_the_schedule_switches_are_searched_on_the_gpu():
    torch = pytest.importorskip("torch")
    from smalti.examples.matmul import matmul

    function = smalti.autotune(configs={"tile_n": [128, 4096]}, switches=True, ref_prog=torch.matmul, warmup=0, rep=2)
    result = function(matmul).tune(1024, 1024, 1024)
    fitting, too_large, *switched = result.candidates
    assert fitting.latency and too_large.problem and switched and all(one.latency for one in switched)
    left, right = torch.randint(-1, 2, (2, 1024, 1024), device="cuda").bfloat16()
    assert torch.equal(result.kernel(left, right), (left.double() @ right.double()).bfloat16())
