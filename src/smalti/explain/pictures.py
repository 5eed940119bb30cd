"""SVG pictures of layouts, of shared memory and of the roles' timelines."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from smalti.compiler.layout import FragmentLayout, SharedLayout
from smalti.compiler.layout.shared import PIECE
from smalti.explain.markup import Markup, tag
from smalti.explain.tiles import Allocation, size_text
from smalti.explain.timeline import Event, Timeline
from smalti.ir import index

CORNER = 16  # the rows and columns of a close-up
_BANK_GROUPS = 8
_LETTER = 7.3  # pixels, in the labels' font
_ROW = 24
_WIDTH = 1040
_MOST_EVENTS = 200


def _colour(number: int) -> str:
    return f"hsl({(200 + number * 137.5) % 360:.0f} 62% {(80, 70, 87)[number // 8 % 3]}%)"


def _picture(label: str, width: float, height: float, *parts: object) -> Markup:
    box = f"-1 -1 {width + 2:g} {height + 2:g}"
    return tag("svg", parts, viewBox=box, width=width + 2, role="img", aria_label=label)


def _box(x: float, y: float, width: float, height: float, hint: str = "", **style: object) -> Markup:
    return tag("rect", tag("title", hint) if hint else (), x=x, y=y, width=width, height=height, **style)


def _label(x: float, y: float, text: object, room: float = math.inf, **style: object) -> Markup:
    said = str(text)
    fitted = said if len(said) * _LETTER <= room else said[: max(0, int(room / _LETTER) - 1)] + "…"
    return tag("text", fitted if room > 3 * _LETTER else "", x=x, y=y, **style)


def _runs(items: Any) -> Iterator[tuple[int, int]]:
    """The start and length of each run of equal items, along the first axis."""
    starts = np.flatnonzero(np.r_[True, (items[1:] != items[:-1]).reshape(len(items) - 1, items[0].size).any(axis=1)])
    return zip(starts.tolist(), np.diff(starts, append=len(items)).tolist(), strict=True)


def owners(layout: FragmentLayout) -> tuple[Any, Any]:
    """The first thread that holds each element, and its register. Leading dimensions count as rows."""
    element = np.indices(layout.shape)
    thread, register = (
        np.broadcast_to(number, layout.shape).reshape(-1, (1, *layout.shape)[-1])
        for number in (layout.thread_of(list(element)), layout.register_of(list(element)))
    )
    return thread, register


def warps_picture(layout: FragmentLayout, warp: int) -> Markup:
    """The whole tile, coloured by warp."""
    warps = owners(layout)[0] // warp
    rows, columns = warps.shape
    high, wide = min(_ROW, 288 / rows), min(_ROW, (288 if rows > 1 else 576) / columns)
    parts = []
    for row, height in _runs(warps):
        for column, width in _runs(warps[row]):
            x, y, owner = column * wide, row * high, int(warps[row, column])
            parts.append(_box(x, y, width * wide, height * high, f"warp {owner}", fill=_colour(owner)))
            if height * high >= 12 and width * wide >= 16:
                name = f"warp {owner}" if width * wide > 60 else owner
                parts.append(_label(x + width * wide / 2, y + height * high / 2, name, class_="middle"))
    corner = _box(0, 0, min(CORNER, columns) * wide, min(CORNER, rows) * high, class_="corner")
    return _picture("The warp that holds each element", columns * wide, rows * high, parts, corner)


def _grid(label: str, cells: Iterable[Iterable[tuple[str, int]]], wide: int) -> Markup:
    rows, high = [list(row) for row in cells], 18
    parts = (
        (
            _box(x * wide, y * high, wide, high, fill=_colour(colour), class_="cell"),
            _label((x + 0.5) * wide, (y + 0.5) * high, text, class_="middle small"),
        )
        for y, row in enumerate(rows)
        for x, (text, colour) in enumerate(row)
    )
    return _picture(label, len(rows[0]) * wide, len(rows) * high, parts)


def threads_picture(layout: FragmentLayout) -> Markup:
    """The tile's first corner, with "thread:register" in each element."""
    threads, registers = (table[:CORNER, :CORNER].tolist() for table in owners(layout))
    cells = (
        ((f"{thread}:{register}", thread) for thread, register in zip(*row, strict=True))
        for row in zip(threads, registers, strict=True)
    )
    return _grid("The thread and register of each element", cells, 42)


