"""The folders in which libraries, programs and headers get installed."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from smalti.libraries.catalogue import Vendor

_LIBRARY_FOLDERS = ("lib64", "lib", "", "extras/CUPTI/lib64", "lib/intel64", "bin/x64", "bin", "Library/bin")


def existing(folders: Iterable[Path]) -> list[Path]:
    """Those that exist, each once."""
    first: dict[str, Path] = {}
    for folder in folders:
        if os.path.isdir(folder):
            first.setdefault(os.path.realpath(folder), folder)
    return list(first.values())


def listed_in(variable: str) -> list[Path]:
    """The folders in a variable such as PATH. Relative ones are left out: the working folder is not trusted."""
    return [Path(folder) for folder in os.environ.get(variable, "").split(os.pathsep) if os.path.isabs(folder)]


def wheel_folders(*names: str) -> list[Path]:
    return existing(Path(root, name) for name in names for root in sys.path if os.path.isabs(root))


def environment_roots() -> list[Path]:
    return [Path(sys.prefix), *listed_in("CONDA_PREFIX")]


def vendor_roots(vendor: Vendor) -> list[Path]:
    return [*(root for variable in vendor.variables for root in listed_in(variable)), *map(Path, vendor.roots)]


def library_folders(roots: Iterable[Path]) -> list[Path]:
    return existing(root / folder for root in roots for folder in _LIBRARY_FOLDERS)


def loader_folders() -> list[Path]:
    """What the system loader was told to search. Its first match may be a stub, and Windows' ignores PATH."""
    return existing(listed_in({"win32": "PATH", "darwin": "DYLD_LIBRARY_PATH"}.get(sys.platform, "LD_LIBRARY_PATH")))
