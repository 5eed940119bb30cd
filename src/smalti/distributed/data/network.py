"""The transport of ranks on several hosts: shared memory within each host, and an engine between them.

A step has four parts. The ranks compare their tags, which bring the data along if it is small. They move other data
into scratch memory. Each tells all others that it now holds its result. A rank that has heard that from all writes its
targets. If the view ends first, the next view says whether all survivors hold the result: then they all write it, and
otherwise none does.

Each rank has a delegate on every other host, so that data that a whole host needs crosses the network once.
"""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Protocol

from torch import Tensor

from smalti.distributed._native import combine
from smalti.distributed.control.messages import Member
from smalti.distributed.control.node import Interrupted, Lease
from smalti.distributed.data.scratch import Scratch, round_up
from smalti.distributed.data.shared import COPY, failure, open_segment, span, spans
from smalti.distributed.data.sockets import Span
from smalti.distributed.data.transport import LABEL_BYTES, CallTag, Differ, Reduction

_CARRIED_BYTES = 256  # the data that fits in front of a tag
_TAG = struct.Struct(f"Q{LABEL_BYTES + 1}p")
_HEADER_BYTES = _CARRIED_BYTES + _TAG.size
_ONE_STEP_BYTES = 16 << 10

Take = Callable[[int], int]  # gives the address of so many bytes of scratch memory


class Engine(Protocol):
    def transfer(self, sends: Mapping[int, Span], receives: Mapping[int, Span], deadline: float) -> None:
        """Move bytes to and from members on other hosts, by index. Raise `Interrupted` as soon as the lease closes."""


class _Sharing(NamedTuple):
    """The moves that bring everyone's piece to everyone."""

    sends: dict[int, Span]
    receives: dict[int, Span]
    bundles: list[Span]  # for each rank of this host, the pieces that it has received or made
    pieces: list[Span]


def _copy(target: Span, source: Span) -> None:
    if target[1] and target != source:
        ctypes.memmove(target[0], source[0], target[1])


