"""Ways in which a wrong kernel could win a search, or be recalled. The largest `chunk` is always the fastest."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import smalti
import smalti.language as T
from smalti.autotuner import AutotuneError, set_autotune_inputs

pytestmark = [
    pytest.mark.usefixtures("own_cache", "clock"),
    pytest.mark.filterwarnings("ignore::smalti.autotuner.AutotuneWarning"),
]


def numbers(*shape, scale=1.0):
    return (scale * np.random.default_rng(0).uniform(1, 2, shape)).astype("float32")


def winner(function, chunks, *arguments, inputs=None, **settings):
    supply = inputs or (lambda parameters: [numbers(*parameter.shape) for parameter in parameters])
    settings = {"supply_prog": supply, "rep": 1, "warmup": 0} | settings
    function = function if hasattr(function, "compile") else smalti.jit(out_idx=[-1], target="interpret")(function)
    return smalti.autotune(configs={"chunk": chunks}, **settings)(function).tune(*arguments).config["chunk"]


def doubling(size, cleared, chunk, dtype="float32"):
    """Right only where `chunk` divides `size`. The rest is zero if `cleared`, else unwritten."""

    @T.prim_func
    def double(values: T.Tensor((size,), "float32"), out: T.Tensor((size,), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(size):
                if i < size // chunk * chunk:
                    out[i] = values[i] * 2
                elif cleared:
                    out[i] = 0

    return double


@pytest.mark.parametrize("settings", [{}, {"atol": 1e-2, "rtol": 1e-2}, {"ref_prog": None}])
@pytest.mark.parametrize("scale", [1e-4, 1e-20])
def test_small_results_are_checked(scale, settings):
    settings = {"ref_prog": lambda values: 2 * values} | settings
    assert winner(doubling, [128, 4, 8, 24], 64, True, inputs=lambda _: [numbers(64, scale=scale)], **settings) == 8


@pytest.mark.parametrize("reference", [None, lambda values: 2 * values])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_wrong_tail_of_under_one_percent_loses(reference, dtype):
    def build(chunk):
        return doubling(1001, True, chunk, dtype)

    assert winner(build, [7, 11, 100], inputs=lambda _: [numbers(1001, scale=9).round()], ref_prog=reference) == 11


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(("cleared", "chunks"), [(True, [128, 256, 512, 4]), (False, [16, 32, 4])])
def test_a_majority_that_does_less_work_loses(cleared, chunks, dtype):
    assert winner(lambda chunk: doubling(36, cleared, chunk, dtype), chunks) == 4


def test_many_different_wrong_results_do_not_crowd_out_the_right_one():
    assert winner(doubling, [31, 32, 33, 34, 35, 36, 2, 3], 60, True) == 3


def test_a_tie_is_an_error():
    with pytest.raises(AutotuneError, match="no result has a majority"):
        winner(doubling, [32, 4], 60, True)


def row_sums(workspace, chunk):
    """Split `chunk` ways, which is right only where that divides 12."""
    rows, steps = 16 if workspace == "largest" else chunk, 12 // chunk

    @T.macro
    def body(values, parts, out):
        with T.Kernel(chunk, threads=32) as split:
            for i in T.Parallel(8):
                parts[split, i] = sum(values[i, split * steps + step] for step in range(steps))
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                out[i] = sum(parts[split, i] for split in range(chunk))

    @T.prim_func
    def allocating(values: T.Tensor((8, 12)), out: T.Tensor((8,))):
        body(values, T.alloc_global((rows, 8), "float32"), out)

    @T.prim_func
    def taking(parts: T.Tensor((rows, 8)), values: T.Tensor((8, 12)), out: T.Tensor((8,))):
        body(values, parts, out)

    return allocating if workspace == "allocated" else taking


@pytest.mark.parametrize(
    ("workspace", "out_idx"),
    [("allocated", [-1]), ("passed", [-1]), ("largest", [-1]), ("passed", [0, 2]), ("passed", [])],
)
def test_workspaces_do_not_split_the_vote(workspace, out_idx):
    function = smalti.jit(out_idx=out_idx, target="interpret")(row_sums)
    assert winner(function, [8, 1, 2, 4, 16], workspace, supply_prog=None) == 4


def test_a_reference_need_not_return_a_workspace():
    function = smalti.jit(target="interpret")(row_sums)
    assert winner(function, [2, 8], "passed", ref_prog=lambda parts, values, out: values.sum(1)) == 2


def counting(chunk):
    @T.prim_func
    def count(counts: T.Tensor((8,)), out: T.Tensor((8,))):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                out[i] = counts[i]
                if chunk < 8:
                    counts[i] += 1

    return count


def count_in_place(counts):
    counts += 1
    return counts - 1


@pytest.mark.parametrize(
    ("reference", "chunks"), [(None, [8, 1, 2]), (lambda x: x, [8, 1, 2]), (count_in_place, [8, 2])]
)
def test_an_input_that_is_updated_is_checked_beside_the_output(reference, chunks):
    assert winner(counting, chunks, ref_prog=reference) == 2


@pytest.mark.parametrize("reference", [None, lambda values, out: 2 * values])
@pytest.mark.parametrize("values", [np.zeros(36, "float32"), numbers(36)])
def test_a_first_call_on_zeros_or_on_the_answer_hides_nothing(values, reference):
    @smalti.autotune(configs={"chunk": [16, 2, 4]}, ref_prog=reference, rep=1, warmup=0)
    @smalti.jit(target="interpret")
    def double(values: T.Tensor((36,)), out: T.Tensor((36,)), chunk):
        with T.Kernel(36 // chunk, threads=32) as block:
            for i in T.Parallel(chunk):
                out[block * chunk + i] = 2 * values[block * chunk + i]

    double(values, 2 * values)
    double(numbers(36), out := np.zeros(36, "float32"))
    assert np.array_equal(out, 2 * numbers(36))


@pytest.mark.parametrize("reference", [None, lambda values: 2 * values])
def test_a_manual_check_may_return_false(reference):
    def check(actual, expected):
        return (actual[0] > 0).all()

    assert winner(doubling, [4, 32], 60, True, ref_prog=reference, manual_check_prog=check) == 4


def test_a_record_follows_what_the_reference_and_the_manual_check_read(clock):
    read = {"length": 32, "strict": False}

    def reference(values):
        return 2 * values * (np.arange(60) < read["length"])

    def check(actual, expected):
        assert not read["strict"] or np.array_equal(actual[0], expected[0])

    def winners():
        clock.clear()
        by_hand = winner(doubling, [4, 32], 60, True, ref_prog=lambda values: 2 * values, manual_check_prog=check)
        return winner(doubling, [4, 32], 60, True, ref_prog=reference), by_hand, bool(clock)

    assert [winners(), winners()] == [(32, 32, True), (32, 32, False)]
    read.update(length=60, strict=True)
    assert [winners(), winners()] == [(4, 4, True), (4, 4, False)]


@pytest.mark.parametrize("loose", [{"skip_check": True}, {"max_mismatched_ratio": 0.5}, {"rtol": 2}])
def test_a_record_of_a_looser_check_is_not_recalled(loose):
    assert winner(doubling, [2, 4, 32], 60, True, **loose) == 32
    assert winner(doubling, [2, 4, 32], 60, True) == 4


@pytest.mark.parametrize("reference", [None, lambda values: 2 * values])
def test_a_record_follows_the_supplied_inputs(reference):
    def search(length):
        return winner(doubling, [2, 4, 32], 60, True, inputs=lambda _: [padded(length)], ref_prog=reference)

    assert [search(32), search(60)] == [32, 4]


def padded(length):
    return numbers(60) * (np.arange(60) < length)


def test_a_tuned_function_follows_the_captured_inputs():
    tuned = smalti.autotune(configs={"chunk": [2, 4, 32]})(smalti.jit(out_idx=[-1], target="interpret")(doubling))
    for length, chunk in [(32, 32), (60, 4)]:
        with set_autotune_inputs(padded(length)):
            assert tuned(60, True).config == {"chunk": chunk}


def test_random_supplied_inputs_start_no_new_search_and_use_up_no_random_numbers(clock):
    np.random.seed(1)
    for searched in (True, False):
        clock.clear()
        winner(doubling, [2, 4], 60, True, inputs=lambda _: [np.random.rand(60).astype("float32")])
        assert bool(clock) == searched
    assert np.random.rand() == np.random.RandomState(1).rand()


def test_a_record_of_a_vote_follows_every_voter():
    def search(sizes):
        return winner(lambda chunk: doubling(60, True, sizes[chunk]), [1, 2, 3, 4])

    assert search({1: 4, 2: 32, 3: 32, 4: 32}) == 4
    assert search({1: 4, 2: 4, 3: 4, 4: 32}) == 3


@pytest.mark.parametrize("ignored", [(), ("unused",)])
def test_a_tuned_function_follows_what_its_kernel_reads(clock, ignored):
    state = SimpleNamespace(size=64)

    @smalti.autotune(configs={"chunk": [2, 4, 32]}, do_not_specialize=ignored)
    @smalti.jit(out_idx=[-1], target="interpret")
    def tuned(unused, chunk):
        return doubling(state.size, True, chunk)

    for state.size, chunk, searched in [(64, 32, True), (60, 4, True), (64, 32, False), (60, 4, False)]:
        clock.clear()
        assert (tuned(0).config, bool(clock)) == ({"chunk": chunk}, searched)


def test_a_tuned_function_follows_what_its_reference_reads_a_few_times():
    state, runs = SimpleNamespace(length=32), []

    def reference(values):
        runs.append(1)
        return 2 * values * (torch.arange(60) < state.length)

    function = smalti.jit(out_idx=[-1], target="interpret")(doubling)
    tuned = smalti.autotune(configs={"chunk": [4, 32]}, ref_prog=reference, rep=1, warmup=0)(function)
    assert tuned(60, True).config == {"chunk": 32}
    for state.length in range(60, 70):
        runs.clear()
        assert tuned(60, True).config == {"chunk": 4}
    assert not runs


@pytest.mark.parametrize("has_reference", [False, True])
def test_a_small_update_in_place_is_checked(has_reference):
    @smalti.jit(target="interpret")
    def descend(chunk):
        @T.prim_func
        def step(weights: T.Tensor((64,), "float32"), gradient: T.Tensor((64,), "float32")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(64 // chunk * chunk):
                    weights[i] -= 1e-4 * gradient[i]

        return step

    reference = (lambda weights, gradient: weights - 1e-4 * gradient) if has_reference else None
    assert winner(descend, [4, 8, 24], ref_prog=reference) == 8


@pytest.mark.parametrize("reference", [None, lambda labels: np.bincount(labels).astype("int32")])
def test_counts_of_integers_are_exact(reference):
    def histogram(chunk):
        @T.prim_func
        def count(labels: T.Tensor((301,), "int32"), out: T.Tensor((200,), "int32")):
            with T.Kernel(1, threads=1):
                for i in T.serial(200):
                    out[i] = 0
                for i in T.serial(301 // chunk * chunk):
                    out[labels[i]] += 1

        return count

    labels = np.arange(301, dtype="int32") % 200
    assert winner(histogram, [1, 7, 100], inputs=lambda _: [labels], ref_prog=reference) != 100


def test_flags_that_are_never_written_lose():
    def build(chunk):
        return doubling(64, False, chunk, "bool")

    assert winner(build, [8, 24], ref_prog=lambda values: values != 0) == 8


def test_a_workspace_may_have_the_shape_of_the_result():
    @smalti.jit(target="interpret")
    def staged(chunk):
        @T.prim_func
        def double(values: T.Tensor((64,)), scratch: T.Tensor((64,)), out: T.Tensor((64,))):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(64):
                    scratch[i] = values[i] * chunk
            with T.Kernel(1, threads=32):
                for i in T.Parallel(64 // chunk * chunk):
                    out[i] = scratch[i] * (2 / chunk)

        return double

    assert winner(staged, [4, 8, 24], ref_prog=lambda values, scratch, out: 2 * values) == 8


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_vote_is_taken_again_when_only_the_losers_programs_change(is_argument):
    class Limit:
        size = 8

    outer = Limit()

    @smalti.jit(target="interpret")
    def head(values, limit, chunk):
        values: T.Tensor((16,), "float32")
        out = T.empty((16,), "float32")
        end = limit.size if is_argument else outer.size
        with T.Kernel(1):
            for i in T.Parallel(16):
                out[i] = T.if_then_else(i < end // chunk * chunk, values[i], 0)
        return out

    tuned, values, limit = smalti.autotune(configs={"chunk": [1, 2, 8]})(head), numbers(16), Limit()
    for size in (8, 10):
        (limit if is_argument else outer).size = size
        assert np.count_nonzero(tuned(values, limit)) == size


@pytest.mark.parametrize("reference", [None, lambda weights, gradient: 0.9 * weights - 1e-4 * gradient])
def test_a_small_update_out_of_place_is_checked(reference):
    def descend(chunk):
        @T.prim_func
        def step(weights: T.Tensor((64,)), gradient: T.Tensor((64,)), out: T.Tensor((64,))):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(64):
                    out[i] = 0.9 * weights[i] - T.if_then_else(i < 64 // chunk * chunk, 1e-4 * gradient[i], 0)

        return step

    assert winner(descend, [4, 8, 24], inputs=lambda _: list(numbers(2, 64)), ref_prog=reference) == 8


def spoiling(shape, axis, chunk):
    """A copy. Unless `chunk` divides the length of `axis`, 1e-4 is added to the last line across it."""

    @T.prim_func
    def copy(values: T.Tensor(shape), out: T.Tensor(shape)):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(*shape):
                out[i, j] = values[i, j] + T.if_then_else((i, j)[axis] >= shape[axis] // chunk * chunk, 1e-4, 0)

    return copy


@pytest.mark.parametrize("reference", [None, np.copy])
@pytest.mark.parametrize(("axis", "scale"), [(0, 1e-5), (1, 1e-5), (0, 0)])
def test_a_line_of_tiny_values_or_zeros_is_checked(axis, scale, reference):
    values = numbers(129, 16)
    values[-1] *= scale
    values = np.ascontiguousarray(np.moveaxis(values, 0, axis))
    arguments = values.shape, axis
    assert winner(spoiling, [1, 3, 128], *arguments, inputs=lambda _: [values], ref_prog=reference) == 3


def test_a_line_that_no_config_gets_exactly_is_taken_for_rounding_error(clock):
    values = numbers(129, 16)
    values[-1] = 0
    for is_searched in (True, False):
        clock.clear()
        assert winner(spoiling, [2, 128], values.shape, 0, inputs=lambda _: [values], ref_prog=np.copy) == 128
        assert bool(clock) == is_searched


def test_other_values_of_a_scalar_are_checked():
    def reference(values, count):
        return values * (np.arange(32) < count)

    def prefix(chunk):
        @T.prim_func
        def keep(values: T.Tensor((32,)), count: T.int32, out: T.Tensor((32,))):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(32):
                    out[i] = T.if_then_else(i < count // chunk * chunk, values[i], 0)

        return keep

    assert winner(prefix, [1, 8], inputs=lambda _: [numbers(32), 16], ref_prog=reference) == 1
