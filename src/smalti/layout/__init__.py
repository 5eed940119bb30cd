"""Layouts: which register, or which byte of shared memory, holds each element of a tile."""

import importlib
from typing import Any

from smalti.layout.fragment import Digit, FragmentLayout, Table, placed
from smalti.layout.hints import *  # noqa: F403
from smalti.layout.making import fitted, replicated, spread, widened
from smalti.layout.shared import SharedLayout

__all__ = ["Digit", "FragmentLayout", "SharedLayout", "Table", "fitted", "placed", "replicated", "spread", "widened"]


def __getattr__(name: str) -> Any:
    """TileLang keeps the language's two layout classes here too."""
    if name not in ("Fragment", "Layout"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("smalti.language"), name)
