"""The kernels of the GPU collectives, as they are lowered for GPUs: simulated on several ranks, printed and bundled."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import smalti
from smalti.distributed import UsageError, save_kernels
from smalti.distributed.gpu import kernels, layout
from smalti.distributed.gpu.layout import TILE_BYTES
from smalti.simulate import run_together

RANKS, ROOM = 3, 3
COUNT = 2 * TILE_BYTES // 4 + 5
POISON = 77


@functools.cache
def kernel(name):
    return kernels.build(name, "simulate/sm_90a")


def aligned(*shape, dtype):
    memory = np.zeros(np.prod(shape) * np.dtype(dtype).itemsize + 16, np.uint8)
    start = -memory.ctypes.data % 16
    return memory[start : start + len(memory) - 16].view(dtype).reshape(shape)


class Board:
    """The rounds of an all_reduce in which the ranks share the work."""

    def __init__(self, kind, gone=(), patience=1 << 40):
        self.kind = kind
        self.stacked = aligned(RANKS, layout.BUFFERS * ROOM, TILE_BYTES, dtype=np.uint8)
        self.flags = aligned(RANKS, 1 + layout.BUFFERS, dtype=np.int64)
        self.words = [aligned(layout.WORDS, dtype=np.int64) for _ in range(RANKS)]
        self.pages = [aligned(layout.PAGE_WORDS, dtype=np.int64) for _ in range(RANKS)]
        self.alarms = [aligned(1, dtype=np.int64) for _ in range(RANKS)]
        for rank, (words, page) in enumerate(zip(self.words, self.pages, strict=True)):
            words[[layout.RANK, layout.MASK, layout.SPAN, layout.PATIENCE]] = rank, 0b111, RANKS, patience
            page[layout.GONE] = sum(1 << each for each in gone)

    def gate(self, rank, kind, digest=64, number=0):
        kernel("gate")(self.flags, self.words[rank], self.pages[rank], self.alarms[rank], digest, 0, kind, number, 0)

    def begin(self, rank, seed=0, digest=64):
        source = aligned(COUNT, dtype=np.float32)
        source[:] = values(rank, seed)
        row = np.lib.stride_tricks.as_strided(source.view(np.uint8), (1, source.nbytes), (16, 1))
        kernel("stage")(row, self.stacked, self.words[rank], ROOM, 0, 0, 0, ROOM)
        self.gate(rank, self.kind, digest)

    def all_reduce(self, rank, seed=0, digest=64):
        self.begin(rank, seed, digest)
        return self.finish(rank)

    def finish(self, rank):
        operands, target = (self.stacked.view(np.float32), self.words[rank], ROOM), aligned(COUNT, dtype=np.float32)
        target[:] = POISON
        kernel("reduce_share.float32.sum")(*operands, ROOM, 0)
        self.gate(rank, layout.OPTIONAL)
        kernel("gather_shares.float32.sum")(target, *operands, 0)
        return target

    def run(self, *hosts):
        hosts = [host and functools.partial(host, rank) for rank, host in enumerate(hosts)]
        return run_together(hosts, shared=[self.stacked, self.flags])


def values(rank, seed):
    return np.random.default_rng([rank, seed]).integers(-99, 99, COUNT)


def test_calls_in_a_row_reuse_the_buffers_without_a_race():
    board = Board(layout.STRICT)
    for results in board.run(*[lambda rank: [board.all_reduce(rank, seed) for seed in range(3)]] * RANKS):
        assert_array_equal(results, [sum(values(rank, seed) for rank in range(RANKS)) for seed in range(3)])


def test_a_rank_that_never_arrives_is_left_out():
    board = Board(layout.TOLERANT, gone=[1])
    first, _, last = board.run(board.all_reduce, None, board.all_reduce)
    assert_array_equal([first, last], [values(0, 0) + values(2, 0)] * 2)


def test_a_rank_that_dies_between_the_rounds_still_counts():
    board = Board(layout.STRICT)
    board.run(*[board.begin] * RANKS)
    for page in board.pages:
        page[layout.GONE] = 0b010
    first, _, last = board.run(board.finish, None, board.finish)
    assert_array_equal([first, last], [sum(values(rank, 0) for rank in range(RANKS))] * 2)


@pytest.mark.parametrize(
    ("setting", "status"),
    [({"gone": [1]}, layout.LOST), ({"patience": 64}, layout.LATE), ({}, layout.DIFFERENT)],
)
def test_a_failed_call_writes_nothing_on_any_rank(setting, status):
    board = Board(layout.STRICT, **setting)
    odd = None if setting else functools.partial(board.all_reduce, digest=128)
    first, _, last = board.run(board.all_reduce, odd, board.all_reduce)
    assert_array_equal([first, last], POISON)
    assert [board.words[rank][layout.STATUS] for rank in (0, 2)] == [status] * 2


@pytest.mark.parametrize("counts", [(1, 5, 3), (1, 1, 1), (2, 2, 1)])
def test_ranks_with_fewer_rounds_leap_to_the_last(counts):
    """Each rank sends itself a part of `counts[rank]` rounds, and then all make a call that reuses the buffers."""
    board = Board(layout.STRICT)
    table = aligned(RANKS, layout.BUFFERS, 2 * layout.MOST_RANKS, dtype=np.int64)

    def host(rank):
        words, row = board.words[rank], [0] * layout.SIZES_A_LAUNCH
        row[2 * rank : 2 * rank + 2] = [10 * counts[rank]] * 2
        kernel("declare")(table, words, 0, *row)
        board.gate(rank, layout.STRICT)
        kernel("measure")(table, words, board.pages[rank], 10)
        for _ in range(1, counts[rank]):
            board.gate(rank, layout.OPTIONAL, number=layout.FURTHER)
        board.gate(rank, layout.STRICT, number=layout.CLOSING)
        return words[layout.ROUND].item(), board.all_reduce(rank)

    hosts = [functools.partial(host, rank) for rank in range(RANKS)]
    for rounds, result in run_together(hosts, shared=[board.stacked, board.flags, table]):
        assert rounds == max(counts) + (max(counts) > 1)
        assert_array_equal(result, sum(values(rank, 0) for rank in range(RANKS)))


def test_one_rank_s_alarm_fails_the_call_for_all():
    board = Board(layout.TOLERANT)
    board.alarms[1][0] = layout.LATE
    assert_array_equal(board.run(*[board.all_reduce] * RANKS), POISON)
    assert [words[layout.STATUS] for words in board.words] == [layout.LATE * layout.INHERITED] * RANKS
    assert_array_equal(board.alarms, layout.LATE)


@pytest.mark.parametrize("target", ["cuda/sm_80", "hip/gfx942", "musa/mp_31", "maca"])
def test_every_kernel_is_lowered_for_every_vendor(target):
    for name in kernels.names(["bfloat16.sum"]):
        source = smalti.lower(kernels.program(name), target=target)
        assert source.functions
        assert all(function in source.kernel_source for function in source.functions)


def test_a_bundle_spares_the_compiler(tmp_path):
    save_kernels(path := tmp_path / "collectives.smalti", "sm_90a", ["float32.sum"])
    assert sorted(kernels.Kernels(path)) == sorted(kernels.names(["float32.sum"]))
    smalti.save(path, {"gate@0123abcd": kernels.build("compare")}, "sm_90a")
    with pytest.warns(UserWarning, match="another version"):
        assert not kernels.Kernels(path)
    smalti.save(path, {"gate": kernels.build("compare")}, "sm_90a")
    with pytest.raises(UsageError, match="not written by save_kernels"):
        kernels.Kernels(path)
    with pytest.raises(UsageError, match="'float32' is none"):
        save_kernels(path, "sm_90a", ["float32"])
