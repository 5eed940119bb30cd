"""Sharded training that loses ranks."""

import itertools
import math
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from distributed.cluster import Cluster
from distributed.stand_in_nccl import prepare
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import smalti.distributed as elastic
from smalti.distributed.sharded import commits, protect, restoring
from smalti.distributed.sharded.snapshot import Capture

own = SimpleNamespace()  # what a rank keeps between the functions that it runs
# The second has the CPU take the GPU's way
on_each_path = pytest.mark.parametrize("path", ["cpu", "queued", pytest.param("cuda", marks=pytest.mark.gpu)])


def build(mesh=None, has_own_state=False):
    """Its shards are uneven, and some are empty. Two weights are tied. Dropout and batch norm differ between ranks."""
    torch.manual_seed(0)
    extra = [nn.BatchNorm1d(7), nn.Dropout(0.2)] * has_own_state
    model = nn.Sequential(nn.Linear(7, 7), *extra, nn.Tanh(), nn.Linear(7, 7), inner := nn.Linear(7, 2))
    model[-2].weight = model[0].weight
    for part in (inner, model) if mesh else ():
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def learn(step, model, optimizer, scheduler, mesh=None):
    inputs = torch.randn(24, 7, generator=torch.Generator().manual_seed(step))
    if mesh:
        inputs = inputs.chunk(mesh.size())[mesh.get_local_rank()].to(mesh.device_type)
    (model(inputs) - inputs[:, :2].sin()).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()


def start(rank, path, has_own_state=False, **options):
    device = "cuda" if path == "cuda" else "cpu"
    if path != "cpu":
        prepare(rank, device)
    own.training = protect(lambda mesh: build(mesh, has_own_state), device, bucket_bytes=200, **options)


def run_until(_, step):
    """Gives this rank's part of the model."""
    while own.training.step < step:
        own.training.run(lambda *parts: learn(own.training.step, *parts, own.training.mesh))
    return [getattr(each, "_local_tensor", each).tolist() for each in own.training.parts[0].state_dict().values()]


def replace(rank, path, step, **options):
    start(rank, path, **options)
    return run_until(rank, step)


def die_at(_, moment, count):
    """In the call of that function with this number."""
    owner, name = {
        "forward": (nn.Tanh, "forward"),
        "after the optimiser": (torch.optim.lr_scheduler.ExponentialLR, "step"),
        "between buckets": (commits, "swap_buckets"),
        "before the agreement": (Capture, "manifest"),
        "after the agreement": (commits.Committer, "_own_buckets"),
        "restoring": (restoring, "swap_buckets"),
    }[moment]
    original, calls = getattr(owner, name), itertools.count(1)

    def fatal(*arguments):
        return os.kill(os.getpid(), signal.SIGKILL) if next(calls) == count else original(*arguments)

    setattr(owner, name, fatal)


def await_death(process):
    with pytest.raises((EOFError, ConnectionResetError)):
        process.result()


@on_each_path
def test_replacements_end_with_the_bits_of_a_run_with_no_fault(path, hosts="aaa"):
    options = {"has_own_state": True, "wait": math.inf, "offload": hosts == "aab"}
    moments = [("between buckets", 2), ("forward", 1), ("after the agreement", 1), ("before the agreement", 1)]
    moments = {"cpu": moments[1:], "queued": moments[:1]}.get(path, moments)

    def join(rank, step):
        return replace(rank, path, step, **options)

    with Cluster(hosts) as cluster:
        cluster.run(lambda rank: start(rank, path, **options))
        calm = [cluster.run(run_until, 2 * index + 2) for index in range(len(moments))]
        cluster.run(lambda rank: start(rank, path, **options))
        for index, moment in enumerate(moments):
            cluster[victim := index % 3].run(die_at, *moment)
            cluster.start(run_until, step := 2 * index + 2)
            await_death(cluster[victim])
            if moment[0] == "between buckets":  # and so does its first replacement
                (doomed := cluster.joiner(victim)).run(die_at, "restoring", 2)
                await_death(doomed.start(join, step))
            cluster.ranks[victim] = cluster.joiner(victim).start(join, step)
            assert cluster.results() == calm[index]


@pytest.mark.gpu
@pytest.mark.parametrize("hosts", ["abc", "aab"])
def test_the_same_over_nccl_and_with_copies_on_the_host(hosts):
    test_replacements_end_with_the_bits_of_a_run_with_no_fault("cuda", hosts)


