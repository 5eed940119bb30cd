"""Which candidates are right, where no reference says: those that most others agree with.

Each result has a ballot of its own, so that candidates whose workspaces differ still vote together on the output.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from smalti.autotuner.candidates import Candidate

_MOST_ANSWERS = 16  # each is kept in memory


@dataclass(frozen=True)
class Answer:
    """A candidate's value for one result. `perturbed` gives the same from inputs that are one rounding off."""

    value: Any
    perturbed: Callable[[], Any]
    unwritten: int = 0
    may_be_workspace: bool = False


@dataclass
class _Ballot:
    name: str
    answers: list[Answer] = field(default_factory=list)
    votes: dict[Candidate, int | None] = field(default_factory=dict)  # an answer's index, or None if it was not kept

    @property
    def may_be_workspace(self) -> bool:
        return any(answer.may_be_workspace for answer in self.answers)


class Vote:
    """`difference` says how two answers differ, or gives ""."""

    def __init__(self, difference: Callable[[Answer, Answer], str]) -> None:
        self._difference = difference
        self._ballots: dict[Hashable, _Ballot] = {}
        self._idle: set[Candidate] = set()

    def cast(self, candidate: Candidate, answers: Mapping[tuple[str, Hashable], Answer], is_idle: bool) -> None:
        """`answers` are by the result's name and what else must be equal for two to be comparable.

        An idle candidate has computed nothing: its results are zero, unwritten or as they were.
        """
        if is_idle:
            self._idle.add(candidate)
        for key, answer in answers.items():
            ballot = self._ballots.setdefault(key, _Ballot(key[0]))
            equal = (at for at, known in enumerate(ballot.answers) if not self._difference(answer, known))
            index = next(equal, None)
            if index is None and len(ballot.answers) < _MOST_ANSWERS:
                index = len(ballot.answers)
                ballot.answers.append(answer)
            ballot.votes[candidate] = index

    def repeat(self, candidate: Candidate, earlier: Candidate) -> None:
        """Vote as an earlier candidate did, whose results are the same bit for bit."""
        if earlier in self._idle:
            self._idle.add(candidate)
        for ballot in self._ballots.values():
            if earlier in ballot.votes:
                ballot.votes[candidate] = ballot.votes[earlier]

    def losers(self, voters: Sequence[Candidate], has_reference: bool) -> dict[Candidate, str]:
        """Those of the voters that are ruled out, with the reason. With no majority, that is all of them."""
        lost = {} if has_reference else self._idlers(voters)
        decided = set(voters if has_reference else ())
        for ballot in sorted(self._ballots.values(), key=_precedence):
            votes = {one: ballot.votes[one] for one in voters if one in ballot.votes and one not in lost}
            is_optional = ballot.may_be_workspace and decided.issuperset(votes)
            lost |= _outvoted_workspaces(ballot, votes) if is_optional else _outvoted(ballot, votes)
            decided.update(votes if len(votes) > 1 else ())
        return lost

    def _idlers(self, voters: Sequence[Candidate]) -> dict[Candidate, str]:
        """Configs that do no work all agree on zeros, and are the fastest, so their number proves nothing."""
        working = [one for one in voters if one not in self._idle]

        def agree(one: Candidate, other: Candidate) -> bool:
            shared = [ballot.votes for ballot in self._ballots.values() if {one, other} <= ballot.votes.keys()]
            return bool(shared) and all(votes[one] == votes[other] for votes in shared)

        return {
            one: f"its result differs from that of {working[0].config}: it computes nothing but zeros, if anything"
            for one in voters
            if working and one in self._idle and not any(agree(one, other) for other in working)
        }


def _precedence(ballot: _Ballot) -> tuple[bool, int, int]:
    """Real results come first, and of those that may be workspaces, the one that is most agreed on."""
    return ballot.may_be_workspace, -len(ballot.votes), -max(Counter(ballot.votes.values()).values())


def _outvoted(ballot: _Ballot, votes: Mapping[Candidate, int | None]) -> dict[Candidate, str]:
    """An answer that leaves more of an output unwritten loses, whatever its support. Then the most votes win."""
    support = Counter(index for index in votes.values() if index is not None)
    ranks = {index: (-ballot.answers[index].unwritten, count) for index, count in support.items()}
    best = [index for index, rank in ranks.items() if rank == max(ranks.values())]
    uncounted = len(votes) - support.total()
    if len(best) == 1 and uncounted < support[best[0]]:
        return _all_but(best[0], ballot, votes)
    remedy = "Give a ref_prog, or a manual_check_prog if several results are right"
    return dict.fromkeys(votes, f"the configs disagree on {ballot.name}, and no result has a majority. {remedy}")


def _outvoted_workspaces(ballot: _Ballot, votes: Mapping[Candidate, int | None]) -> dict[Candidate, str]:
    """A workspace may hold anything, so a tensor counts as a result only if more than half agree on it."""
    for index, count in Counter(votes.values()).items():
        if index is not None and 2 * count > len(votes):
            return _all_but(index, ballot, votes)
    return {}


def _all_but(winning: int, ballot: _Ballot, votes: Mapping[Candidate, int | None]) -> dict[Candidate, str]:
    first, *others = (one for one, index in votes.items() if index == winning)
    majority = f"{first.config} and {len(others)} more" if others else str(first.config)
    reason = f"its result {ballot.name} differs from that of {majority}"
    return {one: reason for one, index in votes.items() if index != winning}
