"""The files that commands write."""

import os
from collections.abc import Iterable
from pathlib import Path

from smalti.errors import SmaltiError
from smalti.runtime.files import replace_file

_SOURCE_SUFFIXES = (".py", ".pyi", ".pyw")


def check_output(path: Path, suffixes: tuple[str, ...], opening: bytes, sources: Iterable[Path] = ()) -> None:
    """Refuse to replace anything but an earlier output, which has one of `suffixes` or begins with `opening`."""
    target = Path(os.path.realpath(path))
    try:
        is_source = target.exists() and any(source.exists() and target.samefile(source) for source in sources)
        if is_source or {path.suffix.lower(), target.suffix.lower()}.intersection(_SOURCE_SUFFIXES):
            raise SmaltiError(f"{path} is Python source, so it is not written: name another file for the output")
        if not target.parent.is_dir():
            raise SmaltiError(f"cannot write {path}: there is no folder {target.parent}")
        if target.is_file() and target.suffix.lower() not in suffixes:
            with open(target, "rb") as file:
                if file.read(len(opening)) not in (b"", opening):
                    problem = f"{path} exists and is not a {suffixes[0]} file"
                    raise SmaltiError(f"{problem}, so it is not replaced: remove it, or name another file")
    except OSError as error:
        raise SmaltiError(f"cannot write {path}: {error.strerror}") from None


def write_text(path: Path, text: str) -> None:
    """If this fails, an older file stays as it was."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(text.encode())
        else:
            replace_file(path, text.encode())
    except OSError as error:
        raise SmaltiError(f"cannot write {path}: {error.strerror}") from None
