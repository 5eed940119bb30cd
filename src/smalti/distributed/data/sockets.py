"""The engine between hosts: TCP connections to each remote member, for as long as a lease lasts.

Of two members, the lower listens. It sends its port and a fresh token over the control link, and takes the connections
that show the token. native/sockets.c moves the data.
"""

import hmac
import os
import secrets
import selectors
import socket
import struct
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import product

from smalti.distributed._native import transfer
from smalti.distributed.control.addresses import listen, split_address
from smalti.distributed.control.messages import Member
from smalti.distributed.control.node import Expired, Interrupted, Lease
from smalti.distributed.errors import UsageError

Span = tuple[int, int]  # an address, and a count of bytes
CONNECT_SECONDS = 5.0  # from the moment when all ranks are there
_TOKEN_BYTES = 16
_INVITATION = struct.Struct(f"!H{_TOKEN_BYTES}s")  # a port, and the token
_GREETING = struct.Struct(f"!HB{_TOKEN_BYTES}s")  # the caller's index, the lane, and the token
_MOST_MEMBERS_WITH_TWO_LANES = 16  # more would take too many descriptors
_Link = tuple[int, int]  # a member's index, and a lane
_RUNG, _BROKEN = 1, 2


class SocketEngine:
    def __init__(self, lease: Lease, members: Sequence[Member], deadline: float) -> None:
        me = lease.node.me
        self._lease, self._index = lease, members.index(me)
        self._sockets: dict[_Link, int] = {}  # descriptors
        self._open = ExitStack()
        weakref.finalize(self, self._open.close)
        self._bell, rope = map(self._open.enter_context, socket.socketpair())
        lease.on_close(lambda: _ring(rope))
        remote = {index: member for index, member in enumerate(members) if member.host != me.host}
        links = list(product(remote, range(2 if len(members) <= _MOST_MEMBERS_WITH_TWO_LANES else 1)))
        try:
            with listen(split_address(me.address)[0], 0) as server:
                token = secrets.token_bytes(_TOKEN_BYTES)
                lease.post(remote.values(), f"sockets/{me.rank}", _INVITATION.pack(server.getsockname()[1], token))
                invitations = {index: lease.collect(f"sockets/{each.rank}", deadline) for index, each in remote.items()}
                limit = time.monotonic() + CONNECT_SECONDS
                for index, lane in (link for link in links if link[0] < self._index):
                    self._call((index, lane), remote[index], invitations[index], limit)
                self._answer(server, token, set(links), limit)
        except (OSError, UsageError) as error:
            raise Interrupted(f"cannot connect: {error}") from None
        self._pairs = {index: (self._sockets[index, 0], self._sockets.get((index, 1), -1)) for index in remote}

    def transfer(self, sends: Mapping[int, Span], receives: Mapping[int, Span], deadline: float) -> None:
        pairs = self._pairs
        outgoing = [pairs[peer] + span for peer, span in sends.items()]
        incoming = [pairs[peer] + span for peer, span in receives.items()]
        if status := transfer(outgoing, incoming, self._bell.fileno(), deadline):
            raise (
                Interrupted if status == _RUNG else Interrupted("a connection broke") if status == _BROKEN else Expired
            )

    def _call(self, link: _Link, member: Member, invitation: bytes, limit: float) -> None:
        port, token = _INVITATION.unpack(invitation)
        family, kind, _, _, address = socket.getaddrinfo(
            split_address(member.address)[0], port, type=socket.SOCK_STREAM
        )[0]
        connection = self._open.enter_context(socket.socket(family, kind))
        connection.setblocking(False)
        with suppress(BlockingIOError):
            connection.connect(address)
        self._await([connection], selectors.EVENT_WRITE, limit)
        if number := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(number, os.strerror(number))
        connection.sendall(_GREETING.pack(self._index, link[1], token))
        self._keep(link, connection)

    def _answer(self, server: socket.socket, token: bytes, expected: set[_Link], limit: float) -> None:
        """A stranger's connection is dropped, and holds up no other."""
        greetings: dict[socket.socket, bytes] = {}
        server.setblocking(False)
        try:
            while missing := expected - self._sockets.keys():
                for connection in self._await([server, *greetings], selectors.EVENT_READ, limit):
                    with suppress(BlockingIOError, ConnectionAbortedError):
                        if connection is server:
                            greetings[server.accept()[0]] = b""
                        else:
                            self._hear(connection, greetings, token, missing)
        finally:
            for connection in greetings:
                connection.close()

    def _hear(
        self, connection: socket.socket, greetings: dict[socket.socket, bytes], token: bytes, missing: set[_Link]
    ) -> None:
        part = b""
        with suppress(ConnectionResetError):
            part = connection.recv(_GREETING.size - len(greetings[connection]), socket.MSG_DONTWAIT)
        greetings[connection] += part
        if part and len(greetings[connection]) < _GREETING.size:
            return
        index, lane, shown = _GREETING.unpack(greetings.pop(connection).ljust(_GREETING.size))
        if part and (index, lane) in missing and hmac.compare_digest(shown, token):
            self._keep((index, lane), self._open.enter_context(connection))
        else:
            connection.close()

    def _await(self, connections: list[socket.socket], event: int, limit: float) -> list[socket.socket]:
        with selectors.PollSelector() as selector:
            selector.register(self._bell, selectors.EVENT_READ)
            for connection in connections:
                selector.register(connection, event, connection)
            ready = [key.data for key, _ in selector.select(max(limit - time.monotonic(), 0))]
        if self._lease.closed:
            raise Interrupted
        if not ready:
            raise TimeoutError(f"no answer in {CONNECT_SECONDS:g} s")
        return ready

    def _keep(self, link: _Link, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets[link] = connection.fileno()


def _ring(rope: socket.socket) -> None:
    with suppress(OSError):  # the engine may be gone
        rope.send(b"\0")
