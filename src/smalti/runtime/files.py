"""Writing a file in one step."""

import contextlib
import os
import shutil


def replace_file(path: str | os.PathLike[str], data: bytes) -> None:
    """If anything fails, what was there stays. A symbolic link is followed, and the file keeps its permissions."""
    target = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(target), f"smalti-{os.urandom(4).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, partial)
        os.replace(partial, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)
