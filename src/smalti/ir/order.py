"""What a statement declares about order, beside the regions that it touches."""

import enum
from typing import Literal, NamedTuple


class SyncScope(enum.IntEnum):
    """The threads that an acquire or a release is for. Each scope takes in those before it."""

    NONE = 0
    WARP = 1
    ROLE = 2
    BLOCK = 3
    CLUSTER = 4
    DEVICE = 5
    SYSTEM = 6


class Order(NamedTuple):
    """No later access may move above an acquire, and no earlier one below a release, if their scope shares it."""

    acquires: SyncScope = SyncScope.NONE
    releases: SyncScope = SyncScope.NONE
    proxy: Literal["generic", "async"] = "generic"  # TMA and wgmma meet ordinary accesses only through a proxy fence
    completion: Literal["at once", "wait group", "mbarrier"] = "at once"
    is_visible: bool = False  # whether it prints, stops the kernel or calls C, which no region describes

    @staticmethod
    def both_ways(scope: SyncScope) -> "Order":
        return Order(scope, scope)
