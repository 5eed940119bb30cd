"""The contexts of handlers that work across ranks. They stand on the default process group of `smalti.distributed`.

The prepare stage names what a call needs. When it returns, whatever is not there yet is acquired, sorted by ranks and
then by name. Since every rank follows that one order, no two can each be waiting for the other.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

from smalti.errors import ArgumentError, SmaltiError
from smalti.ffi.buffers import Buffer
from smalti.ffi.calls import Call, Stage
from smalti.ffi.contexts import Context
from smalti.runtime import dtypes
from smalti.runtime.devices import Device
from smalti.runtime.views import View

if TYPE_CHECKING:
    from smalti.distributed import cliques

Ranks: TypeAlias = Iterable[int] | None
"""Some ranks of the default group, or None for all that are active."""

_Key: TypeAlias = tuple[int, ...] | None


class NotRequested(SmaltiError, LookupError):
    """A handler used a clique or memory that its prepare stage did not ask for."""


class MultimemUnsupported(SmaltiError):
    """Every rank of the clique gets this, so all can fall back alike."""


@dataclass(frozen=True)
class CollectiveParams(Context):
    """This process's place in the default group. `size` counts inactive ranks too."""

    rank: int
    size: int
    device: Device
    active: tuple[int, ...]
    epoch: int

    @classmethod
    def bind(cls, call: Call) -> Self:
        from smalti.distributed import cliques

        rank, size, active, epoch = cliques.world()
        return cls(rank, size, call.device, active, epoch)


