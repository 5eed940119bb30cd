"""Attention's running softmax, which is right for scores of any size.

A weight is exp2((score - peak) * gain). The subtraction would cost the fastest kernels 3 to 7%, so they fuse it:
exp2(score * gain - shift), where the shift is peak * gain, rounded. That rounding multiplies all of a row's weights
alike, and so cancels. But it grows with the peak, until it would overflow them. By then no two scores are close enough
for the lesser to have any weight, so such a row takes a power of two for its gain, and its shift is exact.
"""

import math

import smalti.language as T
from smalti.ops.programs.common import LOG2_E, Number, Tile

HIDDEN = -math.inf
LEAST = -(2 - 2.0**-23) * 2.0**127  # the least finite float32, so that HIDDEN - peak is never NaN
_HUGE_SHIFT = 2.0**28  # below it the rounding is a factor of 2**8 at most; above, lesser weights are under 2**-16
_LARGE_SHIFT = 2.0**10  # below it a norm's rounding is lost in that of a 16-bit weight


def gain_of(scale: float) -> float:
    """What turns a difference of scores into an exponent of 2. Never 0, which would make NaN of a hidden score."""
    return max(abs(scale) * LOG2_E, 2.0**-90)


@T.macro
def apply_sign(score: Tile, scale: float) -> None:
    """The gain is positive, so that the largest score has the largest weight."""
    if scale <= 0:
        for i, j in T.Parallel(*score.shape):
            score[i, j] *= -1 if scale else 0


class RunningSoftmax:
    """Each row's `peak`, the largest score so far, and its `mass`, the sum of its weights. Weights have `dtype`."""

    def __init__(self, rows: int, dtype: str, gain: float, fused: bool) -> None:
        self._dtype, self._gain, self._fused = dtype, gain, fused
        self._huge_gain = 2.0 ** math.ceil(math.log2(gain))  # not less than the gain, so a shift rises with its peak
        self._least = LEAST / max(self._huge_gain, 1) if fused else LEAST
        peak, mass, shift = [T.alloc_fragment((rows,), "float32") for _ in range(3)]
        self.peak, self.mass, self._shift = peak, mass, shift
        T.clear(mass)
        T.fill(peak, self._least)
        T.fill(shift, LEAST)

    def _row_gain(self, peak: Number) -> Number:
        return T.if_then_else(T.abs(peak) >= _HUGE_SHIFT / self._gain, self._huge_gain, self._gain)

    @T.macro
    def absorb(self, score: Tile, weight: Tile, mixed: Tile) -> None:
        """Turn a tile of scores into weights, and bring what has been summed so far to their scale."""
        (rows, cols), peak, mass, shift = score.shape, self.peak, self.mass, self._shift
        old, decay, new_mass = [T.alloc_fragment((rows,), "float32") for _ in range(3)]
        T.copy(shift if self._fused else peak, old)
        T.reduce_max(score, peak, dim=1, clear=False)
        for i in T.Parallel(rows):
            if self._fused:
                shift[i] = T.ieee_mul(peak[i], self._row_gain(peak[i]))
                decay[i] = T.exp2(T.min(old[i] - shift[i], 0))  # the bound lets the compiler sum the mass late
            else:
                decay[i] = T.exp2((old[i] - peak[i]) * self._gain)
        for i, j in T.Parallel(rows, cols):
            if self._fused:
                score[i, j] = T.exp2(T.fma(score[i, j], self._row_gain(peak[i]), -shift[i]))
            else:
                score[i, j] = T.exp2((score[i, j] - peak[i]) * self._gain)
        T.reduce_sum(score, new_mass, dim=1)
        for i in T.Parallel(rows):
            mass[i] = mass[i] * decay[i] + new_mass[i]
        T.copy(score, weight)
        for i, j in T.Parallel(*mixed.shape):
            mixed[i, j] *= decay[i]

    @T.macro
    def finish(self, mixed: Tile) -> tuple[Tile, Tile]:
        """Divide by the mass, and give each row's base and norm: a weight is exp2((score - base) * gain - norm).

        The base is the peak where one number would lose the mass beside it. Usually it is 0, and can be skipped.
        """
        (rows, cols), peak, mass = mixed.shape, self.peak, self.mass
        base, norm = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")
        large = 0.0 if self._dtype == "float32" else _LARGE_SHIFT / self._gain
        for i in T.Parallel(rows):
            is_blind = mass[i] == 0 and peak[i] == self._least
            excess = T.fma(peak[i], self._row_gain(peak[i]), -self._shift[i]) if self._fused else T.float32(0)
            base[i] = T.if_then_else(T.abs(peak[i]) > large and not is_blind, peak[i], 0)
            norm[i] = T.if_then_else(is_blind, 0, (peak[i] - base[i]) * self._gain + (T.log2(mass[i]) - excess))
            # The mass counts the peak's weight as the gemm saw it, so that a row with no other gives just its value.
            top = T.exp2(excess)
            mass[i] = T.if_then_else(is_blind, 1, mass[i] + (T.float32(T.cast(top, self._dtype)) - top))
        for i, j in T.Parallel(rows, cols):
            mixed[i, j] /= mass[i]
        return base, norm
