"""Sets of a block's threads."""

from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

_REMEMBERED = 1024


class Lanes:
    """Some threads of a block, in order. Sets are interned, so that what is worked out about one is kept."""

    def __init__(self, mask: Array, known: "dict[bytes, Lanes]") -> None:
        self.mask = mask
        self.ids = np.flatnonzero(mask)
        self.count = len(self.ids)
        first, last = int(self.ids[0]), int(self.ids[-1])
        self.select: slice | Array = slice(first, last + 1) if last - first + 1 == self.count else self.ids
        self._known = known
        self._groups: dict[int, tuple[list[Array], bool]] = {}

    @staticmethod
    def every(threads: int) -> "Lanes":
        return Lanes(np.ones(threads, bool), {})

    def _intern(self, mask: Array) -> "Lanes":
        key = mask.tobytes()
        if (lanes := self._known.get(key)) is None:
            if len(self._known) == _REMEMBERED:
                self._known.clear()
            lanes = self._known[key] = Lanes(mask, self._known)
        return lanes

    def where(self, chosen: Array) -> "Lanes":
        """Those of these threads that are chosen; at least one must be."""
        return self._intern(self.widen(chosen))

    def __or__(self, other: "Lanes") -> "Lanes":
        return self._intern(self.mask | other.mask)

    def widen(self, values: Array) -> Array:
        """From a value for each of these threads, one for each thread of the block; the others get zero."""
        if self.count == len(self.mask):
            return values
        wide = np.zeros(len(self.mask), values.dtype)
        wide[self.select] = values
        return wide

    def each(self, value: Any) -> Array:
        """A value for each of these threads, from one that may be the same for all."""
        return value if type(value) is np.ndarray and value.ndim else np.full(self.count, value)

    def _grouped(self, size: int) -> tuple[list[Array], bool]:
        if size not in self._groups:
            groups = np.split(self.ids, np.flatnonzero(np.diff(self.ids // size)) + 1)
            whole = all(len(group) == min(size, len(self.mask) - group[0] // size * size) for group in groups)
            self._groups[size] = groups, whole
        return self._groups[size]

    def groups(self, size: int) -> list[Array]:
        """These threads, by warp or by warpgroup."""
        return self._grouped(size)[0]

    def fills(self, size: int) -> bool:
        """Whether each warp or warpgroup that is here at all is here with every thread that it has."""
        return self._grouped(size)[1]

    @cached_property
    def text(self) -> str:
        runs = np.split(self.ids, np.flatnonzero(np.diff(self.ids) != 1) + 1)
        parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        return f"thread{'s' * (self.count > 1)} {', '.join(parts[:4])}{', ...' * (len(parts) > 4)}"
