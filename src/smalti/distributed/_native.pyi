"""Addresses are plain integers, and nothing here can check them. A span is an address and a count of bytes."""

from typing import final

MAX_RANKS: int
SLOT_BYTES: int  # what a rank can send in one round
KERNELS: dict[str, int]  # "float32.sum" -> the `kernel` argument below
RELEASE_GUARD: int  # the addresses of the callbacks in native/graphs.c
RUN_GUARDED: int

def combine(target: int, sources: list[int], size: int, kernel: int, divisor: int, /) -> None:
    """Reduce the sources in order, divide, and write the target, which may be one of them."""

def load_word(address: int, /) -> int:
    """Read an int64 that a device shares. No later access comes before it."""

def store_word(address: int, value: int, /) -> None:
    """Write an int64 that a device shares, after all earlier accesses and before all later ones."""

def fail_at_exit() -> None:
    """Make the process's exit status 1, once Python has shut down in its usual way."""

def transfer(
    sends: list[tuple[int, int, int, int]], receives: list[tuple[int, int, int, int]], bell: int, deadline: float, /
) -> int:
    """Move spans, each on the two sockets before it, of which a list has none twice. The second may be -1.

    Returns 0 when done, 1 if the descriptor `bell` became readable, 2 at a broken connection, 3 past the deadline.
    """

def segment_bytes(ranks: int, /) -> int:
    """The size of the file that a `Segment` of that many ranks maps."""

def await_end(life: int, seconds: int, /) -> bool:
    """Whether the `Outbox` that owns the file `life` was closed or its process died, waiting up to `seconds`."""

@final
class Segment:
    """Calls return 0 when done, 1 at a closed barrier, 2 if the ranks' sequences or labels differ, 3 past the deadline.

    `scratch` must hold as many bytes as all targets. If it is 0, a call that fails may have written to its targets.
    """

    def __new__(cls, descriptor: int, rank: int, size: int, /) -> Segment: ...
    def move(
        self,
        sequence: int,
        label: bytes,
        deadline: float,
        sources: list[tuple[int, int]],
        targets: list[tuple[int, int]],
        scratch: int,
        kernel: int,
        divisor: int,
        /,
    ) -> int:
        """Send one source to all or one to each. With kernel -1 fill a target for each rank, else reduce into one."""

    def all_reduce(
        self,
        sequence: int,
        label: bytes,
        deadline: float,
        source: int,
        target: int,
        size: int,
        scratch: int,
        kernel: int,
        divisor: int,
        /,
    ) -> int: ...
    def header(self, rank: int, /) -> tuple[int, bytes]:
        """A rank's sequence and label, after a call that found them to differ."""

    def close(self) -> None:
        """Close the barrier for all ranks, for good."""

@final
class Outbox:
    def __new__(cls, life: int, interval: float, /) -> Outbox: ...
    def attach(self, socket: int, /) -> bool:
        """Start heartbeats on a socket. False if there is no room for it."""

    def detach(self, socket: int, /) -> None: ...
    def send(self, socket: int, data: bytes, enclosed: int, /) -> None:
        """Queue a frame, with a copy of the descriptor `enclosed` unless that is -1. Never blocks."""

    def close(self) -> None: ...