def bank_groups(layout: SharedLayout) -> list[list[int]]:
    """For each 16-byte piece of the first rows, which group of four banks it starts in."""
    rank, piece = len(layout.shape), PIECE // layout.element_bytes
    rows, columns = (1, 1, *layout.shape[layout.staged :])[-2:]

    def group(row: int, column: int) -> int:
        element = [*[0] * rank, row, column][len(layout.shape) + 2 - rank :]
        return index.static(layout.offset(element)) // piece % _BANK_GROUPS

    return [[group(row, at) for at in range(0, columns, piece)[:CORNER]] for row in range(rows)[:CORNER]]


def banks_picture(layout: SharedLayout) -> Markup:
    cells = (((f"{4 * group}-{4 * group + 3}", group) for group in row) for row in bank_groups(layout))
    return _grid("The banks of each 16 bytes", cells, 42)


def memory_picture(allocations: Sequence[Allocation], limit: int) -> Markup:
    """Addresses run to the right, and buffers that share them lie one below another."""
    scale, high, parts = _WIDTH / limit, 34, []
    ends: list[int] = []
    for number, each in enumerate(allocations):
        row = next((row for row, end in enumerate(ends) if end <= each.offset), len(ends))
        ends[row : row + 1] = [each.offset + each.size]
        hint, size = f"{each.name}: {size_text(each.size)} at {each.offset}", each.size / each.stages
        for stage in range(each.stages):
            x, fill = (each.offset + stage * size) * scale, "#333" if each.is_barrier else _colour(number)
            name = f"{each.name}[{stage}]" if each.stages > 1 else each.name
            parts.append(
                _box(x, row * high, max(2, size * scale), high, hint, fill=fill, class_="cell" * (size * scale > 4))
            )
            parts.append(_label(x + size * scale / 2, (row + 0.5) * high, name, size * scale - 4, class_="middle"))
    bottom = max(1, len(ends)) * high
    for mark in range(0, limit - (12 << 10), 32 << 10):
        parts += _box(mark * scale, bottom, 1, 6, fill="#666"), _label(mark * scale, bottom + 16, f"{mark >> 10} KiB")
    parts.append(_label(_WIDTH, bottom + 16, size_text(limit), text_anchor="end"))
    return _picture("The map of shared memory", _WIDTH, bottom + 26, _box(0, 0, _WIDTH, bottom, class_="free"), parts)


def timeline_picture(timeline: Timeline) -> Markup:
    """Time runs down. A bar at the right lasts from a gemm's issue to the wait that covers it."""
    events, width, parts = timeline.events[:_MOST_EVENTS], 460, []
    bars: list[int] = []  # where the last one in each column ends
    for row, event in enumerate(events):
        x, y, last = event.depth * 12, row * _ROW, min(event.until or row, len(events) - 1)
        right, length = width - event.depth * 4, (last - row + 1) * _ROW
        tall = length if event.kind == "loop" else _ROW
        inset = 0 if event.kind == "loop" else 2
        parts.append(_box(x, y + inset, right - x, tall - 2 * inset, event.text, rx=4, class_=event.kind))
        parts.append(_label(x + 8, y + _ROW / 2, event.text, right - x - 70))
        parts.append(_label(right - 6, y + _ROW / 2, _lines_text(event), text_anchor="end", class_="small"))
        if event.kind == "gemm" and event.until:
            column = next((column for column, end in enumerate(bars) if end < row), len(bars))
            bars[column : column + 1] = [last]
            parts.append(
                _box(width + 6 + column * 14, y + 2, 10, length - 4, f"in flight: {event.text}", rx=4, class_="gemm")
            )
    more = len(timeline.events) - len(events)
    parts += [_label(8, (len(events) + 0.5) * _ROW, f"and {more} more")] * bool(more)
    return _picture(
        f"The steps of {timeline.role}", width + 6 + len(bars) * 14, (len(events) + bool(more)) * _ROW, parts
    )


def _lines_text(event: Event) -> str:
    return "-".join(map(str, sorted({min(event.lines), max(event.lines)}))) if event.lines else ""
