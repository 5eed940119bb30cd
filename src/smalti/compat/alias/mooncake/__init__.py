"""Mooncake's package, with smalti's process group. Its other modules come from an installed Mooncake, if any."""

import importlib
import pkgutil
from typing import Any

__path__ = pkgutil.extend_path(__path__, __name__)


def __getattr__(name: str) -> Any:
    if name not in ("BufferPool", "RegisteredBufferPool"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.buffer_pool"), name)
