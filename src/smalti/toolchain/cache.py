"""The disk cache: named parts under a key, shared by any number of processes.

An entry is one file, written under another name and published by one rename, so a reader sees all of one writer's
work or none. It holds MAGIC, the SHA-256 of the key's hash and the rest of the file, one line of JSON with each part's
size, and the parts. A lock only saves duplicate work: nothing relies on it for being right. No fault of the disk
reaches the caller, who then just builds.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import stat
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

Key: TypeAlias = Iterable[str | bytes]
Parts: TypeAlias = Mapping[str, bytes]

MAGIC = b"smalti cache 1\n"
DEFAULT_LIMIT = 2 << 30

_OURS = re.compile(r"[0-9a-f]{64}\.(entry|lock|[0-9a-f]{16}\.partial)")
_SECONDS_UNTIL_ABANDONED = 3600
_SECONDS_TO_WAIT_FOR_A_PEER = 120
_TRIMS_PER_LIMIT = 64
_NOT_THE_COMPILER = {"__pycache__", "cli", "distributed", "explain", "ffi", "native", "ops", "simulate"}


class CacheWarning(UserWarning):
    """The disk cache cannot be used as configured, so kernels will be compiled again."""


@dataclass(frozen=True, slots=True)
class CacheInfo:
    folder: Path
    entries: int
    size: int
    limit: int
    problem: str  # why it is not used, if it is not


def cached(key: Key, build: Callable[[], Parts], fresh: Callable[[Parts], bool] | None = None) -> Parts:
    """`DiskCache().fetch`: the cache that the environment describes."""
    return DiskCache().fetch(key, build, fresh)


@functools.cache
def package_digest() -> str:
    """A hash of the compiler's own source, for keys: a changed compiler must not reuse what the old one built."""
    parts: list[str | bytes] = []
    for folder, inner, names in os.walk(os.path.dirname(os.path.dirname(__file__))):
        inner[:] = sorted(set(inner) - _NOT_THE_COMPILER)
        for name in sorted(name for name in names if not name.endswith((".so", ".pyd"))):
            with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as file:
                parts += name, file.read()
    return _hash(parts)


class DiskCache:
    """By default the folder is SMALTI_CACHE_DIR and the limit SMALTI_CACHE_SIZE. A limit of 0 turns it off."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, limit: int | None = None) -> None:
        self.folder = Path(os.path.expanduser(folder or _configured_folder()))
        self.limit = _configured_limit() if limit is None else limit

    def fetch(self, key: Key, build: Callable[[], Parts], fresh: Callable[[Parts], bool] | None = None) -> Parts:
        """The stored parts, if `fresh` accepts them. Else one process builds and stores them while others wait."""
        name = _hash(key)
        if not self._usable():
            return build()
        if (parts := self._read(name)) is not None and (fresh is None or fresh(parts)):
            return parts
        with _exclusive(self.folder / f"{name}.lock"):
            if (parts := self._read(name)) is None or not (fresh is None or fresh(parts)):
                parts = build()
                self._write(name, parts)
        return parts

    def get(self, key: Key) -> Parts | None:
        return self._read(_hash(key)) if self._usable() else None

    def put(self, key: Key, parts: Parts) -> None:
        if self._usable():
            self._write(_hash(key), parts)

    def info(self) -> CacheInfo:
        files = self._files()
        entries = sum(path.suffix == ".entry" for path, _ in files)
        problem = self._problem() if self.limit else "it is turned off"
        if not problem and os.path.isdir(self.folder) and not os.access(self.folder, os.W_OK):
            problem = "it is read-only, so nothing new is stored"
        return CacheInfo(self.folder, entries, sum(status.st_size for _, status in files), self.limit, problem)

    def clear(self) -> int:
        """Remove the cache's own files, and no others. Return how many entries went."""
        return sum(_remove(path) and path.suffix == ".entry" for path, _ in self._files())

    def _usable(self) -> bool:
        if not self.limit:
            return False
        with contextlib.suppress(OSError, ValueError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if problem := self._problem():
            _warn(f"the kernel cache in {self.folder} is not used: {problem}")
        return not problem

    def _problem(self) -> str:
        try:
            return "" if stat.S_ISDIR(self.folder.stat().st_mode) else "it is not a folder"
        except FileNotFoundError:
            return ""
        except (OSError, ValueError) as error:
            return str(error)

    def _read(self, name: str) -> Parts | None:
        path = self.folder / f"{name}.entry"
        try:
            with open(os.open(path, os.O_RDONLY | _flags("O_NONBLOCK", "O_BINARY")), "rb") as file:
                status = os.fstat(file.fileno())
                if not _trusted(status) or status.st_size > self.limit:
                    return None
                parts = _decode(name, file.read())
        except (OSError, ValueError):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # trimming keeps what was used last
        return parts

    def _write(self, name: str, parts: Parts) -> None:
        data = _encode(name, parts)
        if len(data) > self.limit:
            return
        partial = self.folder / f"{name}.{os.urandom(8).hex()}.partial"
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _flags("O_BINARY"), 0o600), "wb") as file:
                file.write(data)
            os.replace(partial, self.folder / f"{name}.entry")
        except OSError as error:
            _remove(partial)
            _warn(f"the kernel cache in {self.folder} cannot be written: {error.strerror}")
            return
        # Listing a large cache costs more than a write, so do it once for each 64th of the limit, on average.
        if int.from_bytes(os.urandom(8)) % self.limit < len(data) * _TRIMS_PER_LIMIT:
            self._trim()

    def _trim(self) -> None:
        """Remove the entries used least recently, and what killed processes left behind."""
        room, now = self.limit, time.time()
        for path, status in sorted(self._files(), key=lambda file: -file[1].st_mtime_ns):
            if path.suffix == ".entry":
                room -= status.st_size
            if room < 0 if path.suffix == ".entry" else now - status.st_mtime > _SECONDS_UNTIL_ABANDONED:
                _remove(path)

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        files = []
        with contextlib.suppress(OSError, ValueError):
            for name in filter(_OURS.fullmatch, os.listdir(self.folder)):
                with contextlib.suppress(OSError):
                    files.append((self.folder / name, os.lstat(self.folder / name)))
        return files


