"""The byte stream of a control link, without the socket.

Each side opens with a greeting: magic, version and a random nonce. From the job's secret and both nonces come two keys,
one for each direction. After that the stream holds zero bytes, which are heartbeats, and frames:

    kind (1 byte)   1, or 2 if a file descriptor travels with the frame
    length (4)      of the body, big-endian
    body            a message: see codec.py
    tag (32)        HMAC-SHA256 of the frame's number on this link, its kind, length and body

A right tag on the first frame proves knowledge of the secret. Until then only short frames are buffered, and nothing is
parsed before its tag is checked.
"""

import hmac
import os
import struct

from smalti.distributed.control.codec import ProtocolError, decode
from smalti.distributed.control.messages import Message

MAGIC = b"smalti\r\n"
VERSION = 1
MAX_FIRST_BODY = 1 << 10
MAX_BODY = 16 << 20

_GREETING = struct.Struct("!8sH32s")
_HEAD = struct.Struct("!BI")
_TAG_BYTES = 32
_PLAIN, _WITH_DESCRIPTOR = 1, 2


class Framer:
    """One end of a link. Send `greeting`, `feed` it what arrives, and `seal` messages once it is `keyed`."""

    def __init__(self, secret: str, dialed: bool, nonce: bytes | None = None) -> None:
        self.greeting = _GREETING.pack(MAGIC, VERSION, nonce or os.urandom(32))
        self.keyed = False
        self._secret = secret.encode(errors="surrogateescape")
        self._dialed = dialed
        self._buffer = bytearray()
        self._send_key = self._receive_key = b""
        self._sent = self._received = 0

    def seal(self, body: bytes, with_descriptor: bool = False) -> bytes:
        frame = _HEAD.pack(_WITH_DESCRIPTOR if with_descriptor else _PLAIN, len(body)) + body
        self._sent += 1
        return frame + _tag(self._send_key, self._sent, frame)

    def feed(self, data: bytes) -> None:
        self._buffer += data
        if self.keyed:
            return
        if not MAGIC.startswith(self._buffer[: len(MAGIC)]):
            raise ProtocolError("the other end is not a smalti rank")
        if len(self._buffer) >= _GREETING.size:
            self._derive_keys(bytes(self._buffer[: _GREETING.size]))
            del self._buffer[: _GREETING.size]

    def next_message(self) -> tuple[Message, bool] | None:
        """The next whole message, and whether a descriptor came with it."""
        if not self.keyed:
            return None
        if self._buffer.startswith(b"\0"):
            self._buffer = self._buffer.lstrip(b"\0")
        if len(self._buffer) < _HEAD.size:
            return None
        kind, length = _HEAD.unpack_from(self._buffer)
        if kind not in (_PLAIN, _WITH_DESCRIPTOR):
            raise ProtocolError(f"unknown kind of frame {kind}")
        if length > (MAX_BODY if self._received or self._dialed else MAX_FIRST_BODY):
            raise ProtocolError(f"a frame of {length} bytes is too long")
        end = _HEAD.size + length
        if len(self._buffer) < end + _TAG_BYTES:
            return None
        frame, tag = bytes(self._buffer[:end]), self._buffer[end : end + _TAG_BYTES]
        if not hmac.compare_digest(tag, _tag(self._receive_key, self._received + 1, frame)):
            raise ProtocolError("a frame was not signed with this job's secret")
        del self._buffer[: end + _TAG_BYTES]
        self._received += 1
        return decode(frame[_HEAD.size :]), kind == _WITH_DESCRIPTOR

    def _derive_keys(self, greeting: bytes) -> None:
        version = _GREETING.unpack(greeting)[1]
        if version != VERSION:
            raise ProtocolError(f"the other end speaks version {version} of the protocol, and this one {VERSION}")
        both = self.greeting + greeting if self._dialed else greeting + self.greeting
        dialer, acceptor = (hmac.digest(self._secret, side + both, "sha256") for side in (b"dialer", b"acceptor"))
        self._send_key, self._receive_key = (dialer, acceptor) if self._dialed else (acceptor, dialer)
        self.keyed = True


def _tag(key: bytes, number: int, frame: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8) + frame, "sha256")
