"""A kernel's tiles: their layouts in words, and their places in shared memory."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from smalti import ir
from smalti.compiler.layout import FragmentLayout, SharedLayout
from smalti.compiler.lowering.allocation import size_of
from smalti.errors import Span
from smalti.ir import walk


@dataclass(frozen=True, slots=True)
class Tile:
    name: str
    layout: FragmentLayout | SharedLayout
    span: Span | None

    def __str__(self) -> str:
        return f"{self.name}: {describe(self.layout)}"


@dataclass(frozen=True, slots=True)
class Allocation:
    """Bytes of shared memory. Buffers that are never alive together may overlap."""

    name: str
    offset: int
    size: int
    stages: int
    is_barrier: bool

    def __str__(self) -> str:
        return self.name + f", {self.stages} stages" * (self.stages > 1)


def tiles(kernel: ir.Kernel) -> list[Tile]:
    """Those that the schedule has left in use. One that the compiler added belongs to the line that first writes it."""
    writers = {
        region.buffer: step.span
        for step in reversed(list(walk.statements(kernel.body)))
        for region in step.effects().writes
    }
    return [
        Tile(buffer.name, layout, buffer.span or writers.get(buffer))
        for buffer in walk.buffers(kernel.body)
        if isinstance(layout := kernel.layouts.get(buffer), FragmentLayout | SharedLayout)
    ]


def allocations(kernel: ir.Kernel) -> list[Allocation]:
    def stages(layout: object) -> int:
        return layout.shape[0] if isinstance(layout, SharedLayout) and layout.staged else 1

    return [
        Allocation(each.name, offset, size_of(kernel, each), stages(kernel.layouts.get(each)), each.scope == "barrier")
        for each, offset in sorted(kernel.offsets.items(), key=lambda item: item[1])
    ]


def describe(layout: FragmentLayout | SharedLayout) -> str:
    if isinstance(layout, SharedLayout):
        stages = f"{layout.shape[0]} stages of " * (layout.staged and layout.shape[0] > 1)
        order = f"{layout.swizzle}-byte swizzle" if layout.swizzle else "row-major"
        return f"{stages}{shape_text(layout.shape[layout.staged :])} in shared memory, {order}"
    each = f"{layout.register_count} element{'s' * (layout.register_count > 1)} each"
    threads = f"{layout.thread_count} thread{'s' * (layout.thread_count > 1)}"
    padding = layout.thread_count // layout.replicas * layout.register_count - math.prod(layout.shape)
    extras = f", in {layout.replicas} replicas" * (layout.replicas > 1) + f", with {padding} of padding" * (padding > 0)
    return f"{shape_text(layout.shape)} over {threads}, {each}{extras}"


def shape_text(shape: Iterable[object]) -> str:
    return " x ".join(map(str, shape)) or "1"


def size_text(size: int) -> str:
    return f"{size / 1024:.4g} KiB" if size >= 1024 else f"{size} bytes"
