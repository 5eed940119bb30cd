"""The user's headers, and the files that a kernel is linked with."""

import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

_NANOSECONDS_TO_SETTLE = 2 * 10**9  # the coarsest file systems' times


class Files:
    """Files as they are now. `digest` is a hash of their contents, and `stamps` tell each write from the last."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = sorted(paths)
        self.stamps = self._stamps()
        self.digest = self._digest()
        self._is_settled = False

    def are_unchanged(self) -> bool:
        """Two writes in one tick of the clock may have one stamp, so the contents are read until that tick is past."""
        now = time.time_ns()
        if self._stamps() != self.stamps:
            return False
        if not self._is_settled:
            if self._digest() != self.digest:
                return False
            self._is_settled = all(now - stamp[0] > _NANOSECONDS_TO_SETTLE for stamp in self.stamps if stamp)
        return True

    def _stamps(self) -> list[tuple[int, ...]]:
        return [_stamp(path) for path in self.paths]

    def _digest(self) -> str:
        contents = [Path(path).read_bytes() for path in self.paths if os.access(path, os.R_OK)]
        return hashlib.sha256(repr(contents).encode()).hexdigest()


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
