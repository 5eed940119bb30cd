"""What a search found, and its form in the disk cache.

A record is JSON. It never holds a config's values, which may be any object: it names a config by its position among
the caller's, and lists the schedule switches that the search added to it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from smalti.autotuner.candidates import Candidate, Config

VERSION = 1

SWITCHES = "pass_configs"
"""The one key of a config that is not an argument of the function."""


@dataclass(frozen=True)
class Outcome:
    """`candidates` has every config, with its latency or its problem."""

    config: Config
    latency: float
    ref_latency: float | None
    candidates: list[Candidate]


def with_switches(config: Config, switches: Mapping[str, object]) -> Config:
    return {**config, SWITCHES: {**(config.get(SWITCHES) or {}), **switches}} if switches else config


def encode(outcome: Outcome, configs: Sequence[Config], fingerprint: str) -> bytes:
    """The outcome's candidates start with `configs`. `fingerprint` is that of the winner's program."""

    def described(position: int, candidate: Candidate) -> dict[str, Any]:
        index, added = (position, {}) if position < len(configs) else _origin(candidate.config, configs)
        return {"config": index, "switches": added, "latency": candidate.latency, "problem": candidate.problem}

    record = {
        "version": VERSION,
        "winner": next(at for at, candidate in enumerate(outcome.candidates) if candidate.config is outcome.config),
        "program": fingerprint,
        "ref_latency": outcome.ref_latency,
        "candidates": [described(*pair) for pair in enumerate(outcome.candidates)],
    }
    return json.dumps(record).encode()


def decode(data: bytes, configs: Sequence[Config]) -> tuple[Outcome, str]:
    """The outcome and the fingerprint. Raises ValueError for anything but a record of this version."""
    try:
        record = json.loads(data)
        if record["version"] != VERSION:
            raise ValueError(f"its version is {record['version']}")
        candidates = [
            Candidate(with_switches(configs[one["config"]], one["switches"]), one["latency"], one["problem"])
            for one in record["candidates"]
        ]
        winner = candidates[record["winner"]]
        return Outcome(winner.config, float(winner.latency or 0), record["ref_latency"], candidates), record["program"]
    except (LookupError, TypeError) as error:
        raise ValueError(f"it is not a tuning record: {error!r}") from None


def _origin(config: Config, configs: Sequence[Config]) -> tuple[int, dict[str, object]]:
    for index, given in enumerate(configs):
        added = {key: on for key, on in config[SWITCHES].items() if key not in (given.get(SWITCHES) or {})}
        if all(isinstance(on, bool) for on in added.values()) and with_switches(given, added) == config:
            return index, added
    raise AssertionError(f"{config} comes from none of the configs")
