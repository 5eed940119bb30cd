"""The user's C source, after the type names that it expects and a compiler with no headers lacks."""

import re

from smalti import ir
from smalti.compiler.emit import names
from smalti.ir import walk
from smalti.ir.dtypes import BFLOAT16, FLOAT16

_SIZED = {"8": "char", "16": "short", "32": "int", "64": "long"}
_NAMES = {
    **{f"u{kind}": f"typedef unsigned {kind} u{kind};" for kind in ("char", "short", "int")},
    **{f"int{bits}_t": f"typedef signed {kind} int{bits}_t;" for bits, kind in _SIZED.items()},
    **{f"uint{bits}_t": f"typedef unsigned {kind} uint{bits}_t;" for bits, kind in _SIZED.items()},
    "TL_DEVICE": "#define TL_DEVICE __forceinline__ __device__",
}
_CUDA_NAMES = {
    "half_t": "#ifndef CUTLASS_DEVICE\ntypedef __half half_t;\n#endif",
    "bfloat16_t": "#ifndef CUTLASS_DEVICE\ntypedef __nv_bfloat16 bfloat16_t;\n#endif",
    "CUtensorMap": "typedef struct CUtensorMap_st CUtensorMap;",
}
_IN_TEMPLATES = {"half_t", "bfloat16_t", "TL_DEVICE"}  # which TileLang's own headers define
_CUDA_HALVES = """\
#if __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else  // without NVIDIA's headers, 16-bit floats can still be moved
struct __half { unsigned short bits; };
struct __nv_bfloat16 { unsigned short bits; };
typedef __half half;
#endif"""


def print_preludes(program: ir.Program, backend: str) -> str:
    """A name is supplied only if the source uses it and does not define it."""
    own = "".join(f"{text}\n\n" for text in dict.fromkeys(kernel.prelude for kernel in program.kernels) if text)
    calls = [extern for kernel in program.kernels for extern in walk.find(kernel.body, ir.Extern)]
    used = names.identifiers(" ".join([own, *(extern.function for extern in calls)]))
    passed = {each.buffer.dtype for extern in calls for each in extern.arguments if isinstance(each, ir.Address)}
    defined = set(re.findall(r"(?:\btypedef\b[^;]*\b(?=\w+\s*;)|\b(?:using|struct|define)\s+)(\w+)", own))
    defined |= _IN_TEMPLATES if re.search(r'include\s*["<]tl_templates/', own) else set()
    known = _NAMES | _CUDA_NAMES if backend == "cuda" else _NAMES
    lines = [text for name, text in known.items() if name in used - defined]
    if backend == "cuda" and not defined & {"half", "__half", "__nv_bfloat16"}:
        if passed & {FLOAT16, BFLOAT16} or any(re.search("half|bfloat16", name) for name in used):
            lines.insert(0, _CUDA_HALVES)
    return "".join(f"{line}\n" for line in lines) + own
