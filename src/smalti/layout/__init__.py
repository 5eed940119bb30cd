"""Layouts: which register, or which byte of shared memory, holds each element of a tile."""

from smalti.layout.fragment import Digit, FragmentLayout, Table, placed
from smalti.layout.hints import *  # noqa: F403
from smalti.layout.making import fitted, replicated, spread, widened
from smalti.layout.shared import SharedLayout

__all__ = ["Digit", "FragmentLayout", "SharedLayout", "Table", "fitted", "placed", "replicated", "spread", "widened"]