class _Wanted(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    multicast: bool


def _key(ranks: Ranks) -> _Key:
    try:
        return None if ranks is None else tuple(sorted(set(map(operator.index, ranks))))
    except TypeError:
        raise ArgumentError(f"ranks must be whole numbers, or None for all, not {ranks!r:.60}") from None


def _describe(key: _Key) -> str:
    return "all ranks" if key is None else f"the ranks {list(key)}"


class _Ledger:
    """What one call has asked for, and then what it has."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.cliques: dict[_Key, Clique] = {}
        self._wanted: dict[_Key, dict[str, _Wanted]] = {}

    @classmethod
    def bind(cls, call: Call) -> Self:
        call.get(CollectiveParams)  # so that having no group is a failure to bind
        return cls(call)

    def ask(self, ranks: Ranks) -> dict[str, _Wanted]:
        if self.call.is_over or self.call.stage != Stage.PREPARE:
            raise SmaltiError("requests can be made only while the prepare stage of their call runs")
        if not self._wanted:
            self.call.after_stage(self._acquire)
        return self._wanted.setdefault(_key(ranks), {})

    def ask_memory(self, name: str, shape: int | Sequence[int], dtype: object, ranks: Ranks, multicast: bool) -> None:
        from smalti.distributed import cliques

        wanted = _Wanted(cliques.read_shape(shape), dtypes.read_name(dtype), multicast)
        names = self.ask(ranks)
        known = names.get(str(name), wanted)
        if known[:2] != wanted[:2]:
            raise ArgumentError(f"the memory {name!r} was requested twice, with different shapes or dtypes")
        names[str(name)] = max(known, wanted)

    def _acquire(self) -> None:
        from smalti.distributed import cliques

        for key in sorted(self._wanted, key=lambda key: key or ()):
            clique = cliques.clique_of(key)
            memory = {
                name: clique.memory(self.call.handler, name, self.call.device, *wanted)
                for name, wanted in sorted(self._wanted[key].items())
            }
            self.cliques[key] = Clique(self.call, key, clique, memory)

    def clique(self, ranks: Ranks) -> "Clique":
        if (key := _key(ranks)) not in self.cliques:
            raise NotRequested(f"the prepare stage did not request the clique of {_describe(key)}")
        return self.cliques[key]


class Clique:
    """Some ranks that work together, numbered from 0 in the order of their ranks in the default group.

    Its collectives are the process group's, on the handler's stream. It lasts until the call ends.
    """

    def __init__(self, call: Call, key: _Key, source: "cliques.Clique", memory: dict[str, "cliques.Symmetric"]) -> None:
        self.rank: int = source.group.own_rank
        self.size: int = source.group.getSize()
        self._call, self._key, self._source, self._memory = call, key, source, memory

    @property
    def state(self) -> Buffer:
        """What a kernel's `T.Group` parameter takes."""
        return self._lend(*self._source.state(self._call.device, self._call.stream))

    def memory(self, name: str) -> Buffer:
        """This rank's copy of some requested memory. It holds zeros when it is acquired, and lasts between calls."""
        found = self._find(name)
        return self._lend(found.own(), found)

    def peers(self, name: str) -> Buffer:
        """Every rank's copy, stacked: what a kernel's `T.Symmetric` parameter takes."""
        found = self._find(name)
        return self._lend(found.stacked(found.own()), found)

    def all_reduce(self, buffer: Buffer, op: str = "sum") -> None:
        self._run("all_reduce", [buffer], op=op)

    def broadcast(self, buffer: Buffer, root: int) -> None:
        self._run("broadcast", [buffer], root=root)

    def all_gather(self, out: Buffer, buffer: Buffer) -> None:
        self._run("all_gather", [out, buffer])

    def reduce_scatter(self, out: Buffer, buffer: Buffer, op: str = "sum") -> None:
        self._run("reduce_scatter", [out, buffer], op=op)

    def _run(self, name: str, buffers: list[Buffer], op: str = "sum", root: int = 0) -> None:
        if not all(isinstance(buffer, Buffer) for buffer in buffers) or buffers[0].read_only:
            raise ArgumentError(f"{name} takes a handler's buffers, of which the first must be writable")
        self._source.run(name, buffers, self._call.device, self._call.stream, op, root)

    def _find(self, name: str) -> "cliques.Symmetric":
        if name not in self._memory:
            raise NotRequested(f"the prepare stage did not request the memory {name!r} among {_describe(self._key)}")
        return self._memory[name]

    def _lend(self, view: View, owner: object) -> Buffer:
        if self._call.is_over:
            raise SmaltiError("this clique belonged to a call that is over")
        name = dtypes.name_of(view.dtype)
        buffer = Buffer(view.address, view.shape, name, self._call.device, owner=owner, strides=view.strides)
        self._call.defer(buffer.release)
        return buffer


class _OnLedger(Context):
    def __init__(self, ledger: _Ledger) -> None:
        self._ledger = ledger

    @classmethod
    def bind(cls, call: Call) -> Self:
        return cls(call.get(_Ledger))


class CollectiveCliqueRequests(_OnLedger):
    stages = frozenset({Stage.PREPARE})

    def request(self, ranks: Ranks = None) -> None:
        """All the ranks that are named must ask for it, and no others."""
        self._ledger.ask(ranks)


class CollectiveMemoryRequests(_OnLedger):
    stages = frozenset({Stage.PREPARE})

    def request(self, name: str, shape: int | Sequence[int], dtype: object = "uint8", ranks: Ranks = None) -> None:
        """Ask for symmetric memory, and for its clique. All the handler's call sites share it."""
        self._ledger.ask_memory(name, shape, dtype, ranks, multicast=False)


class CollectiveMultimemRequests(_OnLedger):
    stages = frozenset({Stage.PREPARE})

    def request(self, name: str, shape: int | Sequence[int], dtype: object = "uint8", ranks: Ranks = None) -> None:
        """Ask for symmetric memory that also has a multicast address, if the devices can give it one."""
        self._ledger.ask_memory(name, shape, dtype, ranks, multicast=True)


class CollectiveCliques(_OnLedger):
    stages = frozenset({Stage.INITIALIZE, Stage.EXECUTE})

    def get(self, ranks: Ranks = None) -> Clique:
        return self._ledger.clique(ranks)


class CollectiveMultimemProvider(_OnLedger):
    stages = frozenset({Stage.INITIALIZE, Stage.EXECUTE})

    def get(self, name: str, ranks: Ranks = None) -> Buffer:
        """The memory at its multicast address, which only PTX's multimem instructions may touch."""
        clique = self._ledger.clique(ranks)
        found = clique._find(name)
        if found.refusal:
            raise MultimemUnsupported(f"{name!r} has no multicast address: {found.refusal}")
        if found.multicast is None:
            raise NotRequested(f"the memory {name!r} was not requested through CollectiveMultimemRequests")
        return clique._lend(found.multicast_view(), found)
