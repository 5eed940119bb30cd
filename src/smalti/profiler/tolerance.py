"""When a result counts as right.

A fixed `atol` accepts anything, zeros included, once the results are smaller than it. So it follows the size of the
expected values. An element's size is that of its neighbours, since one that is small by cancellation has their
rounding error: it is the geometric mean of its row, scaled by how its column compares with the others.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from smalti.profiler.compare import Pair, dtype_name, float_facts, library_of, shape_mismatch
from smalti.profiler.timers import ProfilerError

_DEFAULT = 0.01  # rtol, the largest atol, and the share of elements that may miss them
_ATOL_PER_SIZE = 0.04
_GIVEN_ATOL_PER_SIZE = 0.25
_NEAR_MISS = 0.05  # of the largest value nearby
_SHORTEST_ROW = 16  # fewer values give no reliable size
_FEWEST_WRONG_IN_A_LINE = 12  # cancellation may make fewer wrong by chance
_SAMPLES = 1 << 16


@dataclass(frozen=True, slots=True)
class Tolerance:
    """None stands for a default that depends on the result. docs/tuning.md has the rules.

    With `by_line`, it asks instead that each row and column be right at its own size, however small, zero included.
    A right kernel may fail that where a whole line cancels, as the first query's gradient does in causal attention.
    """

    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    inputs_are_whole: bool = False
    by_line: bool = False

    def __post_init__(self) -> None:
        if not all(value is None or value >= 0 for value in (self.rtol, self.atol, self.max_mismatched_ratio)):
            raise ProfilerError("rtol, atol and max_mismatched_ratio must be numbers that are not negative")

    def for_inputs(self, inputs: Iterable[Any]) -> "Tolerance":
        """Where no input is a float, no rounding can make an integer one off."""
        kinds = (dtype_name(each) if hasattr(each, "dtype") else type(each).__name__ for each in inputs)
        return replace(self, inputs_are_whole=not any("float" in kind for kind in kinds))

    def mismatch(self, actual: Any, expected: Any, perturbed: Callable[[], Any] = lambda: None) -> str:
        """How the two differ, or "".

        `perturbed` gives what is expected from inputs that are one rounding off, or None. It is called only after a
        mismatch, to tell small results from results that are nothing but rounding error.
        """
        if how := shape_mismatch(actual, expected):
            return how
        pair, dtype = Pair(actual, expected), dtype_name(actual)
        if not len(pair.expected):
            return ""
        with np.errstate(all="ignore"):
            if "float" not in dtype and "complex" not in dtype:
                return self._integer_mismatch(pair)
            compare = self._line_mismatch if self.by_line else self._float_mismatch
            if (how := compare(pair, dtype, None)) and (other := perturbed()) is not None:
                if not shape_mismatch(actual, other):
                    how = compare(pair, dtype, abs(Pair(actual, other).expected - pair.expected))
        return how

    def _integer_mismatch(self, pair: Pair) -> str:
        rtol, atol = self.rtol or 0, self.atol or 0
        limit = atol + rtol * abs(pair.expected)
        return self._beyond(pair, limit, limit + (not self.inputs_are_whole), f"atol={atol}, rtol={rtol}")

    def _float_mismatch(self, pair: Pair, dtype: str, sensitivity: Any) -> str:
        xp, facts = library_of(pair.expected), float_facts(dtype)
        rtol, atol = (_DEFAULT if value is None else value for value in (self.rtol, self.atol))
        magnitude = _rows(abs(pair.expected), pair.shape)
        size, peak = _sizes(magnitude), xp.amax(magnitude, 1)[:, None]
        peak = xp.where(peak > 0, peak, size)
        if self.atol is None:
            absolute = _ATOL_PER_SIZE * size
            magnitude = xp.maximum(magnitude, xp.minimum(2 * size, peak).clip(max=_size_of_the_smallest(magnitude)))
        elif atol <= _DEFAULT:  # often written out of habit, whatever the results' size
            absolute = _GIVEN_ATOL_PER_SIZE * size
        else:
            absolute = xp.where(atol > 0.8 * peak, _GIVEN_ATOL_PER_SIZE * size, atol)
        if sensitivity is not None:
            sensitivity = _rows(sensitivity, pair.shape)
            is_noise = xp.amax(sensitivity, 1)[:, None] > peak / 4
            absolute = xp.where(is_noise, atol, absolute + 4 * sensitivity)
        limit = absolute.clip(min=_underflow(facts)).clip(max=atol) + rtol * magnitude
        largest = xp.maximum(xp.minimum(peak, 10 * size), xp.exp(xp.log(size).mean()))
        near = limit + max(_NEAR_MISS, float(facts.eps)) * xp.where(xp.isfinite(largest), largest, 0)
        text = f"rtol={rtol}, and atol={atol} cut to the size of the results"
        return self._beyond(pair, limit.reshape(-1), near.reshape(-1), text)

    def _line_mismatch(self, pair: Pair, dtype: str, sensitivity: Any) -> str:
        """A line is wrong if most of its elements are, of those that are not zero on both sides."""
        facts, atol = float_facts(dtype), self.atol or 0
        share = max(_NEAR_MISS, 2 * float(facts.eps), self.rtol or 0)
        limit = share * abs(pair.expected) + max(_underflow(facts), atol if atol > _DEFAULT else 0)
        limit = limit if sensitivity is None else limit + 4 * sensitivity
        wrong = (abs(pair.actual - pair.expected) > limit).reshape(pair.shape)
        counted = (((pair.actual != 0) | (pair.expected != 0)) & (abs(pair.expected) < np.inf)).reshape(pair.shape)
        for axis in range(len(pair.shape)):
            count = wrong.sum(axis)
            if lines := int(((count >= _FEWEST_WRONG_IN_A_LINE) & (2 * count > counted.sum(axis))).sum()):
                return f"in {lines} of the lines along axis {axis}, most elements are off by more than {share:.0%}"
        return ""

    def _beyond(self, pair: Pair, limit: Any, near: Any, text: str) -> str:
        """By default a few elements may miss `limit`, but none may miss `near`."""
        if self.max_mismatched_ratio is not None:
            return pair.mismatch(limit, text, self.max_mismatched_ratio)
        if how := pair.mismatch(limit, text, _DEFAULT):
            return how
        how = pair.mismatch(near, "rounding explains", 0)
        return how and f"{how}. If ties may fall either way, give max_mismatched_ratio"


def _underflow(facts: Any) -> float:
    return max(float(facts.smallest_subnormal), float(np.finfo(np.float32).tiny) if facts.bits <= 32 else 0)


def _rows(flat: Any, shape: tuple[int, ...]) -> Any:
    """As a matrix whose rows are the last axis, if that is long enough. What is not finite becomes 0."""
    xp = library_of(flat)
    length = shape[-1] if shape and shape[-1] >= _SHORTEST_ROW else len(flat)
    return xp.where(xp.isfinite(flat), flat, 0).reshape(-1, length)


def _sizes(magnitude: Any) -> Any:
    """Each element's size. Zeros do not count, and with nothing else the size is infinite."""
    xp, counted = library_of(magnitude), magnitude > 0
    if not counted.any():
        return magnitude + np.inf
    logs = xp.log(xp.where(counted, magnitude, 1))
    in_row, in_column = counted.sum(1)[:, None], counted.sum(0)
    rows = xp.where(in_row > 0, logs.sum(1)[:, None] / in_row, logs.sum() / counted.sum())
    columns = xp.where(in_column >= _SHORTEST_ROW, ((logs - rows) * counted).sum(0) / in_column, 0)
    return xp.exp(rows + columns)


def _size_of_the_smallest(magnitude: Any) -> float:
    """For normal values, about their size. Unlike a mean, it is not raised by a mask's huge fill value."""
    values = magnitude[magnitude > 0]
    sample = values[:: len(values) // _SAMPLES + 1].tolist()
    return 100 * float(np.quantile(sample, 0.01)) if sample else 0.0
