"""The transport of ranks on several hosts: one NCCL communicator, for as long as all its members last.

A step is that of `data.network`, with kernels in the host's place. The ranks compare digests, NCCL moves the data into
stand-ins, and each rank tells its host that it holds the result and then votes. With all the votes the step stands.

While a view is being replaced the wire is frozen: nobody votes, and each host reports what its device holds. If the
next view has all the members, and none has asked for an end, they carry on. Otherwise the wire has ended, and the
view's cut says which steps stand. Only then is NCCL aborted, so nothing that it leaves half done is taken for a result.
"""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from smalti.distributed.calls import Attempt
from smalti.distributed.control.messages import Member, View
from smalti.distributed.control.node import Interrupted
from smalti.distributed.data.plane import Reduction
from smalti.distributed.gpu import layout, nccl
from smalti.distributed.gpu.kernels import REDUCTIONS
from smalti.distributed.gpu.layout import TILE_BYTES
from smalti.distributed.gpu.transport import (
    Fault,
    Place,
    QueuedAttempt,
    Transport,
    digest_of,
    flat,
    mask_of,
    stored_type,
)

_WATCH_SECONDS = 0.02
_SETTLING_SECONDS = 60.0  # beyond the timeout, for the view that ends the wire


class Wire(Transport):
    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.load("begin", "compare", "hold", "decide", "deliver")
        self._nccl: nccl.Communicator | None = None
        self._name = ""
        self._wish = 0  # why this rank wants an end, as a status
        self._lost: list[int] = []

    def start(self, attempt: Attempt, members: dict[int, Member], rank: int) -> None:
        assert attempt.lease
        self.members, self._ranks, self._index = members, sorted(members), sorted(members).index(rank)
        self._votes = torch.zeros(len(members), dtype=torch.int64, device=self.device)
        self._sizes = torch.zeros(len(members), 1, 2 * layout.MOST_RANKS, dtype=torch.int64, device=self.device)
        self.write({layout.RANK: self._index, layout.MASK: mask_of(range(len(members)))})
        name = attempt.share([0] * nccl.ID_WORDS if self._index else nccl.new_id())[self._ranks[0]]
        self._nccl = nccl.Communicator(self.device, name, len(members), self._index)
        while self._nccl.is_busy() and not attempt.lease.closed and time.monotonic() < attempt.deadline:
            time.sleep(0.002)
        if self._nccl.problem or self._nccl.is_busy():
            raise Interrupted(self._nccl.problem)
        with self.node.changed:  # if the barrier is passed, no freeze has come before this
            self._name = f"{attempt.lease.key} wire {attempt.lease.view}.{attempt.sequence}"
        attempt.barrier()
        self.seconds = attempt.deadline - time.monotonic()
        self.node.start_thread("wire", self._watch)
        self._nccl.prepare(self._votes)

    def set_timeout(self, seconds: float) -> None:
        super().set_timeout(seconds)
        self.words[layout.PATIENCE].add_(self.polls(_SETTLING_SECONDS))

    def fault(self, words: Sequence[int]) -> Fault:
        found = super().fault(words)
        if found.status == layout.DIFFERENT and found.unfit:
            return found._replace(unfit=[*(self._ranks[index] for index in found.unfit[:2]), *found.unfit[2:]])
        return found._replace(ranks=found.ranks or self._lost) if found.status == layout.LOST else found

    def close(self) -> None:
        with self.node.changed:
            self._end(0, layout.HALTED)
        self.write({layout.STATUS: layout.HALTED, layout.SKIPPED: 0})

    def break_off(self) -> None:
        super().break_off()
        assert self._nccl
        self._nccl.problem = self._nccl.problem or "a call was cut short"

    def freeze(self) -> dict[str, int]:
        if not self._name or self.has_ended:
            return {}
        self.page[layout.STATE] = layout.FROZEN
        with self.node.changed:  # a fence: the device sees the freeze, or this sees what it holds
            return {self._name: int(self.page[layout.HELD]), f"{self._name} wish": -self._wish}

    def install(self, view: View | None) -> None:
        if not self._name or self.has_ended:
            return
        if view is None:
            self._end(0, layout.OUT)
            return
        self._lost = [rank for rank, member in self.members.items() if member not in view.members]
        if cause := layout.LOST if self._lost else -view.cuts.get(f"{self._name} wish", 0):
            self._end(view.cuts.get(self._name, 0), cause)
        else:
            self.page[layout.STATE] = layout.OPEN

    @property
    def has_ended(self) -> bool:
        return bool(self.page[layout.STATE] == layout.ENDED)

    def _end(self, cut: int, cause: int) -> None:
        if not self.has_ended:
            self.page[layout.CUT], self.page[layout.CAUSE] = cut, cause
            self.page[layout.STATE] = layout.ENDED
            if self._nccl:
                self._nccl.abort()

    def _watch(self) -> None:
        """NCCL's kernels wait for ever, so the bound on them is kept here."""
        assert self._nccl
        finished, since = -1, 0.0
        while not self.has_ended:
            time.sleep(_WATCH_SECONDS)
            is_busy = self._nccl.is_busy() or self.page[layout.BEGUN] > self.page[layout.FINISHED]
            if not is_busy or finished != self.page[layout.FINISHED]:
                finished, since = int(self.page[layout.FINISHED]), time.monotonic()
            differs = self.page[layout.DIFFERS] and not self._nccl.problem
            is_late = self._nccl.problem or time.monotonic() > since + self.seconds
            if wish := layout.DIFFERENT if differs else layout.LATE if is_late else 0:
                with self.node.changed:
                    self._wish = wish
                    if self.node.view and not self.has_ended:
                        self.node.refresh(self.node.view.number)

    # The steps

    def gather(self, stamp: QueuedAttempt, source: Tensor, targets: Sequence[Tensor]) -> None:
        self.exchange(stamp, [source] * len(targets), targets)

    def exchange(self, stamp: QueuedAttempt, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        results = [stamp.stand_in(flat(target)) for target in targets]
        for rank, result in zip(stamp.ranks, results, strict=True):
            if rank not in self.members:
                result.zero_()
        self._step(stamp, lambda: self._swap(self._of_members(stamp, sources), self._of_members(stamp, results)))

    def reduce_scatter(
        self, stamp: QueuedAttempt, sources: Sequence[Tensor], target: Tensor, reduction: Reduction
    ) -> None:
        result = stamp.stand_in(flat(target))
        self._step(stamp, lambda: self._reduce(self._of_members(stamp, sources), result, reduction))

    def all_reduce(self, stamp: QueuedAttempt, source: Tensor, target: Tensor, reduction: Reduction) -> None:
        source, result, dtype = flat(source), stamp.stand_in(flat(target)), stored_type(reduction)
        count, is_sum = len(self.members), REDUCTIONS[reduction.kernel].endswith(".sum")
        width = -(-source.nbytes // (count * TILE_BYTES)) * TILE_BYTES

        def parts(whole: Tensor) -> list[Tensor]:
            return [whole[index * width : (index + 1) * width] for index in range(count)]

        def move() -> None:
            assert self._nccl
            if is_sum and reduction.regroupable and dtype in nccl.TYPES and source.nbytes:
                self._nccl.sum(source.view(dtype), result.view(dtype))
                if reduction.average:
                    result.view(dtype).div_(torch.full((), count, dtype=dtype, device=self.device))
            else:
                results = parts(result)
                self._reduce(parts(source), results[self._index], reduction)
                self._swap([results[self._index]] * count, results)

        self._step(stamp, move)

    def _of_members(self, stamp: QueuedAttempt, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [flat(tensors[stamp.ranks.index(rank)]) for rank in self._ranks]

    def _swap(self, sources: list[Tensor], targets: list[Tensor]) -> None:
        assert self._nccl
        sends, receives = dict(enumerate(sources)), dict(enumerate(targets))
        source, target = sends.pop(self._index), receives.pop(self._index)
        if 0 < target.nbytes == source.nbytes and target is not source:  # sizes that differ fail the step
            target.copy_(source)
        self._nccl.transfer(sends, receives)

    def _reduce(self, sources: list[Tensor], target: Tensor, reduction: Reduction) -> None:
        shape, dtype = (len(sources), -(-target.nbytes // TILE_BYTES), TILE_BYTES), stored_type(reduction)
        terms = torch.empty(shape, dtype=torch.uint8, device=self.device)
        self._swap(sources, [term.view(-1)[: target.nbytes] for term in terms])
        if target.nbytes:
            kernel = self.kernels[f"reduce.{REDUCTIONS[reduction.kernel]}"]
            kernel(target.view(dtype), terms.view(dtype), self.words, 0, 0, int(reduction.average))

    def _step(self, stamp: QueuedAttempt, move: Callable[[], None]) -> None:
        assert self._nccl
        operands = self._votes, self.words, self.page_on_device
        stamp.steps += 1
        with self._nccl.step():
            self.kernels["begin"](*operands, self.alarm, digest_of(stamp.label))
            self._nccl.all_gather(self._votes)
            self.kernels["compare"](*operands)
            if stamp.sizes:
                self.declare(self._sizes, [size for rank in self._ranks for size in stamp.sizes[rank]])
                self._nccl.all_gather(self._sizes)
                self.kernels["measure"](self._sizes, self.words, self.page_on_device, 0)
                self.kernels["compare"](*operands)
            move()
            self.kernels["hold"](*operands, int(not self._nccl.problem))
            self._nccl.all_gather(self._votes)
            self.kernels["decide"](*operands, self.alarm, mask_of(self.members), stamp.needs, stamp.sequence)