def whole_model(_):
    return [each.full_tensor().cpu() for each in own.training.parts[0].parameters()]


@pytest.mark.parametrize("path", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_shrinking_matches_a_fresh_start_and_growing_one_process(path):
    whole = StateDictOptions(full_state_dict=True)

    def save(_):
        global saved
        saved = *get_state_dict(*own.training.parts[:2], options=whole), own.training.parts[2].state_dict()
        elastic.check()  # on a GPU its gathers are only queued

    def start_afresh(rank):
        def load(model, optimizer, scheduler):
            set_state_dict(model, optimizer, model_state_dict=saved[0], optim_state_dict=saved[1], options=whole)
            scheduler.load_state_dict(saved[2])
            return 2

        start(rank, path, initialize=load)

    def run_until_three(rank):
        while not elastic.get_peer_state(None, [3])[0]:
            time.sleep(0.005)
        while own.training.mesh.size() < 3:
            run_until(rank, own.training.step + 1)
        return own.training.step, whole_model(rank)

    def join(rank):
        start(rank, path)
        run_until(rank, own.training.step + 1)
        return own.training.step, whole_model(rank)

    with Cluster("aabb") as cluster:
        cluster.run(start, path)
        cluster.run(run_until, 2)
        cluster.run(save)
        cluster.kill(2, 3)  # a whole host
        shrunk = cluster.run(run_until, 4)
        cluster.run(start_afresh)
        assert cluster.run(run_until, 4) == shrunk
        cluster.ranks[3] = cluster.joiner(3).start(join)
        for rank in 0, 1:
            cluster[rank].start(run_until_three)
        for steps, weights in cluster.results():
            parts = build()
            for step in range(steps):
                learn(step, *parts)
            torch.testing.assert_close(weights, list(parts[0].parameters()), atol=2e-3, rtol=0)


def test_what_state_dicts_leave_out_is_restored():
    def run(rank):
        def build_with_buffers(mesh):
            model, *rest = build(mesh)
            for name, buffer in ("table", torch.full((3,), math.nan)), ("cache", torch.zeros(1)), ("unset", None):
                model[1].register_buffer(name, buffer, persistent=False)
            return model, *rest

        def grow(model, *_):
            model[1].cache, model[1].unset = torch.ones(2), torch.ones(1)
            model[1].register_buffer("new", torch.full((1,), 4.0), persistent=False)
            model[1].eval(), model[0].bias.requires_grad_(False), random.seed(1), np.random.seed(2)

        def look(model, *_):
            draws = random.random(), np.random.rand()
            dist.barrier(training.mesh.get_group())
            assert draws == (random.Random(1).random(), np.random.RandomState(2).rand())
            assert (model[1].training, model[0].bias.requires_grad) == (False, False)
            return {name: each.tolist() for name, each in model[1].named_buffers()}

        training = protect(build_with_buffers, "cpu", initialize=lambda model, *_: model[1].table.fill_(5))
        training.run(grow)
        if rank:
            os.kill(os.getpid(), signal.SIGKILL)
        return training.run(look)

    with Cluster("aa") as cluster:
        cluster.start(run)
        assert cluster[0].result() == {"table": [5, 5, 5], "cache": [1, 1], "unset": [1], "new": [4]}


def test_parameter_groups_that_a_step_has_changed_are_restored():
    def run(rank):
        def build_head(mesh=None):
            model = build(mesh)[0]
            return model, torch.optim.SGD(model[-1].parameters(), lr=0.1, momentum=0.9)

        def take_step(step, model, optimizer, mesh=None):
            if step == 1:
                optimizer.add_param_group({"params": [model[0].weight, model[0].bias], "lr": 0.3})
                optimizer.param_groups[0]["params"].insert(0, model[2].bias)
            if step == 3 and rank and mesh:
                os.kill(os.getpid(), signal.SIGKILL)
            model.zero_grad()
            learn(step, model, optimizer, SimpleNamespace(step=lambda: None), mesh)

        own.training, alone = protect(build_head, "cpu"), build_head()
        for step in range(5):
            own.training.run(lambda *parts: take_step(own.training.step, *parts, own.training.mesh))
            take_step(step, *alone)
        torch.testing.assert_close(whole_model(rank), list(alone[0].parameters()))
        own.training.run(lambda _, optimizer: optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))}))
        with pytest.raises(ZeroDivisionError):
            own.training.run(lambda *_: 1 / 0)
        with pytest.raises(elastic.UsageError, match="must be in a model that build returns"):
            own.training.run(lambda *_: None)

    with Cluster("aa") as cluster:
        cluster.start(run)
        cluster[0].result()


