"""Just enough of ELF and PTX to refuse what a linker would accept and get wrong.

nvJitLink reports success for a symbol that is defined twice, and for a finished cubin, whose kernels it then drops.
"""

import re
import struct
from collections.abc import Iterator, Sequence

from smalti.libraries.versions import Version
from smalti.toolchain.values import COMMENT_OR_STRING, LinkInput, Ptx, RelocatableModule, ToolchainError

_RELOCATABLE = 1
_CUDA_MACHINE = 190
_SYMBOL_TABLE = 2
_GLOBAL = 1
_COMMON_SECTION = 0xFFF2

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELEASE_NOTE = re.compile(rb"\xe8\x03\0\0NVIDIA Corp\0....(..)", re.DOTALL)  # .note.nv.cuinfo, from CUDA 13 on

_FUNCTION = re.compile(r"\.visible\s+\.(?:entry|func)\s*(?:\([^()]*\))?\s*([\w$%]+)\b[^;{]*\{")
_VARIABLE = re.compile(r"\.visible\s+\.(?:global|const)\b[^;=\[]*?([\w$%]+)\s*[;=\[]")


def check_link_inputs(inputs: Sequence[LinkInput]) -> None:
    if not inputs:
        raise ToolchainError("there is nothing to link")
    defined_in: dict[str, int] = {}
    for index, module in enumerate(inputs):
        for symbol in sorted(_definitions(module, index)):
            if (first := defined_in.setdefault(symbol, index)) != index:
                raise ToolchainError(
                    f"duplicate symbol '{symbol}'",
                    f"Multiple definition of '{symbol}' in input {index}, first defined in input {first}",
                    "Rename one, or make it private to its module (static in CUDA C++, not .visible in PTX).",
                )


def _definitions(module: LinkInput, index: int) -> set[str]:
    if isinstance(module, Ptx):
        code = COMMENT_OR_STRING.sub(" ", module.text)
        return {*_FUNCTION.findall(code), *_VARIABLE.findall(code)}
    cubin = getattr(module, "cubin", None)
    if cubin is None:
        raise ToolchainError(f"input {index} is a {type(module).__name__}, not a Ptx or a RelocatableModule")
    try:
        magic, kind, machine, *_ = _HEADER.unpack_from(cubin)
        if not magic.startswith(b"\x7fELF\x02") or machine != _CUDA_MACHINE:
            raise ToolchainError(f"input {index} is not a cubin")
        if kind != _RELOCATABLE or not isinstance(module, RelocatableModule):
            raise ToolchainError(
                f"input {index} is a finished cubin, which cannot be linked again",
                remedy="Make it relocatable, with compile_to_relocatable or with nvcc -cubin -rdc=true.",
            )
        return set(_cubin_definitions(cubin))
    except (struct.error, IndexError, ValueError, OverflowError) as error:
        raise ToolchainError(f"input {index} is not a cubin, or is cut short", str(error)) from None


def origin(cubin: bytes) -> tuple[Version, int]:
    """The CUDA release that made a cubin that has passed the checks above, and the number of its architecture."""
    identification, _, _, release, _, _, _, flags, *_ = _HEADER.unpack_from(cubin)
    if identification[8] < 8:
        return divmod(release, 10), flags & 0xFF
    note = _RELEASE_NOTE.search(cubin)
    return divmod(int.from_bytes(note[1], "little"), 10) if note else (), flags >> 8 & 0xFF


def _cubin_definitions(cubin: bytes) -> Iterator[str]:
    *_, table, _, _, _, _, entry_size, count, _ = _HEADER.unpack_from(cubin)
    sections = [_SECTION.unpack_from(cubin, table + index * entry_size) for index in range(count)]
    for _, kind, _, _, offset, size, names, *_ in sections:
        if kind == _SYMBOL_TABLE:
            for name, info, _, section, _, _ in _SYMBOL.iter_unpack(cubin[offset : offset + size]):
                if info >> 4 == _GLOBAL and section not in (0, _COMMON_SECTION):
                    start = sections[names][4] + name
                    yield cubin[start : cubin.index(0, start)].decode(errors="replace")
