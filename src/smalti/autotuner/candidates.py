"""One config on its way through a search."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from smalti.kernel.kernel import Kernel
from smalti.runtime.code import Code

Config: TypeAlias = dict[str, Any]


@dataclass(eq=False)
class Candidate:
    """One config. It ends with a latency in milliseconds, or with the problem that ruled it out."""

    config: Config
    latency: float | None = None
    problem: str = ""
    kernel: Kernel | None = field(default=None, repr=False)
    code: Code | None = field(default=None, repr=False)
