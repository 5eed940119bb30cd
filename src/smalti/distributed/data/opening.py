"""Which transport a set of ranks gets."""

from collections.abc import Sequence

from smalti.distributed.control.messages import Member
from smalti.distributed.control.node import Lease
from smalti.distributed.data.network import NetworkTransport
from smalti.distributed.data.shared import SharedTransport, open_segment
from smalti.distributed.data.sockets import SocketEngine
from smalti.distributed.data.transport import Transport


def open_transport(lease: Lease, members: Sequence[Member], deadline: float) -> Transport:
    """All members call this. It raises `Interrupted` if the lease closes first."""
    if len({member.host for member in members}) == 1:
        return SharedTransport(open_segment(lease, members, deadline), len(members))
    return NetworkTransport(lease, members, SocketEngine(lease, members, deadline), deadline)
