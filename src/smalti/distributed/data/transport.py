"""The interface between calls and whatever moves their data."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

LABEL_BYTES = 232


class CallTag(Protocol):
    """Which call a step belongs to. All ranks must bring the same sequence number and label."""

    sequence: int
    label: bytes
    deadline: float


class Reduction(NamedTuple):
    kernel: int  # from `_native.KERNELS`
    average: bool
    regroupable: bool  # partial results lose nothing by being stored in the tensor's own type


class Differ(Exception):
    """The ranks brought these sequence numbers and labels, and all of them know it. The transport stays usable."""

    def __init__(self, tags: list[tuple[int, bytes]]) -> None:
        self.tags = tags


class Transport(Protocol):
    """Each method is one step, which either writes the targets of all survivors or raises on all and writes nothing.

    It raises `Differ`, or `Interrupted`, after which the transport is of no more use. Tensors are dense, and a list has
    one for each member. The caller sees to it that their sizes fit the other ranks'. Targets may overlap sources.
    """

    def gather(self, tag: CallTag, source: Tensor, targets: Sequence[Tensor]) -> None:
        """Everyone's source to everyone. A rank's target for its own source may be empty."""

    def exchange(self, tag: CallTag, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        """One source to each member, and one target from each."""

    def reduce_scatter(self, tag: CallTag, sources: Sequence[Tensor], target: Tensor, reduction: Reduction) -> None: ...

    def all_reduce(self, tag: CallTag, source: Tensor, target: Tensor, reduction: Reduction) -> None: ...
