"""A rank's links to all others: accepting them, reading them, and noticing when one breaks or falls silent."""

import os
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from io import FileIO
from typing import Protocol

from smalti.distributed._native import MAX_RANKS, Outbox, await_end
from smalti.distributed.control.codec import ProtocolError, encode
from smalti.distributed.control.links import Link, dial, local_address
from smalti.distributed.control.messages import Hello, Member, Message, Rules, Status
from smalti.distributed.errors import Refused

BEATS_PER_TIMEOUT = 8
HANDSHAKE_SECONDS = 10.0
MAX_STRANGERS = MAX_RANKS  # connections that have not yet shown the secret; the oldest makes room


class Listener(Protocol):
    def linked(self, member: Member) -> None: ...
    def received(self, sender: Member, message: Message, file: FileIO | None) -> None: ...
    def lost(self, member: Member) -> None: ...
    def died(self, member: Member) -> None: ...
    def status(self) -> Status: ...


class Mesh:
    """One thread calls `poll`, and the listener hears from that thread only. Any may `send`, `call` and `connect`."""

    def __init__(self, me: Member, servers: list[socket.socket], secret: str, rules: Rules, listener: Listener) -> None:
        self.links: dict[Member, Link] = {}
        self._me, self._secret, self._rules, self._listener = me, secret, rules, listener
        self._interval = rules.heartbeat_timeout / BEATS_PER_TIMEOUT
        self._life = FileIO(os.memfd_create("smalti-life"), "r+")
        self._outbox = Outbox(self._life.fileno(), self._interval)
        self._strangers: list[Link] = []
        self._calls: deque[Callable[[], None]] = deque()
        self._closed = False
        self._polled = time.monotonic()
        self._selector = selectors.PollSelector()  # unlike an epoll set, not shared with forked children
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ, partial(self._bell.recv, 4096))
        self._servers = servers
        for each in self._servers:
            each.setblocking(False)
            self._selector.register(each, selectors.EVENT_READ, partial(self._accept, each))

    def send(self, receivers: Iterable[Member], message: Message, file: FileIO | None = None) -> None:
        if links := [link for member in receivers if (link := self.links.get(member))]:
            body = encode(message)
            for link in links:
                link.send(body, file)

    def call(self, function: Callable[[], None]) -> None:
        """Have the polling thread run `function`."""
        self._calls.append(function)
        with suppress(OSError):
            self._rope.send(b"\0")

    def connect(self, member: Member, seconds: float) -> None:
        address = local_address(member) if member.host == self._me.host else member.address
        link, answer, life = dial(address, self._secret, Hello(self._rules.job, self._me), self._life, seconds)
        if answer != Hello(self._rules.job, member):
            link.close()
            raise Refused(f"another process now listens at {member.address}")
        self.call(partial(self._adopt, link, member, life))

    def poll(self) -> None:
        events = self._selector.select(self._interval)
        # Time in which this thread could not run is no evidence against the others.
        now = time.monotonic()
        elapsed, self._polled = min(now - self._polled, 2 * self._interval), now
        for link in [*self.links.values(), *self._strangers]:
            link.silence += elapsed
        for key, _ in events:
            key.data()
        while self._calls:
            self._calls.popleft()()
        for link in [link for link in self._strangers if link.silence > HANDSHAKE_SECONDS]:
            self._drop(link)
        for member, link in list(self.links.items()):
            if link.silence > self._rules.heartbeat_timeout:
                self._listener.lost(member)

    def disconnect(self, member: Member) -> None:
        if link := self.links.get(member):
            self._drop(link)

    def drain(self, member: Member) -> None:
        while (link := self.links.get(member)) and self._read(link):
            pass

    def close(self) -> None:
        self._closed = True
        for link in [*self.links.values(), *self._strangers]:
            with suppress(OSError):  # unread data would turn the close into a reset, which may overtake the farewell
                link.socket.recv(1 << 20)
            self._drop(link)
        self._outbox.close()
        self.abandon()

    def abandon(self) -> None:
        """Close descriptors without a word. A forked child must, or the links would outlive its parent."""
        self._life.close()
        for each in (*self._servers, self._bell, self._rope):
            each.close()
        for link in [*self.links.values(), *self._strangers]:
            link.socket.close()

    def _accept(self, server: socket.socket) -> None:
        try:
            connection, _ = server.accept()
        except OSError:
            if self._strangers:  # perhaps they hold the last descriptors
                self._drop(self._strangers[0])
            return
        try:
            connection.setblocking(False)
            link = Link(connection, self._secret, dialed=False)
        except (OSError, ProtocolError):
            connection.close()
            return
        self._strangers.append(link)
        self._selector.register(connection, selectors.EVENT_READ, partial(self._read, link))
        if len(self._strangers) > MAX_STRANGERS:
            self._drop(self._strangers[0])

    def _read(self, link: Link) -> bool:
        """Whether there was something to read, and the link is still open."""
        try:
            link.read()
            if link.member:
                link.silence = 0.0
            self._deliver(link)
        except BlockingIOError:
            return False
        except (OSError, EOFError, ProtocolError):
            self._drop(link)
            return False
        return True

    def _deliver(self, link: Link) -> None:
        for message, file in link.messages():
            if link.member:
                self._listener.received(link.member, message, file)
            else:
                self._greet(link, message, file)

    def _greet(self, link: Link, hello: Message, life: FileIO | None) -> None:
        if not isinstance(hello, Hello):
            raise ProtocolError("a link must open with a hello")
        member = hello.member
        if member and (hello.job != self._rules.job or member in self.links or member == self._me):
            raise ProtocolError("a hello from another job, or a second one")
        if not link.attach(self._outbox):
            raise ProtocolError("too many links")
        if member is None:
            link.send(encode(self._listener.status()))  # the visitor hangs up, or is dropped like any stranger
            raise BlockingIOError
        link.send(encode(Hello(self._rules.job, self._me)), self._life if link.is_local else None)
        self._strangers.remove(link)
        self._establish(link, member, life)

    def _adopt(self, link: Link, member: Member, life: FileIO | None) -> None:
        link.attach(self._outbox)
        self._selector.register(link.socket, selectors.EVENT_READ, partial(self._read, link))
        self._establish(link, member, life)
        try:
            self._deliver(link)
        except ProtocolError:
            self._drop(link)

    def _establish(self, link: Link, member: Member, life: FileIO | None) -> None:
        link.member, link.silence = member, 0.0
        self.links[member] = link
        if life:
            threading.Thread(target=self._watch, args=(link, member, life), name="smalti-watch", daemon=True).start()
        self._listener.linked(member)

    def _watch(self, link: Link, member: Member, life: FileIO) -> None:
        with life:
            last_look = False
            while not await_end(life.fileno(), 1):
                if self._closed or last_look:
                    return
                last_look = link.socket.fileno() < 0
        self.call(partial(self._bury, member))

    def _bury(self, member: Member) -> None:
        self.drain(member)
        self._listener.died(member)

    def _drop(self, link: Link) -> None:
        if link.socket.fileno() < 0:
            return
        self._selector.unregister(link.socket)
        link.close()
        if link.member is None:
            self._strangers.remove(link)
        else:
            del self.links[link.member]
            self._listener.lost(link.member)
