"""The winners that a tuned function keeps in memory, and when they are stale."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from smalti.autotuner.candidates import Config
from smalti.autotuner.inputs import digest
from smalti.autotuner.records import Outcome
from smalti.autotuner.tuning import overridden
from smalti.kernel.guards import Guards, Watch
from smalti.kernel.jit import JitFunction

_MOST_PROGRAMS = 16
_MOST_RECHECKS = 4  # or a program that brings new inputs at every step would search at every step


class Captured(list[Any]):
    """The inputs of one set_autotune_inputs block."""

    @functools.cached_property
    def digest(self) -> str:
        return digest(self)


@dataclass(frozen=True)
class Choice:
    """The function with the winner's switches, the winner's arguments, and the search, unless there was none."""

    function: JitFunction
    arguments: Config
    outcome: Outcome | None


class Memory:
    """The choices for one form of call: one for each program, which globals and attributes may change.

    `names` are the function's positional parameters. `pinned` has the first values of the arguments whose change starts
    no search. It is None if one of those is a tensor, whose part in the program cannot be told from the rest.
    """

    def __init__(self, names: Sequence[str], pinned: Config | None) -> None:
        self._names, self._pinned = names, pinned
        self._choices: list[tuple[Choice, str, Guards]] = []
        self._inputs: tuple[weakref.ref[Captured], str] | None = None
        self._rechecks_left = _MOST_RECHECKS

    def find(self, arguments: Sequence[Any], keywords: Mapping[str, Any], captured: Captured | None) -> Choice | None:
        """The choice that was checked for the program that this call would run now."""
        if captured is not None and self._inputs_have_changed(captured):
            self._choices = []
        for choice, fingerprint, checks in self._choices:
            if fingerprint != self._fingerprint(choice, arguments, keywords):
                continue
            if not self._rechecks_left or checks.hold((), {}):
                return choice
            self._rechecks_left -= 1
            self._choices = []
            break
        return None

    def add(
        self, choice: Choice, arguments: Sequence[Any], keywords: Mapping[str, Any], checks: Sequence[object]
    ) -> None:
        """`checks` are the user's functions and objects that the verdict came from. All that they read is guarded."""
        guards = Watch(lambda: None, (), {}, checks, is_seeded=True).guards([])[-1]
        entry = choice, self._fingerprint(choice, arguments, keywords), guards
        self._choices = [entry, *self._choices[: _MOST_PROGRAMS - 1]]

    def _inputs_have_changed(self, captured: Captured) -> bool:
        earlier = self._inputs
        if not self._rechecks_left or (earlier and earlier[0]() is captured):
            return False
        self._inputs = weakref.ref(captured), captured.digest
        if earlier:
            self._rechecks_left -= 1
        return earlier is not None and earlier[1] != captured.digest

    def _fingerprint(self, choice: Choice, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str:
        if self._pinned is None or not choice.outcome:
            return ""
        values, named = overridden(self._names, arguments, keywords, self._pinned | choice.arguments)
        try:
            return choice.function.fingerprint(*values, **named)
        except Exception as error:  # this config no longer traces, though another may
            return repr(error)
