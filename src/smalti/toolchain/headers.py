"""The headers that a source includes: NVIDIA's and TileLang's, which must be found, and the user's, which change."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from pathlib import Path

from smalti.libraries import places
from smalti.libraries.catalogue import NVIDIA
from smalti.toolchain.flags import translate
from smalti.toolchain.values import CudaSource, Options

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n\0]+)[">]|\w)', re.MULTILINE)
_DEFINED_TEXT = re.compile(r'^[ \t]*#[ \t]*define[ \t]+\w+[ \t=]+["<]([^">\n\0]+)[">]', re.MULTILINE)
_TESTED = re.compile(r'__has_include[ \t]*\([ \t]*["<]([^">\n\0]+)[">]')
_COMMENT = re.compile(r'("[^"\n]*"|//[^\n]*)|/\*.*?\*/', re.DOTALL)  # or what could seem to open one
_SEARCH_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_HEADER_NAME = re.compile(r"(?<![\w./-])[\w./-]+\.(?:h|hh|hpp|hxx|cuh|inc|inl|def|c|cu)\b")
_WORD = re.compile(r"\w+")
_IN_TILELANG = ("tl_templates/", "cutlass/", "cute/")


def includes_anything(source: str) -> bool:
    return bool(_included(source))


def _included(text: str) -> list[str]:
    """The headers' names, with "" where a macro gives one. A directive may hold comments and span lines."""
    plain = _COMMENT.sub(lambda match: match[1] or " ", text.replace("\\\n", ""))
    return list(dict.fromkeys(_INCLUDE.findall(text) + _INCLUDE.findall(plain)))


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


def tilelang_include_folders(source: str, flags: Iterable[str] | str | None) -> list[Path]:
    """The folders of TileLang's templates and its CUTLASS, if the user includes those and gives no path to them."""
    return _folders_for_missing(source, _headers(source, flags)[0])


def _folders_for_missing(source: str, headers: Mapping[str, tuple[str, str]]) -> list[Path]:
    wanted = {name for text in (source, *(text for _, text in headers.values())) for name in _included(text)}
    if not any(name.startswith(_IN_TILELANG) for name in wanted - {name for name, _ in headers.values()}):
        return []
    named = [*places.listed_in("TL_TEMPLATE_PATH"), *places.listed_in("TL_CUTLASS_PATH")]
    return places.existing([*named, *places.wheel_folders("tilelang/src", "tilelang/3rdparty/cutlass/include")])


def header_digest(source: str, flags: Iterable[str] | str | None = ()) -> str:
    """A hash of the user's own headers that the source includes, directly or not. A cached binary depends on it.

    Conditions are not evaluated, so it may cover too much. Where a macro names a header, nothing can be known,
    and the result is different each time.
    """
    headers, _, is_complete = _headers(source, flags)
    installed = [(str(folder), folder.stat().st_mtime_ns) for folder in _folders_for_missing(source, headers)]
    covered = ascii([*headers.values(), *installed])
    return hashlib.sha256(covered.encode()).hexdigest() if is_complete else os.urandom(32).hex()


def user_files(source: str, flags: Iterable[str] | str | None, link: object) -> set[str]:
    """The paths of the headers that `header_digest` covers, of the files in `link`, and of the headers of those.

    Among them are the paths at which a new file would be included.
    """
    items = link if isinstance(link, list | tuple) else [link]
    linked = [os.path.abspath(item) for item in items if isinstance(item, str | os.PathLike)]
    texts = [source, *(item.text for item in items if isinstance(item, CudaSource))]
    texts += [f'#include "{path}"' for path in linked if path.endswith(".cu")]
    text = "\n".join(texts)
    headers, vacant, is_complete = _headers(text, flags) if flags or any(texts) else ({}, set(), True)
    if not is_complete:
        code = "\n".join([text, *translate(flags, Options()).values("-D"), *(each for _, each in headers.values())])
        words, folders = set(_WORD.findall(code)), {*_search_path(flags), *(Path(path).parent for path in headers)}
        names = {*_HEADER_NAME.findall(code), *(path for folder in folders for path in _nameable(words, folder))}
        headers, vacant, _ = _headers(text + "".join(f'\n#include "{name}"' for name in sorted(names)), flags)
    return {*linked, *headers, *vacant}


def search_state() -> tuple[str | None, ...]:
    """What decides where headers are looked for, besides the flags."""
    return os.getcwd(), *map(os.environ.get, _SEARCH_VARIABLES)


def _search_path(flags: Iterable[str] | str | None) -> list[Path]:
    translated = translate(flags, Options())
    folders = os.pathsep.join(os.environ.get(name, "") for name in _SEARCH_VARIABLES).split(os.pathsep)
    return [Path.cwd(), *map(Path, filter(None, [*translated.values("-iquote"), *translated.values("-I"), *folders]))]


def _nameable(words: Set[str], top: Path) -> Iterator[str]:
    """The files that a macro could name: every header in the folders whose names are made of these words."""
    for folder, inner, files in os.walk(top.absolute()):
        inner[:] = [name for name in inner if words >= set(_WORD.findall(name))]
        yield from (os.path.join(folder, name) for name in files if _HEADER_NAME.fullmatch(name))


def _headers(source: str, flags: Iterable[str] | str | None) -> tuple[dict[str, tuple[str, str]], set[str], bool]:
    """Each header's name and text by its path, the paths where one may yet appear, and whether that is surely all.

    Where a macro names a header, any quoted text in a definition may be its name.
    """
    translated, search = translate(flags, Options()), _search_path(flags)
    first_files = [*translated.values("-imacros"), *translated.values("--pre-include=")]
    forced = "".join(f'#include "{name}"\n' for name in first_files)
    defined = "".join(f"#define {value}\n" for value in translated.values("-D"))
    found: dict[str, tuple[str, str]] = {}
    vacant: set[str] = set()
    is_complete, seen, pending = True, set[tuple[str, str]](), [(forced + defined + source, search[0])]
    while pending:
        text, beside = pending.pop()
        names, tested = _included(text), _TESTED.findall(text)
        is_complete &= all(names)
        for name in filter(None, names + tested + _DEFINED_TEXT.findall(text)):
            paths = [folder / name for folder in (beside, *search)]
            first = next((at for at, path in enumerate(paths) if os.path.isfile(path)), len(paths) * (name in tested))
            vacant.update(str(path.absolute()) for path in paths[:first])
            for path in paths:
                place = os.path.realpath(path.parent), os.path.realpath(path)
                if place not in seen and (header := _read(path)) is not None:
                    seen.add(place)
                    found[str(path.absolute())] = name, header
                    pending += [(header, folder) for folder in dict.fromkeys((path.parent, Path(place[1]).parent))]
    return found, vacant, is_complete


def _read(path: Path) -> str | None:
    try:
        return path.read_text("utf-8-sig", errors="surrogateescape") if path.is_file() else None
    except OSError:
        return None
