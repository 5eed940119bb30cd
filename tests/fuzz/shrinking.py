"""Making a failing program small: hypothesis simplifies the choices that made it, and then statements are dropped."""

import ast
import contextlib
import itertools
import re

from fuzz.choices import Choices, Seeded
from hypothesis import HealthCheck, Phase, Verbosity, given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase


class _Drawn(Choices):
    def __init__(self, data):
        self.draw = data.draw

    def below(self, count):
        return self.draw(st.integers(0, count - 1))

    def together(self, function):
        return self.draw(st.composite(lambda draw: draw(st.none()) or function())())


class _Found(Exception):
    pass


class _Enough(BaseException):
    pass


def simplify_choices(seed, generate, fails, tries):
    """The shortest source that hypothesis finds in so many tries, starting from the choices of this seed."""
    start, calls = Seeded(seed), itertools.count()
    verdicts, is_recording = {generate(start): True}, True

    @settings(
        database=InMemoryExampleDatabase(),
        phases=[Phase.reuse, Phase.shrink],
        deadline=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @given(st.data())
    def test(data):
        source = generate(_Drawn(data))
        if is_recording:  # hypothesis takes an example that it can replay exactly for one that it has shrunk
            data.draw(st.booleans())
        elif next(calls) > tries:
            raise _Enough
        if source not in verdicts:
            verdicts[source] = fails(source)
        if verdicts[source]:
            raise _Found

    with contextlib.suppress(_Found):
        test.hypothesis.fuzz_one_input(bytes(start.made) + bytes(1))
    is_recording = False
    with contextlib.suppress(_Found, _Enough):
        test()
    return min((source for source, failed in verdicts.items() if failed), key=len)


def _without_unused(source):
    """Without the parameters and tiles that are only declared."""
    lines = source.splitlines(True)
    declared = [re.match(r" +(\w+)(: T\.| = T\.alloc)", line) for line in lines]
    kept = [
        line
        for line, name in zip(lines, declared, strict=True)
        if not name or "size" in line or len(re.findall(rf"(?<!')\b{name[1]}\b", source)) > 1
    ]
    return "".join(kept)


def _without_one(source):
    """For each statement of the kernel, last first, its line and the sources without it or without its header."""
    lines, (*_, function) = source.splitlines(True), ast.parse(source).body
    nodes = [node for node in ast.walk(function.body[0]) if isinstance(node, ast.stmt)][1:]
    for first, last in sorted({(node.lineno - 1, node.end_lineno) for node in nodes}, reverse=True):
        options = [lines[:first] + lines[last:]]
        if lines[first].lstrip().startswith(("if ", "with ")):
            options.append(lines[:first] + [line[4:] for line in lines[first + 1 : last]] + lines[last:])
        yield first, ["".join(option) for option in options]


def drop_statements(source, fails, tries):
    before = None
    while source != before:
        before, limit = source, len(source)
        while found := next(((line, options) for line, options in _without_one(source) if line < limit), None):
            limit, options = found
            if (tries := tries - 1) < 0:
                break
            source = next(filter(fails, options), source)
    shorter = _without_unused(source)
    return shorter if shorter != source and fails(shorter) else source
