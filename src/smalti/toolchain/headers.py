"""The headers that a source includes: NVIDIA's, which must be found, and the user's, which may change."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from smalti.libraries import places
from smalti.libraries.catalogue import NVIDIA
from smalti.toolchain.flags import translate
from smalti.toolchain.values import Options

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n\0]+)[">]|\w)', re.MULTILINE)


def includes_anything(source: str) -> bool:
    return _INCLUDE.search(source) is not None


def with_absolute_includes(source: str, path: Path) -> str:
    """The text of a file, fit to be compiled elsewhere. Including it instead would not do: NVRTC chokes on a BOM."""

    def absolute(include: re.Match[str]) -> str:
        header = path.absolute().parent / (include[1] or "")
        return f'#include "{header.as_posix()}"' if include[0].endswith('"') and os.path.isfile(header) else include[0]

    return f"#line 1 {json.dumps(path.name, ensure_ascii=False)}\n{_INCLUDE.sub(absolute, source)}"


@functools.cache
def cuda_include_folders(compiler_path: str, major: int) -> tuple[Path, ...]:
    """The folders of CUDA's headers of this major version, the compiler's own installation first."""
    roots = [
        Path(compiler_path).parent.parent,
        *places.wheel_folders("nvidia/cu13", "nvidia/cuda_runtime", "nvidia/cuda_nvcc", "nvidia/cuda_cccl"),
        *places.environment_roots(),
        *places.vendor_roots(NVIDIA),
    ]
    folders = places.existing(
        folder for root in roots for folder in (root / "include", *sorted(root.glob("targets/*/include")))
    )
    marks = ("cuda_fp16.h", "crt", "nv/target")
    wanted = [folder for folder in folders if any(os.path.exists(folder / mark) for mark in marks)]
    matching = [folder for folder in wanted if _major_version(folder) in (None, major)] or wanted
    return tuple(places.existing(one for folder in matching for one in (folder, folder / "cccl")))


def _major_version(folder: Path) -> int | None:
    found = re.search(r"#define CUDART_VERSION +(\d+)", _read(folder / "cuda_runtime_api.h") or "")
    return int(found[1]) // 1000 if found else None


def header_digest(source: str, flags: Iterable[str] | str | None = ()) -> str:
    """A hash of the user's own headers that the source includes, directly or not. A cached binary depends on it.

    Conditions are not evaluated, so it may cover too much. Where a macro names a header, nothing can be known,
    and the result is different each time.
    """
    translated = translate(flags, Options())
    search = [Path.cwd(), *map(Path, translated.values("-I"))]
    forced = "".join(f'#include "{name}"\n' for name in translated.values("--pre-include="))
    digest, seen, pending = hashlib.sha256(), set[str](), [(forced + source, search[0])]
    while pending:
        text, beside = pending.pop()
        for name in _INCLUDE.findall(text):
            if not name:
                return os.urandom(32).hex()
            for path in (os.path.realpath(folder / name) for folder in (beside, *search)):
                if path not in seen and (header := _read(Path(path))) is not None:
                    seen.add(path)
                    digest.update(ascii((name, header)).encode())
                    pending.append((header, Path(path).parent))
    return digest.hexdigest()


def _read(path: Path) -> str | None:
    try:
        return path.read_text("utf-8-sig", errors="surrogateescape") if path.is_file() else None
    except OSError:
        return None
