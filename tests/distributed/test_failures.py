"""Ranks that die, stall, leave and join. Several of these are faults that users of other libraries have reported."""

import ctypes
import os
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist
from distributed import network
from distributed.cluster import SECRET, Cluster
from distributed.soak import KINDS, soak
from distributed.trials import NAMES, Trial

import smalti.distributed as elastic
from smalti.distributed.data import sockets

on_one_host_and_several = pytest.mark.parametrize("hosts", ["aaa", "abc"])


def total(_, seed=0):
    return Trial("all_reduce", 100_000, seed).start().finish()


def accept(failure):
    assert elastic.deactivate_ranks(failure.group, failure.ranks)


def join(_):
    elastic.join_group()


def admit(_, rank):
    while not elastic.get_peer_state(None, [rank])[0]:
        time.sleep(0.005)
    return elastic.recover_ranks(None, [rank])


def readmit(cluster, process):
    process.start(join)
    assert all(cluster.run(admit, process.rank))
    process.result()
    cluster.ranks[process.rank] = process


@on_one_host_and_several
@pytest.mark.parametrize("victim", [0, 2])
def test_all_survivors_raise_on_the_same_call_and_can_retry(hosts, victim):
    def run(_):
        for seed in range(10**6):
            trial = Trial("all_reduce", 300_000, seed).start()
            try:
                trial.finish()
            except elastic.RankFailure as failure:
                trial.assert_untouched()
                assert f"lost rank {victim}" in str(failure)
                with pytest.raises(
                    elastic.RankFailure, match=rf"deactivate_ranks\(group, \[{victim}\]\).*average_hook"
                ):
                    total(_)
                accept(failure)
                return seed, failure.ranks, total(_), elastic.get_active_ranks().tolist(), elastic.get_current_epoch()
        return None

    with Cluster(hosts) as cluster:
        cluster.run(total)
        cluster.start(run)
        time.sleep(0.05)
        cluster.kill(victim)
        first, second = cluster.results()
    assert first == second
    assert first[1:] == ((victim,), sorted(cluster.ranks), [int(rank != victim) for rank in range(3)], 1)


@pytest.mark.parametrize("lane", [0, 1])
def test_a_large_call_is_made_again_if_one_of_its_two_connections_breaks(lane):
    def run(rank):
        transfer = sockets.transfer

        def break_once(sends, *rest):
            if sends[0][-1] > 4 << 20:
                sockets.transfer = transfer
                with socket.socket(fileno=os.dup(sends[0][lane])) as connection:
                    connection.shutdown(socket.SHUT_RDWR)
            return transfer(sends, *rest)

        if rank:
            sockets.transfer = break_once
        return Trial("all_reduce", 1_100_001).start().finish(), sockets.transfer is transfer

    with Cluster("ab") as cluster:
        assert cluster.run(run) == [([0, 1], True)] * 2


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_every_collective_goes_on_without_a_dead_rank(hosts):
    def run(_):
        for name in NAMES:
            trial = Trial(name, 70_000, op="AVG").start()
            if name == "all_gather_into_tensor":  # FSDP would take the gap for a shard
                with pytest.raises(elastic.RankFailure, match="rank 1 is not active"):
                    trial.finish()
            else:
                assert trial.finish() == [0, 2]
        trial = Trial("broadcast", 9, seed=1).start()
        with pytest.raises(elastic.RankFailure, match="it is the root"):
            trial.finish()
        trial.assert_untouched()

    with Cluster(hosts, on_failure="continue") as cluster:
        cluster.run(total)
        cluster.kill(1)
        cluster.run(run)


def test_a_replacement_makes_good_its_own_rank_s_loss_and_no_other():
    def lost(_):
        with pytest.raises(elastic.RankFailure) as failure:
            total(_)
        return failure.value.ranks

    with Cluster("aaaa") as cluster:
        cluster.kill(1, 2)
        while cluster.run(lost) != [(1, 2)] * 2:  # the deaths may be found one by one
            cluster.run(lambda _: dist.group.WORLD.sequencer.settle(b"", lambda attempt: attempt.barrier(), 60))
        readmit(cluster, cluster.joiner(1))
        assert cluster.run(lost) == [(2,)] * 3
        readmit(cluster, cluster.joiner(2))
        assert cluster.run(total) == [[0, 1, 2, 3]] * 4


