"""The user's names and texts, made safe to stand in generated source."""

import os
import re
from collections.abc import Iterable

from smalti.errors import Span
from smalti.ir import values

HELPER_PREFIX = "sm_"

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class co_await
co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default defined delete
do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace
new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires restrict
return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true try
typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
_BUILT_IN = """
assert blockDim blockIdx complex errno gridDim i386 isfinite isinf isnan linux main math_errhandling
memcpy printf stderr stdin stdout threadIdx unix warpSize
"""
_FUNCTIONS = values.MATH | {"fabs", "fmax", "fmin", "rint"}
C_RESERVED = frozenset((*_KEYWORDS.split(), *_BUILT_IN.split(), *_FUNCTIONS, *(f"{name}f" for name in _FUNCTIONS)))


def identifiers(source: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", source))


class Names:
    """Hands out identifiers that resemble the user's, and differ from each other and from all that is reserved."""

    def __init__(self, reserved: Iterable[str] = C_RESERVED) -> None:
        self._reserved = frozenset(reserved)
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        stem = "_".join(re.findall("[A-Za-z0-9]+", wish))[:60].rstrip("_")
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        while True:
            count = self._counts[stem] = self._counts.get(stem, 0) + 1
            name = stem if count == 1 else f"{stem}_{count}"
            # No keyword, helper or header's macro ends in an underscore.
            if name in self._reserved or name.startswith((HELPER_PREFIX, "cuda")) or _may_be_macro(name):
                name += "_"
            if name not in self._taken and name not in self._reserved:
                self._taken.add(name)
                return name


def _may_be_macro(name: str) -> bool:
    return len(name) > 2 and name.isupper()


def string_literal(text: str) -> str:
    """A C string literal in ASCII, with the text's UTF-8 bytes."""
    escapes = {'"': r"\"", "\\": r"\\", "\n": r"\n", "?": r"\?"}
    characters = map(chr, text.encode(errors="backslashreplace"))
    return '"' + "".join(escapes.get(c) or (c if " " <= c <= "~" else f"\\{ord(c):03o}") for c in characters) + '"'


def file_name(span: Span | None) -> str:
    """Folders stay out, so that the source is the same wherever the user's project lies."""
    return os.path.basename(span.file) if span else ""


def remark(span: Span) -> str:
    """The user's line, as the text of a one-line comment."""
    text = re.sub(r"[^ -~]", "?", f"{file_name(span)}:{span.line}: {span.text[:100]}")
    return text.rstrip("\\ /?:")  # a backslash at the end, or its trigraph, would swallow the next line
