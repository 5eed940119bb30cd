"""The process group that torch.distributed sees. It only turns torch's arguments into calls."""

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from smalti.distributed import calls
from smalti.distributed.errors import Evicted, UsageError
from smalti.distributed.job import Job
from smalti.distributed.operands import check
from smalti.distributed.options import Options
from smalti.distributed.sequencer import Sequencer
from smalti.distributed.transfers import Transfer, lost
from smalti.distributed.work import Batch, Work

if TYPE_CHECKING:
    from smalti.distributed.gpu.port import Port

BACKEND = "smalti"
T = TypeVar("T")
AnyGroup = dist.ProcessGroup | None  # None is the default group
_ZERO = timedelta(0)
_Base: Any = dist.ProcessGroup  # its overloads in torch's stubs describe the C++ bindings, not what torch calls


def _one(items: list[T]) -> T:
    if len(items) != 1:
        raise UsageError(f"a call takes one tensor on each rank, not {len(items)}")
    return items[0]


def _op(opts: Any) -> dist.ReduceOp:
    op: dist.ReduceOp = opts.reduceOp if opts else dist.ReduceOp(dist.ReduceOp.SUM)
    return op


class Group(_Base):  # type: ignore[misc]
    def __init__(self, job: Job, sequencer: Sequencer, seconds: float) -> None:
        self.job, self.sequencer, self.seconds = job, sequencer, seconds
        self.own_rank = sequencer.rank_of(job.node.me)
        self.state: tuple[Callable[[], Any], Callable[[Any], object]] | None = None
        self.port: Port | None = None  # from the first call on a GPU
        self._name = self._description = ""
        self._batch: list[Work] | None = None
        super().__init__(self.own_rank, self.getSize())

    # What C++ asks

    def getSize(self) -> int:
        return self.sequencer.roster.size

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # Its life

    def set_timeout(self, timeout: timedelta) -> None:
        self.seconds = timeout.total_seconds()
        if self.port:
            self.port.seconds = self.seconds

    def shutdown(self) -> None:
        if self.port:
            self.port.close()
            self.port = None
        self.sequencer.close(wait=True)
        self.job.sequencers.pop(self.sequencer.name, None)
        if self.sequencer is self.job.world:
            self.job.devices.synchronize()
            self.job.close("this process group was destroyed")

    def abort(self) -> None:
        """A call in flight cannot be taken back, so this leaves the whole job."""
        self.job.close("this process group was aborted")

    # Collectives

    def _submit(self, call: calls.Call, opts: Any) -> Work:
        seconds = opts.timeout.total_seconds() if opts and opts.timeout > _ZERO else self.seconds
        on_gpu = call.outputs and self.job.devices.is_queued(call.outputs[0])
        runner = self.port_on(call.outputs[0].device) if on_gpu else self.sequencer
        work = runner.submit(call, seconds, not opts or opts.asyncOp)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def port_on(self, device: torch.device) -> "Port":
        self.port = self.port or self.job.devices.new_port(self.sequencer, device, self.seconds)
        if self.port.device != device:
            raise UsageError(f"this rank uses {self.port.device} in this group, and cannot use {device} as well")
        return self.port

    def check(self, agreed_only: bool = False) -> bool:
        return self.port.check(agreed_only) if self.port else False

    def _place(self) -> tuple[int, int]:
        return self.own_rank, self.getSize()

    def barrier(self, opts: Any = None) -> Work:
        """An error that only this rank may have is raised afterwards, so that the others are not left waiting."""
        if not self.check(agreed_only=True):
            return self._submit(calls.barrier(), opts)
        try:
            (work := self._submit(calls.barrier(), opts)).wait()
        finally:
            self.check()
        return work

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._submit(calls.all_reduce(_one(tensors), _op(opts)), opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._submit(calls.coalesced([calls.all_reduce(tensor, _op(opts)) for tensor in tensors]), opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        return self._submit(calls.reduce(_one(tensors), _op(opts), opts.rootRank, *self._place()), opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._submit(calls.broadcast(_one(tensors), opts.rootRank if opts else 0, *self._place()), opts)

    def allgather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> Work:
        return self._submit(calls.all_gather(_one(outputs), _one(tensors), *self._place()), opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None) -> Work:
        if any(len(row) != len(tensors) for row in outputs):
            raise UsageError(f"the list of outputs for each rank must have {len(tensors)} tensors, as the input has")
        columns = [[row[index] for row in outputs] for index in range(len(tensors))]
        each = [calls.all_gather(*pair, *self._place()) for pair in zip(columns, tensors, strict=True)]
        return self._submit(calls.coalesced(each), opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        size, active = self.getSize(), self.sequencer.active_ranks()
        each = [calls.all_gather_single(*pair, size, active) for pair in zip(outputs, tensors, strict=True)]
        return self._submit(calls.coalesced(each), opts)

    def reduce_scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any = None) -> Work:
        return self._submit(calls.reduce_scatter(_one(outputs), _one(tensors), _op(opts), *self._place()), opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        op, size = _op(opts), self.getSize()
        each = [calls.reduce_scatter_single(*pair, op, size) for pair in zip(outputs, tensors, strict=True)]
        return self._submit(calls.coalesced(each), opts)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        rows = _one(outputs) if outputs else []
        return self._submit(calls.gather(rows, _one(tensors), opts.rootRank, *self._place()), opts)

    def scatter(self, outputs: list[Tensor], tensors: list[list[Tensor]], opts: Any) -> Work:
        rows = _one(tensors) if tensors else []
        return self._submit(calls.scatter(_one(outputs), rows, opts.rootRank, *self._place()), opts)

    def alltoall(self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None) -> Work:
        return self._submit(calls.all_to_all(outputs, tensors, self.getSize()), opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, receives: list[int], sends: list[int], opts: Any = None
    ) -> Work:
        return self._submit(calls.all_to_all_single(output, tensor, receives, sends, self.getSize()), opts)

    # The names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, _: object) -> None:
        self._batch = []
        if self.port:
            self.port.channels.drop_batch()

    def _end_coalescing(self, _: object) -> Work:
        works, self._batch = self._batch or [], None
        if self.port:
            self.port.channels.release()
        return Batch(works)

    # Send and receive

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        return self._transfer(_one(tensors), peer, int(tag), sends=True)

    def recv(self, tensors: list[Tensor], peer: int | None, tag: int) -> Work:
        return self._transfer(_one(tensors), peer, int(tag), sends=False)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _transfer(self, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Work:
        check(tensor, written=not sends)
        if peer is not None and not 0 <= peer < self.getSize():
            raise UsageError(f"there is no rank {peer} in a group of {self.getSize()}")
        if self.sequencer.dismissed or self.sequencer.roster.generation < 0:
            raise Evicted(f"rank {self.own_rank} is not active: call join_group before it sends or receives")
        if not self.job.devices.is_queued(tensor):
            work = self._transfer_on_host(tensor, peer, tag, sends)
        elif peer is None:
            raise UsageError("a receive on a GPU must name its source, since it is queued before any send is known")
        else:
            channels = self.port_on(tensor.device).channels
            work = channels.add(tensor, peer, sends, tag, self.seconds, is_held=self._batch is not None)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _transfer_on_host(self, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Work:
        sequencer, mailbox = self.sequencer, self.job.mailbox
        wanted = set(range(self.getSize())) - {self.own_rank} if peer is None else {peer}
        peers = {member: rank for rank, member in sequencer.members_by_rank().items() if rank in wanted}
        if not peers:
            raise lost(sorted(wanted))
        transfer = Transfer(mailbox, tensor, peers, self.seconds)
        transfer.strict, transfer.sender = sequencer.raises, self.own_rank if sends else -1
        (mailbox.send if sends else mailbox.receive)(sequencer.name, tag, transfer)
        return transfer


def create_group(given: Any, options: object) -> Group:
    """What torch calls for `init_process_group` and `new_group`."""
    if options is not None and not isinstance(options, Options):
        raise UsageError(f"pg_options must be smalti.distributed.Options, not {type(options).__name__}")
    seconds = given.timeout.total_seconds()
    world = dist.group.WORLD
    if isinstance(world, Group):
        on_failure = options.on_failure if options else world.job.node.rules.on_failure
        ranks = tuple(given.global_ranks_in_group)
        return Group(world.job, world.job.new_sequencer(ranks, on_failure), seconds)
    # Under another backend's world, each group is a job of its own.
    job = Job(given.store, given.group_rank, given.group_size, options or Options(), seconds)
    return Group(job, job.world, seconds)


def find_group(group: AnyGroup) -> Group:
    found = dist.group.WORLD if group is None else group
    if not isinstance(found, Group):
        problem = "call init_process_group first" if found is None else "this rank is in no such group"
        raise UsageError(f'this takes a process group of the "{BACKEND}" backend: {problem}')
    return found