@on_one_host_and_several
def test_a_transfer_fails_only_if_its_own_peer_dies(hosts):
    def run(rank):
        tensor = torch.full((100_000,), rank)
        with pytest.raises(elastic.RankFailure, match="lost rank 1"):
            dist.recv(tensor, 1) if rank else dist.send(tensor, 1)
        assert tensor.eq(rank).all()
        dist.recv(tensor, 0) if rank else dist.send(tensor, 2)
        return tensor.unique().tolist()

    with Cluster(hosts) as cluster:
        cluster[0].start(run)
        cluster[2].start(run)
        cluster.kill(1)
        assert cluster.results() == [[0], [0]]


@on_one_host_and_several
def test_a_paused_rank_is_evicted_and_learns_it(hosts):
    def wake(_):
        with pytest.raises(elastic.Evicted, match="rank 1 was evicted"):
            total(_)

    with Cluster(hosts, on_failure="continue", heartbeat_timeout=1.5) as cluster:
        cluster.run(total)
        sleeper = cluster.ranks.pop(1)
        sleeper.signal(signal.SIGSTOP)
        assert cluster.run(total) == [[0, 2]] * 2
        sleeper.signal(signal.SIGCONT)
        sleeper.run(wake)


def test_a_rank_that_holds_the_gil_is_not_evicted():
    seconds = int(os.environ.get("SMALTI_TEST_GIL_SECONDS", 4))

    def run(rank):
        if rank == 0:
            ctypes.PyDLL(None).sleep(seconds)
        return total(rank)

    with Cluster("aab", seconds=100, heartbeat_timeout=1.5) as cluster:
        assert cluster.run(run) == [[0, 1, 2]] * 3


@pytest.mark.parametrize(
    ("hosts", "victims", "options", "goes_on"),
    [
        ("aaa", [0, 1], {}, True),  # the deaths are proved
        ("ab", [1], {}, True),  # half, with the lowest rank
        ("ab", [0], {}, False),
        ("ab", [0], {"min_ranks": 1}, True),
        ("aaa", [1, 2], {"min_ranks": 2}, False),
    ],
)
def test_what_makes_a_quorum(hosts, victims, options, goes_on):
    def run(rank):
        try:
            while total(rank) != [rank]:
                pass
        except elastic.QuorumLost as error:
            return str(error)

    with Cluster(hosts, on_failure="continue", heartbeat_timeout=1.5, **options) as cluster:
        cluster.kill(*victims)
        (problem,) = cluster.run(run)
    assert problem is None if goes_on else "no quorum" in problem


@on_one_host_and_several
def test_nothing_of_a_deactivated_rank_is_summed_and_it_can_come_back(hosts):
    def refused(_):
        with pytest.raises(elastic.Evicted, match="was deactivated"):
            total(_)

    with Cluster(hosts) as cluster:
        cluster.run(total)
        changes = cluster.run(lambda _: elastic.deactivate_ranks(None, [1]))
        assert changes == [elastic.Change("applied", 1, (1,))] * 3
        resting = cluster.ranks.pop(1)
        assert cluster.run(total, 1) == [[0, 2]] * 2
        resting.run(refused)
        readmit(cluster, resting)
        assert cluster.run(total, 2) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_a_job_grows_only_when_it_activates_the_joiner(hosts):
    def both_ways(rank):
        tensor = torch.full((9000,), rank)
        if rank != 1:
            sent = dist.isend(tensor.clone(), 2 - rank)
            dist.recv(tensor, 2 - rank)
            sent.wait()
        return dist.get_world_size(), tensor.unique().item()

    with Cluster(hosts, size=2) as cluster:
        joiner = cluster.joiner(2)
        assert cluster.run(total) == [[0, 1]] * 2
        assert joiner.run(total) == [2]
        changes = cluster.run(lambda _: elastic.activate_ranks(None, [2, 3]))
        assert changes == [elastic.Change("rejected", 0, reject_reason="not in join_group: ranks 2, 3")] * 2
        readmit(cluster, joiner)
        assert cluster.run(total) == [[0, 1, 2]] * 3
        assert cluster.run(both_ways) == [(3, 2), (3, 1), (3, 0)]