def _hash(key: Key) -> str:
    digest = hashlib.sha256(MAGIC)
    for item in [key] if isinstance(key, str | bytes) else key:
        data = item.encode(errors="surrogatepass") if isinstance(item, str) else item
        digest.update(len(data).to_bytes(8) + data)
    return digest.hexdigest()


def _encode(name: str, parts: Parts) -> bytes:
    body = b"".join([json.dumps({part: len(data) for part, data in parts.items()}).encode(), b"\n", *parts.values()])
    return MAGIC + hashlib.sha256(name.encode() + body).digest() + body


def _decode(name: str, data: bytes) -> Parts:
    body = data[len(MAGIC) + 32 :]
    if not data.startswith(MAGIC + hashlib.sha256(name.encode() + body).digest()):
        raise ValueError("damaged")
    start = body.index(b"\n") + 1
    parts = {}
    for part, size in json.loads(body[:start]).items():
        parts[part] = body[start : start + size]
        start += size
    return parts


def _trusted(status: os.stat_result) -> bool:
    """An entry is code that will run, so only this user, or root, may have been able to write it."""
    if sys.platform == "win32":
        return True
    return stat.S_ISREG(status.st_mode) and status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


@contextlib.contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    """Hold a lock that dies with its process. Go on without it if locks do not work here, or the holder is stuck."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
                stack.callback(os.close, lock)
                deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_PEER
                while time.monotonic() < deadline:
                    try:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        time.sleep(0.01)
                    else:
                        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # a child forked meanwhile shares it
                        stack.callback(_remove, path)
                        break
        yield


def _flags(*names: str) -> int:
    """Those of these flags that the platform has."""
    return sum(getattr(os, name, 0) for name in names)


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True


def _warn(message: str) -> None:
    with contextlib.suppress(CacheWarning):  # even under -W error, the cache must not fail a compile
        warnings.warn(message, CacheWarning, stacklevel=1)


def _configured_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return os.environ.get("SMALTI_CACHE_DIR") or os.path.join(home, "smalti")


def _configured_limit() -> int:
    setting = os.environ.get("SMALTI_CACHE_SIZE", "").strip()
    if size := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([KMGT])i?)?B?", setting, re.IGNORECASE):
        return int(float(size[1]) * (1 << 10 * " KMGT".index((size[2] or " ").upper())))
    if setting:
        _warn(f"SMALTI_CACHE_SIZE is {setting!r}, which is not a size such as 500M or 4G, so the default holds")
    return DEFAULT_LIMIT