def test_a_loss_ends_a_receive_from_a_live_rank():
    def run(rank):
        def pass_on(*_):
            place, group, token = training.mesh.get_local_rank(), training.mesh.get_group(), torch.ones(1)
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if place:
                dist.recv(token, group=group, group_src=place - 1)
            if place < group.size() - 1:
                dist.send(2 * token, group=group, group_dst=place + 1)
            return token.item()

        training = protect(build, "cpu")
        return training.run(pass_on)

    with Cluster("aaa", seconds=1000) as cluster:
        cluster.start(run)
        del cluster.ranks[0]
        assert cluster.results() == [1, 2]


def test_a_recovery_does_not_hide_the_failure_of_a_call_between_steps():
    def run(rank):
        dist.all_reduce(torch.ones(1), group=own.training.mesh.get_group())
        with pytest.raises(elastic.RankFailure):
            own.training.run(lambda *_: None)
        return own.training.run(lambda *_: own.training.mesh.size())

    with Cluster("aa") as cluster:
        cluster.run(start, "queued")
        cluster.kill(1)
        assert cluster.run(run) == [1]


def test_losing_more_than_the_copies_cover_raises_on_all_survivors():
    def run(rank):
        for _ in range(2):
            with pytest.raises(elastic.StateLost, match="shards of rank 0 after step 2 are gone"):
                run_until(rank, 3)
        return own.training.parts, own.training.step

    with Cluster("aaaaaa") as cluster:
        cluster.run(lambda rank: start(rank, "cpu", copies=2))
        cluster.run(run_until, 1)
        cluster.kill(4, 5)
        cluster.run(run_until, 2)
        cluster.kill(0, 1, 2)
        assert cluster.run(run) == [((), 2)]


def test_mistakes_are_raised_and_not_tried_again():
    def run(rank):
        def elsewhere(_):
            return build(init_device_mesh("cpu", (2,)))

        for arguments, keywords, problem in [
            ((lambda mesh: build(mesh)[0], "cpu"), {}, "must return a tuple"),
            ((lambda mesh: (*build(mesh), 3), "cpu"), {}, "lacks state_dict"),
            ((elsewhere, "cpu"), {}, "the mesh that `build` is given"),
            ((build()[0], build()[1]), {}, "takes a function|device must be"),
            ((build, "cpu"), {"copies": 0}, "at least 1"),
            ((build, "cpu"), {"bucket_bytes": 0}, "at least 1"),
            ((build, "cpu"), {"wait": math.nan}, "number of seconds"),
        ]:
            with pytest.raises(elastic.UsageError, match=problem):
                protect(*arguments, **keywords)
        start(rank, "cpu")
        with pytest.raises(elastic.CollectiveMismatch):
            own.training.run(lambda *_: dist.all_reduce(torch.ones(1 + rank)))
        before = run_until(rank, 0)
        with pytest.raises(ZeroDivisionError):
            own.training.run(lambda *parts: learn(0, *parts, own.training.mesh) or 1 / 0)
        with pytest.raises(elastic.UsageError, match="partial sums"):
            own.training.run(lambda model, *_: model.register_buffer("norm", model[0].weight.detach().sum()))
        assert own.training.run(lambda *_: run_until(rank, 0)) == before
        return own.training.step

    with Cluster("aa") as cluster:
        assert cluster.run(run) == [1, 1]


def test_copies_go_to_other_hosts_and_spread_evenly():
    draw = random.Random(0)
    for _ in range(300):
        hosts, copies = draw.choices("abcd", k=draw.randint(1, 9)), draw.randint(1, 3)
        for rank, keepers in enumerate(commits.place_copies(hosts, copies)):
            assert len({rank, *keepers}) == min(copies + 1, len(hosts))
            assert len({hosts[each] for each in (rank, *keepers)}) == min(copies + 1, len(set(hosts)))
    for count, width in itertools.product(range(1, 7), range(2, 9)):
        keepers = commits.place_copies([host for host in "abcdef"[:count] for _ in range(width)], 1)
        assert set(Counter(itertools.chain(*keepers)).values()) == {1}


def test_the_example(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    __import__("sharded_training").main(size=2, kills=1)
    assert "the same bits" in capsys.readouterr().out
