"""Where a kernel runs: a back end, and the architecture that it compiles for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from smalti.errors import CompileError

_OTHER_NAMES = {"c": "cpu", "llvm": "cpu", "rocm": "hip"}


@dataclass(frozen=True, slots=True)
class Target:
    """An empty `arch` is that of the device."""

    backend: str
    arch: str = ""

    def __str__(self) -> str:
        return f"{self.backend}/{self.arch}" if self.arch else self.backend


def parse_target(target: object) -> Target | None:
    """Read "cuda/sm_80", or TileLang's "cuda -arch=sm_80" and {"kind": "cuda", "arch": "sm_80"}. "auto" is None."""
    if target is None or isinstance(target, Target):
        return target
    if isinstance(target, Mapping) and "kind" in target:
        backend, arch = str(target["kind"]), str(target.get("arch") or target.get("mcpu") or "")
    elif isinstance(target, str) and (match := re.fullmatch(r"\s*(\w*)(?:/(\w+))?((?:\s+-\S+)*)\s*", target, re.ASCII)):
        flag = re.search(r"-(?:arch|mcpu)=(\w+)", match[3])
        backend, arch = match[1], match[2] or (flag[1] if flag else "")
    else:
        raise CompileError(
            f"{target!r:.80} is not a target", remedy='A target looks like "cuda", "cuda/sm_80" or "interpret".'
        )
    backend = backend.lower()
    if backend in ("", "auto") and not arch:
        return None
    if backend in ("c", "llvm"):
        arch = ""
    return Target(_OTHER_NAMES.get(backend, backend), "sm_90a" if arch == "sm_90" else arch)
