"""A run's results as a table and as JSON."""

import json
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from smalti.cli.bench.records import Outcome, Score

FORMAT_VERSION = 1


def heading(machine: Mapping[str, str]) -> str:
    facts = ", ".join(f"{name} {value}" for name, value in machine.items() if name != "device")
    return f"{machine['device']} ({facts})"


def table(outcome: Outcome, width: int) -> str:
    """One case. `width` is that of the column of names."""
    timed = any(score.seconds for score in outcome.scores)
    columns = f"{'µs':>10} {outcome.unit:>9} {'speed':>7} " if timed else ""
    rows = [f"{outcome.case!s:{width + 2}} {columns}{'error':>6}"]
    for score in outcome.scores:
        rows.append(f"  {score.name:{width}} {_figures(score, timed)}".rstrip())
        if "\n" in score.problem:
            rows.append(textwrap.indent(score.problem, " " * 6))
    if outcome.problem:
        rows.append(f"  FAILED {outcome.problem}")
    return "\n".join(rows)


def _figures(score: Score, timed: bool) -> str:
    if score.problem:
        return "FAILED" if "\n" in score.problem else f"FAILED {score.problem}"
    error = "" if score.error is None else f"{score.error:6.2f}"
    if not (timed and score.seconds):
        return f"{error}  right"
    ratio = f"{score.ratio:.3f}" if score.ratio else ""
    return f"{score.seconds * 1e6:10.1f} {score.rate:9.4g} {ratio:>7} {error}"


def means(outcomes: Sequence[Outcome]) -> dict[str, dict[str, float]]:
    """For each suite, the geometric mean of the speed of each contender that was timed in all its cases."""
    suites = defaultdict(list)
    for outcome in outcomes:
        suites[outcome.case.suite].append({score.name: score.ratio for score in outcome.scores[1:] if score.ratio})
    return {
        suite: {
            name: statistics.geometric_mean(case[name] for case in cases)
            for name in cases[0]
            if all(name in case for case in cases)
        }
        for suite, cases in suites.items()
        if suite and len(cases) > 1
    }


def summary(outcomes: Sequence[Outcome]) -> str:
    rows = [
        f"{suite}, geometric mean of speed: {name} {mean:.3f}"
        for suite, contenders in means(outcomes).items()
        for name, mean in contenders.items()
    ]
    failures = sum(outcome.failed for outcome in outcomes)
    verdict = (
        f"smalti failed in {failures} of {len(outcomes)} cases." if failures else "All smalti's results are right."
    )
    key = "Speed is relative to a case's first row. Error is the distance from float64, over torch's; the limit is 2."
    return "\n".join([*rows, key, verdict])


def as_json(machine: Mapping[str, str], outcomes: Sequence[Outcome]) -> str:
    cases = [asdict(outcome) | {"case": str(outcome.case), "suite": outcome.case.suite} for outcome in outcomes]
    document = {"version": FORMAT_VERSION, "machine": machine, "cases": cases, "means": means(outcomes)}
    return json.dumps(document, indent=1)
