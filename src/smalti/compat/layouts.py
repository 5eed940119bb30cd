"""The named layouts that programs give to `T.annotate_layout`. The compiler picks a buffer's layout from its uses."""

from dataclasses import dataclass
from typing import Any

__all__ = [
    "make_full_bank_swizzled_layout",
    "make_fully_replicated_layout_fragment",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_mma_swizzle_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_volta_swizzled_layout",
    "make_wgmma_swizzled_layout",
]


@dataclass(frozen=True, slots=True)
class LayoutHint:
    shape: tuple[Any, ...]


def make_swizzled_layout(buffer: Any, *options: Any, **keywords: Any) -> LayoutHint:
    """A hint that is accepted for any buffer, and changes nothing."""
    return LayoutHint(tuple(buffer.shape))


make_full_bank_swizzled_layout = make_half_bank_swizzled_layout = make_swizzled_layout
make_quarter_bank_swizzled_layout = make_volta_swizzled_layout = make_wgmma_swizzled_layout = make_swizzled_layout
make_fully_replicated_layout_fragment = make_linear_layout = make_mma_swizzle_layout = make_swizzled_layout
