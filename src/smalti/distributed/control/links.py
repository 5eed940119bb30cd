"""Control links: TCP between hosts, and within a host Unix sockets, which can carry file descriptors."""

import os
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO

from smalti.distributed._native import Outbox
from smalti.distributed.control.addresses import split_address
from smalti.distributed.control.codec import ProtocolError, encode
from smalti.distributed.control.frames import Framer
from smalti.distributed.control.messages import Hello, Member, Message, Status
from smalti.distributed.errors import Refused

_READ_BYTES = 64 << 10
_CREDENTIALS = struct.Struct("iII")  # process, user, group


def local_address(member: Member) -> str:
    """An abstract Unix address, which leaves no file behind."""
    return f"\0smalti-{member.incarnation}"


class Link:
    """One thread reads it. Any thread may send."""

    def __init__(self, connection: socket.socket, secret: str, dialed: bool) -> None:
        self.socket = connection
        self.member: Member | None = None
        self.silence = 0.0  # seconds
        self._framer = Framer(secret, dialed)
        self._files: deque[FileIO] = deque()
        self._outbox: Outbox | None = None
        self._sending = threading.Lock()
        if not self.is_local:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        elif self._peer_user() != os.geteuid():
            raise ProtocolError("the other end belongs to another user")
        connection.sendall(self._framer.greeting)

    @property
    def is_local(self) -> bool:
        return self.socket.family == socket.AF_UNIX

    def _peer_user(self) -> int:
        return int(_CREDENTIALS.unpack(self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1])

    def attach(self, outbox: Outbox) -> bool:
        """From here on `send` works, and the link carries heartbeats."""
        self.socket.setblocking(False)
        self._outbox = outbox
        return outbox.attach(self.socket.fileno())

    def send(self, body: bytes, file: FileIO | None = None) -> None:
        with self._sending:
            if self._outbox:
                frame = self._framer.seal(body, file is not None)
                self._outbox.send(self.socket.fileno(), frame, file.fileno() if file else -1)

    def close(self) -> None:
        with self._sending:
            if self._outbox:
                self._outbox.detach(self.socket.fileno())
            self._outbox = None
            self.socket.close()
        while self._files:
            self._files.pop().close()

    def read(self) -> None:
        """Take in some of what has arrived. Raises EOFError at the end, and BlockingIOError if there is nothing."""
        data, descriptors, _, _ = socket.recv_fds(self.socket, _READ_BYTES, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            self._files.append(FileIO(descriptor, "r+"))
        if not data:
            raise EOFError
        if len(self._files) > 2:
            raise ProtocolError("file descriptors came without their frames")
        self._framer.feed(data)

    def messages(self) -> Iterator[tuple[Message, FileIO | None]]:
        while found := self._framer.next_message():
            message, with_descriptor = found
            if with_descriptor and not self._files:
                raise ProtocolError("a frame came without its file descriptor")
            yield message, self._files.popleft() if with_descriptor else None

    def introduce(self, hello: Hello, life: FileIO | None, deadline: float) -> tuple[Message, FileIO | None]:
        """The dialer's half of the handshake, which blocks. Returns the answer."""
        while not self._framer.keyed:
            self._read_until(deadline)
        frame = self._framer.seal(encode(hello), life is not None)
        socket.send_fds(self.socket, [frame], [life.fileno()]) if life else self.socket.sendall(frame)
        while not (answer := next(self.messages(), None)):
            try:
                self._read_until(deadline)
            except (EOFError, ConnectionResetError):
                raise Refused("it hung up, as it does on a wrong secret") from None
        return answer

    def _read_until(self, deadline: float) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self.socket.settimeout(left)
        self.read()


def dial(
    address: str, secret: str, hello: Hello, life: FileIO | None, seconds: float
) -> tuple[Link, Message, FileIO | None]:
    """Open a link, and return it with the other end's first message. `life` goes along over a local link."""
    deadline = time.monotonic() + seconds
    local = address.startswith("\0")
    connection = socket.socket(socket.AF_UNIX) if local else socket.create_connection(split_address(address), seconds)
    try:
        if local:
            connection.settimeout(seconds)
            connection.connect(address)
        link = Link(connection, secret, dialed=True)
        return link, *link.introduce(hello, life if local else None, deadline)
    except BaseException:
        connection.close()
        raise


DIAL_ERRORS = (OSError, EOFError, ProtocolError, Refused)


def ask_status(address: str, secret: str, seconds: float) -> Status:
    """What the rank that listens at `address` knows of its job."""
    try:
        link, answer, _ = dial(address, secret, Hello("", None), None, seconds)
    except DIAL_ERRORS as error:
        raise Refused(f"no status from {address}: {str(error) or 'it hung up'}") from error
    with suppress(OSError):
        link.close()
    if not isinstance(answer, Status):
        raise Refused(f"no status from {address}: it answered with {type(answer).__name__}")
    return answer
