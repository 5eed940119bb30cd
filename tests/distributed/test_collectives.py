"""Healthy groups: every call against plain torch, and what bad calls get."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from distributed.cluster import Cluster
from distributed.trials import NAMES, REDUCTIONS, Trial

import smalti.distributed as elastic


@pytest.mark.parametrize("strided", [False, True])
def test_every_collective_at_every_size(cluster, strided):
    def run(_):
        for seed, count in enumerate([0, 1, 64, 1000, 65536, 200_001]):  # the last takes several rounds
            for name in NAMES:
                assert Trial(name, count, seed, strided=strided).start().finish() == [0, 1, 2]

    cluster.run(run)


def test_every_reduction_of_every_type(cluster):
    def run(_):
        floats = torch.float16, torch.bfloat16, torch.float32, torch.float64
        for dtype in (*floats, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64):
            for op in REDUCTIONS:
                Trial("all_reduce", 1037, dtype=dtype, op=op).start().finish()
                Trial("reduce_scatter", 33, dtype=dtype, op=op).start().finish()

    cluster.run(run)


def test_parts_so_large_that_two_connections_share_them(cluster):
    cluster.run(lambda _: Trial("broadcast", 1_100_001).start().finish())


def test_bits_booleans_and_complex_numbers(cluster):
    def run(rank):
        def reduced(value, op):
            tensor = torch.tensor(value)
            dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
            return tensor.tolist()

        bits = [reduced([0b1101, 0b0111, 0b0101][rank], op) for op in ("BAND", "BOR", "BXOR")]
        booleans = [reduced([rank == 1, True, False], op) for op in ("SUM", "PRODUCT")]
        return bits, booleans, reduced(rank + 2j, "SUM"), str(reduced(float("nan") if rank == 1 else 1.0, "MAX"))

    expected = [0b0101, 0b1111, 0b1111], [[True, True, False], [False, True, False]], 3 + 6j, "nan"
    assert cluster.run(run) == [expected] * 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_summed_in_float32_and_rounded_once(cluster, dtype):
    def run(rank):
        every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        rows = [every[torch.randperm(2**16, generator=torch.Generator().manual_seed(seed))] for seed in range(3)]
        expected = (rows[0].float() + rows[1].float() + rows[2].float()).to(dtype)
        dist.all_reduce(rows[rank])
        torch.testing.assert_close(rows[rank], expected, rtol=0, atol=0, equal_nan=True)

    cluster.run(run)


def test_sparse_tensors_are_summed(cluster):
    def run(rank):
        rows = [torch.randint(-3, 4, (5, 4, 2), generator=torch.Generator().manual_seed(each)) for each in range(3)]
        rows[1].zero_()
        dist.all_reduce(tensor := rows[rank].to_sparse(2))
        assert torch.equal(tensor.to_dense(), sum(rows))

    cluster.run(run)


def test_all_ranks_get_the_same_bits(cluster):
    def run(rank):
        tensor = torch.randn(100_003, generator=torch.Generator().manual_seed(rank))
        dist.all_reduce(tensor)
        return tensor.numpy().tobytes()

    assert len(set(cluster.run(run))) == 1


def test_an_asynchronous_call_returns_before_the_others_make_theirs(cluster):
    def begin(rank):
        global pending
        pending = [Trial(name, 100, seed).start() for seed, name in enumerate(NAMES)]
        return [trial.work.is_completed() for trial in pending]

    def end(_):
        return [trial.finish() for trial in reversed(pending)]

    assert not any(cluster[1].run(begin))
    cluster[0].run(begin)
    cluster[2].run(begin)
    assert cluster.run(end) == [[[0, 1, 2]] * len(NAMES)] * 3


def test_sub_groups_run_beside_each_other(cluster):
    def run(rank):
        groups = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 2], [0, 1], [2])]
        own = [group for group in groups if group != dist.GroupMember.NON_GROUP_MEMBER]
        trials = [Trial(name, 50, group=group).start() for group in (own[::-1] if rank else own) for name in NAMES]
        for trial in trials:
            trial.finish()
        for group in own:
            dist.destroy_process_group(group)

    cluster.run(run)


def test_objects_and_coalesced_calls(cluster):
    def run(rank):
        found, tensors = [None] * 3, [torch.full((size,), rank + 1.0) for size in (1, 70_000)]
        dist.all_gather_object(found, {"rank": "x" * rank})
        with dist._coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor)
        return found, [tensor.unique().tolist() for tensor in tensors]

    assert cluster.run(run) == [([{"rank": "x" * rank} for rank in range(3)], [[6], [6]])] * 3


@pytest.mark.parametrize("count", [0, 5, 300_000])
def test_sends_are_matched_by_tag_and_then_in_order(cluster, count):
    def run(rank):
        def message(sender, number):
            return torch.arange(count) * (number + 1) + sender

        left, right, tags = (rank - 1) % 3, (rank + 1) % 3, [7, 3, 7]
        sends = [dist.isend(message(rank, number), right, tag=tag) for number, tag in enumerate(tags)]
        for number in (1, 0, 2):
            columns = torch.full((count, 2), -1)
            dist.recv(columns[:, 1], left, tag=tags[number])
            assert torch.equal(columns, torch.stack([torch.full((count,), -1), message(left, number)], 1))
        for send in sends:
            send.wait()

    cluster.run(run)


def test_batched_sends_and_any_source(cluster):
    def run(rank):
        inbox = torch.zeros(3, 5000)
        ops = [dist.P2POp(dist.isend, torch.full((5000,), 10.0 * rank + peer), peer) for peer in range(3)]
        for work in dist.batch_isend_irecv(ops + [dist.P2POp(dist.irecv, inbox[peer], peer) for peer in range(3)]):
            work.wait()
        assert inbox.unique(dim=1).flatten().tolist() == [rank, 10 + rank, 20 + rank]
        word = torch.tensor([rank])
        return dist.send(word, 0) if rank else sorted((dist.recv(word), word.item()) for _ in range(2))

    assert cluster.run(run)[0] == [(1, 1), (2, 2)]


@pytest.mark.parametrize(
    ("odd", "shown"),
    [
        ({"count": 5}, "all_reduce(float32[5], SUM)"),
        ({"count": 500_000}, "all_reduce(float32[500000], SUM)"),
        ({"dtype": torch.int32}, "all_reduce(int32[4], SUM)"),
        ({"op": "MAX"}, "all_reduce(float32[4], MAX)"),
        ({"name": "broadcast"}, "broadcast from rank 0 (float32[4])"),
    ],
)
def test_different_calls_show_both_sides_to_all(cluster, odd, shown):
    def run(rank):
        trial = Trial(**{"name": "all_reduce", "count": 4} | (odd if rank == 1 else {})).start()
        with pytest.raises(elastic.CollectiveMismatch) as error:
            trial.finish()
        trial.assert_untouched()
        Trial("all_reduce", 4).start().finish()
        return str(error.value)

    for message in cluster.run(run):
        assert f"rank 1: {shown}" in message
        assert "ranks 0, 2: all_reduce(float32[4], SUM)" in message


def test_sizes_that_do_not_fit_between_two_ranks(cluster):
    def run(rank):
        sends = [1, 2 if rank == 0 else 1, 1]
        with pytest.raises(elastic.CollectiveMismatch, match="rank 0 sends 2 elements to rank 1, which expects 1"):
            dist.all_to_all_single(torch.zeros(3), torch.ones(sum(sends)), [1, 1, 1], sends)
        if rank < 2:
            with pytest.raises(elastic.CollectiveMismatch, match="sends 3 elements of float32, but the receiver"):
                dist.recv(torch.zeros(4), 0) if rank else dist.send(torch.zeros(3), 1)

    cluster.run(run)


def test_a_call_that_cannot_be_right_is_refused_at_once(cluster):
    def run(_):
        for call, problem in [
            (lambda: dist.all_reduce(torch.ones(2), dist.ReduceOp.BAND), "BAND is not defined on torch.float32"),
            (lambda: dist.all_reduce(torch.ones(1).expand(3)), "share one place in memory"),
            (lambda: dist.broadcast(torch.ones(2).to_sparse(), 0), "sparse ones only in all_reduce"),
            (lambda: dist.all_reduce(torch.ones(2, device="meta")), "on meta"),
            (lambda: dist.all_gather([torch.ones(2)], torch.ones(2)), "each of the group's 3 ranks"),
            (lambda: dist.broadcast(torch.ones(2), 3), "no rank 3"),
            (lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4)), "cannot be split among 3"),
            (lambda: elastic.deactivate_ranks(None, [9]), "room for ranks 0 to 2"),
        ]:
            with pytest.raises(elastic.UsageError, match=problem):
                call()

    cluster[0].run(run)
    cluster.run(lambda _: dist.barrier())


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_call_that_times_out_fails_for_the_late_rank_too(hosts):
    def late_call(_):
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        start, trial = time.monotonic(), Trial("all_reduce", 4).start()
        dist.group.WORLD.set_timeout(timedelta(seconds=60))
        with pytest.raises(elastic.CollectiveTimeout):
            trial.finish()
        trial.assert_untouched()
        return time.monotonic() - start

    with Cluster(hosts) as cluster:
        assert cluster[0].run(late_call) > 0.1
        cluster[1].run(late_call)
        assert cluster.run(lambda _: Trial("all_reduce", 4, 1).start().finish()) == [[0, 1]] * 2
