"""Which plane a set of ranks gets."""

from collections.abc import Sequence

from smalti.distributed.control.messages import Member
from smalti.distributed.control.node import Lease
from smalti.distributed.data.gloo import GlooEngine
from smalti.distributed.data.network import NetworkPlane
from smalti.distributed.data.plane import Plane
from smalti.distributed.data.shared import SharedPlane, open_segment


def open_plane(lease: Lease, members: Sequence[Member], deadline: float) -> Plane:
    """All members call this. It raises `Interrupted` if the lease closes first."""
    if len({member.host for member in members}) == 1:
        return SharedPlane(open_segment(lease, members, deadline), len(members))
    return NetworkPlane(lease, members, GlooEngine(lease, members, deadline), deadline)