@pytest.mark.parametrize("hosts", ["aaaa", "abcd"])
def test_rank_0_is_replaced_and_gets_the_state_though_the_first_donor_dies(hosts):
    def register(rank):
        def save():
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return {"step": 12, "weights": torch.arange(300_000), "from": rank}

        global loaded
        loaded = []
        elastic.register_state(save, loaded.append)

    with Cluster(hosts, on_failure="continue") as cluster:
        cluster.run(register)
        cluster.kill(0)
        cluster.run(total)
        joiner = cluster.joiner(0)
        joiner.run(register)
        cluster.ranks.pop(1).start(admit, 0)
        readmit(cluster, joiner)
        (state,) = joiner.run(lambda _: loaded)
        assert (state["step"], state["from"]) == (12, 2)
        assert torch.equal(state["weights"], torch.arange(300_000))
        assert cluster.run(total) == [[0, 2, 3]] * 3


@on_one_host_and_several
def test_a_peer_exits_before_the_first_call_of_a_sub_group(hosts):
    def make(_):
        global pair
        pair = dist.new_group([1, 2])

    def call(_):
        with pytest.raises(elastic.RankFailure) as failure:
            Trial("all_reduce", 4, group=pair).start().finish()
        accept(failure.value)
        return failure.value.ranks, Trial("all_reduce", 4, group=pair).start().finish()

    with Cluster(hosts) as cluster:
        cluster.run(make)
        cluster[1].start(call)
        cluster.kill(2)
        assert cluster[1].result() == ((1,), [0])


def test_an_extension_finds_the_job_through_its_store_and_joins_a_sub_group():
    def enter(rank, file):
        options = elastic.Options(is_extension=True, secret=SECRET, host_id="a", address="127.0.0.1")
        dist.init_process_group("smalti", store=dist.FileStore(file, -1), rank=rank, world_size=3, pg_options=options)

    def make(_):
        global pair
        pair = dist.new_group([1, 2], pg_options=elastic.Options(on_failure="continue"))

    def use(rank):
        if rank == 2:
            elastic.join_group(pair)
        else:
            assert Trial("all_reduce", 4, group=pair).start().finish() == [0]
            while not elastic.activate_ranks(pair, [1]):
                time.sleep(0.005)
        return Trial("all_reduce", 4, group=pair).start().finish()

    with Cluster("aaa") as cluster:
        cluster.run(make)
        cluster.kill(2)
        joiner = cluster.spawn(2)
        joiner.run(enter, cluster.store)
        joiner.run(make)
        readmit(cluster, joiner)
        assert [each.result() for each in [cluster[rank].start(use) for rank in (1, 2)]] == [[0, 1]] * 2
        assert cluster.run(total) == [[0, 1, 2]] * 3


@pytest.mark.parametrize(("hosts", "on_failure"), [("aaaaa", "raise"), ("aabbc", "continue")])
def test_random_faults(hosts, on_failure):
    apart = len(set(hosts)) > 1 and network.is_available()
    kinds = sorted({*KINDS, *["partition"] * apart})
    run = soak(hosts, kinds, 10, 3, on_failure, apart, heartbeat_timeout=1.5)
    assert len(run.outcomes) > 20
    most = 1 + 2 * (len(hosts) - 1)  # the group's, and one for each peer and direction
    assert min(usage[2] for usage in run.usage[-3:]) <= most, "segments of old views are still mapped"
