"""A run's results as a bar chart in SVG."""

from collections.abc import Iterator, Sequence
from html import escape

from smalti.cli.bench.records import Outcome

_LEFT, _BARS, _RIGHT, _TOP = 290, 420, 170, 60
_BAR, _GAP = 17, 14
_OURS, _THEIRS = "#1f5fbf", "#a9b1bc"


def draw(title: str, outcomes: Sequence[Outcome]) -> str:
    """A group of bars for each case, against a line at the speed of its baseline."""
    timed = [outcome for outcome in outcomes if any(score.ratio for score in outcome.scores[1:])]
    scale = _BARS / max([1.0, *(score.ratio or 0 for outcome in timed for score in outcome.scores)])
    shapes: list[str] = []
    top = _TOP
    for outcome in timed:
        shapes += _group(outcome, top, scale)
        top += max(2, sum(bool(score.ratio) for score in outcome.scores[1:])) * _BAR + _GAP
    width, line = _LEFT + _BARS + _RIGHT, f"{_LEFT + scale:.1f}"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}" viewBox="0 0 {width} {top}" '
            'font-family="sans-serif" font-size="12" fill="#1b1f24">',
            f'<rect width="{width}" height="{top}" fill="white"/>',
            f'<text x="12" y="22" font-size="14" font-weight="bold">{escape(title)}</text>',
            f'<text x="{line}" y="{_TOP - 14}" text-anchor="middle">speed of the baseline</text>',
            f'<path d="M{line} {_TOP - 9}V{top - _GAP // 2}" stroke="#1b1f24" stroke-dasharray="3 3" opacity=".5"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _group(outcome: Outcome, top: int, scale: float) -> Iterator[str]:
    baseline, *others = outcome.scores
    label = f'<text x="{_LEFT - 10}" text-anchor="end"'
    yield f'{label} y="{top + 12}">{escape(str(outcome.case).replace(":", " "))}</text>'
    note = f"against {baseline.name}, {baseline.rate:.4g} {outcome.unit}"
    yield f'{label} y="{top + 27}" font-size="11" fill="#667080">{escape(note)}</text>'
    for score in sorted(others, key=lambda score: not score.ours):
        if score.ratio:
            length, colour = score.ratio * scale, _OURS if score.ours else _THEIRS
            yield f'<rect x="{_LEFT}" y="{top}" width="{length:.1f}" height="{_BAR - 2}" fill="{colour}"/>'
            yield f'<text x="{_LEFT + length + 6:.1f}" y="{top + 12}">{score.ratio:.2f} {escape(score.name)}</text>'
            top += _BAR
