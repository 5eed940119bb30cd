"""A kernel as a flat list of steps, each with its line in the user's source."""

from smalti.errors import Span
from smalti.simulate.convergence import Step
from smalti.simulate.races import SITE_BITS
from smalti.simulate.registers import FRESH


class Code:
    def __init__(self, span: Span | None) -> None:
        self.steps: list[Step] = []
        self.sites: list[int] = []  # for each step, its position in `spans`
        self.spans = [span]  # the first is the kernel's own
        self._sites = {span: 0}
        self._tags: dict[tuple[str, int], int] = {}

    def site(self, span: Span | None) -> int:
        """The number of a line. Those that do not fit in an epoch count as the kernel's."""
        if span and span not in self._sites and len(self.spans) < 1 << SITE_BITS:
            self._sites[span] = len(self.spans)
            self.spans.append(span)
        return self._sites.get(span, 0)

    def add(self, step: Step, span: Span | None) -> None:
        self.steps.append(step)
        self.sites.append(self.site(span))

    def tag(self, name: str, site: int) -> int:
        """The poison that stands for a read of unwritten memory."""
        return min(self._tags.setdefault((name, site), len(self._tags) + 1), FRESH - 1)

    def origin(self, tag: int) -> tuple[str, Span | None]:
        """What was read, and where."""
        if tag >= FRESH - 1:
            return "a buffer", None
        name, site = list(self._tags)[tag - 1]
        return name, self.spans[site]