def _split(whole: Span, count: int) -> list[Span]:
    (address, size), width = whole, round_up(-(-whole[1] // count))
    return [(address + start, max(min(width, size - start), 0)) for start in (index * width for index in range(count))]


def _carve(address: int, sizes: Sequence[int]) -> list[Span]:
    """Aligned pieces of these sizes, one after the other."""
    return list(zip(accumulate(map(round_up, sizes), initial=address), sizes, strict=False))


def _take_each(take: Take, sizes: Sequence[int]) -> list[Span]:
    return _carve(take(sum(map(round_up, sizes))), sizes)


def _delegate(host: list[int], index: int) -> int:
    return index if index in host else host[index % len(host)]


class NetworkTransport:
    def __init__(self, lease: Lease, members: Sequence[Member], engine: Engine, deadline: float) -> None:
        hosts: dict[str, list[int]] = {}
        for index, member in enumerate(members):
            hosts.setdefault(member.host, []).append(index)
        self._lease, self._engine, self._deadline = lease, engine, deadline
        self._me, self._size = members.index(lease.node.me), len(members)
        self._local = hosts[lease.node.me.host]
        self._remote = [index for index in range(self._size) if index not in self._local]
        self._delegates = [_delegate(host, self._me) for host in hosts.values() if host is not self._local]
        self._served_by = {
            neighbour: [index for index in range(self._size) if _delegate(self._local, index) == neighbour]
            for neighbour in self._local
        }
        neighbours = [members[index] for index in self._local]
        self._segment = open_segment(lease, neighbours, deadline) if len(neighbours) > 1 else None
        self._lasting = Scratch()  # for the headers and votes of all steps
        self._headers, self._votes = (
            self._plan([size] * self._size, self._lasting.address) for size in (_HEADER_BYTES, 1)
        )
        ctypes.memset(self._headers.pieces[self._me][0], 0, _HEADER_BYTES)
        ctypes.memset(self._votes.pieces[self._me][0], 0, 1)

    def gather(self, tag: CallTag, source: Tensor, targets: Sequence[Tensor]) -> None:
        results = spans(targets)
        sizes = [source.nbytes if index == self._me else size for index, (_, size) in enumerate(results)]
        self._gather(tag, span(source), sizes, partial(self._deliver, results))

    def exchange(self, tag: CallTag, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        results = spans(targets)
        sizes = [size for _, size in results]
        self._step(tag, partial(self._swap, spans(sources), sizes), partial(self._deliver, results))

    def reduce_scatter(self, tag: CallTag, sources: Sequence[Tensor], target: Tensor, reduction: Reduction) -> None:
        def compute(take: Take) -> list[Span]:
            terms = self._swap(spans(sources), [target.nbytes] * self._size, take)
            return [self._reduce(terms[self._remote[0]], reduction, terms)]

        self._step(tag, compute, partial(self._deliver, [span(target)]))

    def all_reduce(self, tag: CallTag, source: Tensor, target: Tensor, reduction: Reduction) -> None:
        whole = span(source)
        if self._size == 2 or whole[1] <= _ONE_STEP_BYTES:  # splitting the work would save no traffic, or no time
            self._gather(tag, whole, [whole[1]] * self._size, partial(self._reduce, span(target), reduction))
            return
        targets = _split(span(target), self._size)
        sizes = [size for _, size in targets]

        def compute(take: Take) -> list[Span]:
            if reduction.regroupable:
                own = self._reduce_by_host(whole, reduction, take)
            else:
                terms = self._swap(_split(whole, self._size), [sizes[self._me]] * self._size, take)
                own = self._reduce(terms[self._remote[0]], reduction, terms)
            return self._share(own, sizes, take)

        self._step(tag, compute, partial(self._deliver, targets))

    def _gather(self, tag: CallTag, source: Span, sizes: list[int], finish: Callable[[list[Span]], object]) -> None:
        """A step in which everyone gets everyone's source."""
        if max(sizes) > _CARRIED_BYTES:
            self._step(tag, partial(self._share, source, sizes), finish)
            return
        carried = [(address, size) for (address, _), size in zip(self._headers.pieces, sizes, strict=True)]
        _copy(carried[self._me], source)
        self._step(tag, lambda _: carried, finish)

    def _step(
        self, tag: CallTag, compute: Callable[[Take], list[Span]], finish: Callable[[list[Span]], object]
    ) -> None:
        """`finish` gets what `compute` made, once the step stands for all."""
        self._deadline = tag.deadline
        with Scratch() as scratch:
            tags = self._compare(tag)
            agreed = len(set(tags)) == 1
            results = compute(scratch.address) if agreed else []
            self._decide()
            if not agreed:
                raise Differ([_TAG.unpack(each) for each in tags])
            finish(results)

    def _deliver(self, targets: list[Span], results: list[Span]) -> None:
        # A rank's piece for itself may still lie in its source, which the other pieces may overwrite.
        for index in sorted(range(len(targets)), key=lambda index: index != self._me):
            _copy(targets[index], results[index])

    def _compare(self, tag: CallTag) -> list[bytes]:
        headers = self._headers.pieces
        ctypes.memmove(headers[self._me][0] + _CARRIED_BYTES, _TAG.pack(tag.sequence, tag.label), _TAG.size)
        self._run(self._headers)
        return [ctypes.string_at(address + _CARRIED_BYTES, _TAG.size) for address, _ in headers]

    def _decide(self) -> None:
        self._lease.hold()
        try:
            self._run(self._votes)
        except Interrupted:
            if not self._lease.all_held():
                raise

    def _reduce(self, target: Span, reduction: Reduction, terms: list[Span]) -> Span:
        addresses = [address for address, _ in terms]
        combine(target[0], addresses, target[1], reduction.kernel, self._size if reduction.average else 1)
        return target

    def _reduce_by_host(self, source: Span, reduction: Reduction, take: Take) -> Span:
        """This rank's part of the result, from one partial result for each host."""
        if self._segment:
            address, size = source
            source = take(size), size
            if status := self._segment.all_reduce(0, b"", self._deadline, address, *source, 0, reduction.kernel, 1):
                raise failure(status)
        parts = _split(source, self._size)
        sends = {index: parts[index] for index in self._served_by[self._me] if index != self._me}
        incoming = _take_each(take, [parts[self._me][1]] * len(self._delegates))
        self._engine.transfer(sends, dict(zip(self._delegates, incoming, strict=True)), self._deadline)
        return self._reduce(incoming[0], reduction, [parts[self._me], *incoming])

    def _share(self, source: Span, sizes: list[int], take: Take) -> list[Span]:
        """Everyone's source."""
        sharing = self._plan(sizes, take, None if self._segment else source)
        _copy(sharing.pieces[self._me], source)
        self._run(sharing)
        return sharing.pieces

    def _plan(self, sizes: list[int], take: Take, own: Span | None = None) -> _Sharing:
        """A rank that is alone on its host can leave its `own` piece where it is."""
        served = [[index for index in indices if index != self._me or not own] for indices in self._served_by.values()]
        bundles = _take_each(take, [sum(round_up(sizes[index]) for index in indices) for indices in served])
        found = {self._me: own} if own else {}
        for (address, _), indices in zip(bundles, served, strict=True):
            found.update(zip(indices, _carve(address, [sizes[index] for index in indices]), strict=True))
        receives = {index: found[index] for index in self._served_by[self._me] if index != self._me}
        pieces = [found[index] for index in range(self._size)]
        return _Sharing(dict.fromkeys(self._delegates, found[self._me]), receives, bundles, pieces)

    def _run(self, sharing: _Sharing) -> None:
        self._engine.transfer(sharing.sends, sharing.receives, self._deadline)
        if self._segment:
            self._move_locally([sharing.bundles[self._local.index(self._me)]], sharing.bundles)

    def _swap(self, sources: list[Span], sizes: list[int], take: Take) -> list[Span]:
        """Everyone's source for this rank."""
        pieces = _take_each(take, [0 if index == self._me else size for index, size in enumerate(sizes)])
        pieces[self._me] = sources[self._me]
        sends, receives = ({index: each[index] for index in self._remote} for each in (sources, pieces))
        self._engine.transfer(sends, receives, self._deadline)
        outgoing = [(0, 0) if index == self._me else sources[index] for index in self._local]
        self._move_locally(outgoing, [pieces[index] for index in self._local])
        return pieces

    def _move_locally(self, sources: list[Span], pieces: list[Span]) -> None:
        """Fill the pieces of the other ranks of this host."""
        if self._segment:
            targets = [(0, 0) if index == self._me else piece for index, piece in zip(self._local, pieces, strict=True)]
            if status := self._segment.move(0, b"", self._deadline, sources, targets, 0, COPY, 1):
                raise failure(status)
