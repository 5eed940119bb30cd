"""Every collective on seeded data, with the answer that plain torch gives for whichever ranks took part."""

import torch
import torch.distributed as dist

from smalti.distributed import contributors

POISON = 77
REDUCTIONS = {
    "SUM": lambda rows: rows.sum(0),
    "AVG": lambda rows: rows.mean(0) if rows.is_floating_point() else rows.sum(0).div(len(rows), rounding_mode="trunc"),
    "PRODUCT": lambda rows: rows.prod(0),
    "MIN": lambda rows: rows.amin(0),
    "MAX": lambda rows: rows.amax(0),
}


class Trial:
    """One call. Each method makes it, and returns its work and the right outputs as a function of the contributors."""

    def __init__(self, name, count, seed=0, dtype=torch.float32, op="SUM", device="cpu", strided=False, group=None):
        self.name, self.count, self.seed, self.dtype, self.op = name, count, seed, dtype, op
        self.device, self.strided, self.group = device, strided, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.root = seed % self.size
        self.outputs, self._buffers = [], []

    def start(self):
        self.work, self._answer = getattr(self, self.name)()
        return self

    def finish(self):
        """Returns the contributors."""
        ranks = contributors(self.work)
        for output, expected in zip(self.outputs, self._answer(ranks), strict=True):
            assert torch.equal(output.cpu(), expected.to(self.dtype)), (self.name, self.count, output, expected)
        for whole, before in self._buffers:
            assert not self.strided or torch.equal(whole[:, 1], before[:, 1]), "a neighbouring column has changed"
        return ranks

    def assert_untouched(self):
        assert all(torch.equal(whole, before) for whole, before in self._buffers), f"a failed {self.name} has written"

    def values(self, rank, part=0, count=None):
        generator = torch.Generator().manual_seed(hash((self.seed, rank, part)) % 2**63)
        low = -3 if self.dtype.is_signed else 0
        return torch.randint(low, 4, (self.count if count is None else count,), generator=generator).to(self.dtype)

    def _input(self, values):
        whole = torch.stack([values, torch.full_like(values, POISON)][: 1 + self.strided], 1).to(self.device)
        self._buffers.append((whole, whole.clone()))
        return whole[:, 0]

    def _output(self, values):
        self.outputs.append(self._input(values))
        return self.outputs[-1]

    def _blank(self, count=None):
        return self._output(torch.full((self.count if count is None else count,), POISON).to(self.dtype))

    def _parts(self):
        return [self.values(self.rank, part) for part in range(self.size)]

    def _reduced(self, ranks, part=0):
        rows = torch.stack([self.values(rank, part) for rank in ranks])
        return REDUCTIONS[self.op](rows.double() if self.dtype.is_floating_point else rows.long())

    def _from_each(self, ranks, part=0):
        return [self.values(rank, part) * (rank in ranks) for rank in range(self.size)]

    def _call(self, function, *arguments, **more):
        return function(*arguments, group=self.group, async_op=True, **more)

    def _reduce(self, function, *arguments, **more):
        return self._call(function, *arguments, op=getattr(dist.ReduceOp, self.op), **more)

    def barrier(self):
        return self._call(dist.barrier), lambda _: []

    def all_reduce(self):
        return self._reduce(dist.all_reduce, self._output(self.values(self.rank))), lambda ranks: [self._reduced(ranks)]

    def reduce(self):
        work = self._reduce(dist.reduce, self._output(self.values(self.rank)), group_dst=self.root)
        return work, lambda ranks: [self._reduced(ranks) if self.rank == self.root else self.values(self.rank)]

    def broadcast(self):
        work = self._call(dist.broadcast, self._output(self.values(self.rank)), group_src=self.root)
        return work, lambda _: [self.values(self.root)]

    def all_gather(self):
        outputs = [self._blank() for _ in range(self.size)]
        return self._call(dist.all_gather, outputs, self._input(self.values(self.rank))), self._from_each

    def all_gather_into_tensor(self):
        operands = self._blank(self.size * self.count), self._input(self.values(self.rank))
        function = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        return self._call(function, *operands), lambda ranks: [torch.cat(self._from_each(ranks))]

    def reduce_scatter(self):
        work = self._reduce(dist.reduce_scatter, self._blank(), list(map(self._input, self._parts())))
        return work, lambda ranks: [self._reduced(ranks, self.rank)]

    def _share(self, rank):
        return self.count * ((rank + self.seed) % 3) // 2

    def uneven_all_gather(self):
        outputs = [self._blank(self._share(rank)) for rank in range(self.size)]
        work = self._call(dist.all_gather, outputs, self._input(self.values(self.rank)[: self._share(self.rank)]))
        return work, lambda ranks: [row[: self._share(rank)] for rank, row in enumerate(self._from_each(ranks))]

    def uneven_reduce_scatter(self):
        inputs = [self._input(part[: self._share(rank)]) for rank, part in enumerate(self._parts())]
        work = self._reduce(dist.reduce_scatter, self._blank(self._share(self.rank)), inputs)
        return work, lambda ranks: [self._reduced(ranks, self.rank)[: self._share(self.rank)]]

    def reduce_scatter_tensor(self):
        function = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        work = self._reduce(function, self._blank(), self._input(torch.cat(self._parts())))
        return work, lambda ranks: [self._reduced(ranks, self.rank)]

    def gather(self):
        outputs = [self._blank() for _ in range(self.size)] if self.rank == self.root else None
        work = self._call(dist.gather, self._input(self.values(self.rank)), outputs, group_dst=self.root)
        return work, lambda ranks: self._from_each(ranks) if outputs else []

    def scatter(self):
        inputs = list(map(self._input, self._parts())) if self.rank == self.root else None
        work = self._call(dist.scatter, self._blank(), inputs, group_src=self.root)
        return work, lambda _: [self.values(self.root, self.rank)]

    def all_to_all(self):
        outputs = [self._blank() for _ in range(self.size)]
        work = self._call(dist.all_to_all, outputs, list(map(self._input, self._parts())))
        return work, lambda ranks: self._from_each(ranks, self.rank)

    def all_to_all_single(self):
        operands = self._blank(self.size * self.count), self._input(torch.cat(self._parts()))
        return self._call(dist.all_to_all_single, *operands), lambda ranks: [
            torch.cat(self._from_each(ranks, self.rank))
        ]

    def uneven_all_to_all(self):
        def count(sender, receiver):
            return self.count * ((2 * sender + receiver + self.seed) % 3) // 2

        sends = [self.values(self.rank, peer, count(self.rank, peer)) for peer in range(self.size)]
        receives = [self.values(peer, self.rank, count(peer, self.rank)) for peer in range(self.size)]
        splits = [list(map(len, parts)) for parts in (receives, sends)]
        work = self._call(dist.all_to_all_single, self._blank(sum(splits[0])), self._input(torch.cat(sends)), *splits)
        return work, lambda ranks: [torch.cat([part * (peer in ranks) for peer, part in enumerate(receives)])]


NAMES = [
    *("barrier", "all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce_scatter"),
    *("reduce_scatter_tensor", "gather", "scatter", "all_to_all", "uneven_all_to_all"),
    *("all_to_all_single", "uneven_all_gather", "uneven_reduce_scatter"),
]
