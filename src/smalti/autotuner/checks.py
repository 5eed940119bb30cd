"""Checking candidates' results: against the reference, and by a vote on whatever that has no answer for."""

import contextlib
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from smalti.autotuner import trials
from smalti.autotuner.candidates import Candidate
from smalti.autotuner.inputs import Inputs, shrunk, signature_of, with_other_scalars
from smalti.autotuner.settings import Settings
from smalti.autotuner.trials import Held
from smalti.autotuner.vote import Answer, Vote
from smalti.autotuner.worker import TrialFailed
from smalti.kernel.kernel import Kernel
from smalti.profiler.compare import widened
from smalti.profiler.results import Reference, Results, manual_mismatch, perturbed, written_inputs
from smalti.profiler.tolerance import Tolerance
from smalti.runtime.dtypes import POINTER

Run: TypeAlias = Callable[..., Any]
"""Takes a function of trials.py, a candidate, and the function's other arguments. Raises TrialFailed."""

_Variation: TypeAlias = Callable[[Kernel, Sequence[Any]], list[Any] | None]

_BY_LINE = "row by row"
_MOST_CRASHES = 3  # on inputs that no candidate has run on, since each costs a restart or a timeout


@dataclass
class _Case:
    """The inputs of all candidates with the same parameters, and the latest distinct results."""

    inputs: Held[list[Any]]
    reference: Reference | None
    latest: tuple[Candidate, Held[Results]] | None = None


@dataclass
class _Verdicts:
    """By one tolerance, on one set of inputs. `occasion` says which."""

    occasion: str
    tolerance: Tolerance
    vote: Vote
    failed: dict[Candidate, str] = field(default_factory=dict)

    def losers(self, among: Sequence[Candidate], has_reference: bool) -> dict[Candidate, str]:
        failed = {one: self.failed[one] for one in among if one in self.failed}
        return failed | self.vote.losers([one for one in among if one not in failed], has_reference)


class _Check:
    """A check of every candidate on one set of inputs, by each of the `tolerances` until it fails one."""

    def __init__(
        self, settings: Settings, run: Run, folder: str, written: set[str], tolerances: Mapping[str, Tolerance]
    ) -> None:
        self._settings, self._run, self._folder, self._written = settings, run, folder, written
        self._cases: dict[Hashable, _Case] = {}
        self._crashes: list[str] = []
        self.verdicts = [
            _Verdicts(occasion, tolerance, Vote(functools.partial(self._difference, tolerance)))
            for occasion, tolerance in tolerances.items()
        ]

    def case(self, kernel: Kernel, make: Callable[[], list[Any]]) -> _Case:
        key = _signature(kernel)
        if key not in self._cases:
            inputs, function = make(), not self._settings.skip_check and self._settings.ref_prog
            reference = Reference(function, kernel.plan, inputs, self._written) if function else None
            self._cases[key] = _Case(Held(inputs, self._folder), reference)
        return self._cases[key]

    def judge(self, candidate: Candidate, case: _Case) -> None:
        """In each of the verdicts it fails or votes. Raises TrialFailed if it cannot run."""
        earlier, previous = case.latest or (None, None)
        held: Held[Results] | None = self._run(trials.compare, candidate, case.inputs, self._written, previous)
        if held is None:
            assert earlier
            for each in self.verdicts:
                each.vote.repeat(candidate, earlier)
                each.failed |= {candidate: each.failed[earlier]} if earlier in each.failed else {}
            return
        if previous:
            previous.delete()
        votes = []
        for each in self.verdicts:
            if problem := self._mismatch(held.get(), case, each.tolerance):
                each.failed[candidate] = problem
                break
            votes.append(each.vote)
        if votes:
            self._cast(votes, candidate, held.get(), case)
        case.latest = candidate, held

    def judge_if_it_runs(self, candidate: Candidate, case: _Case) -> None:
        """For inputs that the kernel may not be meant for."""
        if case.latest or len(self._crashes) < _MOST_CRASHES:
            try:
                return self.judge(candidate, case)
            except TrialFailed as failure:
                self._crashes.append(str(failure))
        self.verdicts[0].failed[candidate] = self._crashes[-1]
        return None

    def _mismatch(self, results: Results, case: _Case, tolerance: Tolerance) -> str:
        manual = self._settings.manual_check_prog
        if not case.reference:
            own = list(results.main.values())
            return manual_mismatch(manual, own, own) if manual else ""
        if manual:
            return case.reference.checked_by(results, manual)
        return case.reference.mismatch(results, tolerance)

    def _difference(self, tolerance: Tolerance, one: Answer, other: Answer) -> str:
        """Both ways round, since each side's size sets a tolerance of its own."""
        if manual := self._settings.manual_check_prog:
            return manual_mismatch(manual, one.value, other.value)
        inputs = (value for case in self._cases.values() for value in case.inputs.get())
        mismatch = tolerance.for_inputs(inputs).mismatch
        if one.unwritten != other.unwritten:
            return "they write different elements"
        return mismatch(one.value, other.value, other.perturbed) or mismatch(other.value, one.value, one.perturbed)

    def _cast(self, votes: Sequence[Vote], candidate: Candidate, results: Results, case: _Case) -> None:
        kernel = candidate.kernel
        assert kernel
        read = {one.name for one in kernel.plan.parameters if getattr(one, "read", True)}
        read_only = tuple(signature_of(one) for one in kernel.plan.given if one.name not in self._written)

        @functools.cache
        def perturbed_results() -> dict[str, Any]:
            inputs = Held([perturbed(value) for value in case.inputs.get()], self._folder)
            with contextlib.suppress(TrialFailed):
                return dict(self._run(trials.compare, candidate, inputs, self._written, None).get().tensors)
            return {}

        answers: dict[tuple[str, Hashable], Answer] = {}
        if not self._settings.manual_check_prog:
            for name in sorted(results.tensors.keys() - (case.reference.covers(results) if case.reference else set())):
                value, other = results.tensors[name], functools.partial(_item, perturbed_results, name)
                may_be_workspace = name in read and len(kernel.program.kernels) > 1
                answer = Answer(value, other, results.unwritten.get(name, 0), may_be_workspace)
                answers[name, (tuple(value.shape), read_only)] = answer
        elif not case.reference:
            answers["the results", read_only] = Answer(list(results.main.values()), lambda: None)
        inputs = dict(zip((one.name for one in kernel.plan.given), case.inputs.get(), strict=True))
        is_idle = not case.reference and _is_idle(results, inputs)
        for vote in votes:
            vote.cast(candidate, answers, is_idle)


class Checker:
    """Checks each candidate on its inputs, and then in further ways, each of which could show a hidden wrong result.

    A kernel may not be meant for other inputs, and a row may be all rounding error. So each further check counts only
    if some candidate passes it. Those whose occasions are `skipped` are not made.
    """

    def __init__(self, inputs: Inputs, settings: Settings, run: Run, folder: str, skipped: Container[str] = ()) -> None:
        self._inputs, self._settings = inputs, settings
        self._written: set[str] = set()
        make, tolerance = functools.partial(_Check, settings, run, folder, self._written), settings.tolerance
        tolerances = {"": tolerance}
        if not settings.manual_check_prog and settings.max_mismatched_ratio is None and _BY_LINE not in skipped:
            tolerances[_BY_LINE] = replace(tolerance, by_line=True)
        self._first = make(tolerances)
        variations: dict[str, _Variation] = {
            "on random inputs": inputs.varied,
            "on smaller inputs": self._shrunk,
            "with other scalars": with_other_scalars,
        }
        self._further = {make({name: tolerance}): vary for name, vary in variations.items() if name not in skipped}
        self._shared: dict[Hashable, Any] = {}
        self._varied_cases: dict[Hashable, _Case | None] = {}
        self._passed: list[Candidate] = []

    def expect(self, kernels: Iterable[Kernel]) -> None:
        """An input that any candidate writes is a result of them all, also of one that forgets to."""
        for kernel in kernels:
            self._written |= written_inputs(kernel.plan)
            if not self._settings.ref_prog:  # nothing says whether it writes through a pointer
                self._written |= {one.name for one in kernel.plan.given if one.dtype == POINTER}

    def inputs(self, candidate: Candidate) -> Held[list[Any]]:
        return self._case(candidate).inputs

    def check(self, candidate: Candidate) -> None:
        """Raises TrialFailed if it is wrong whatever the other candidates give."""
        if self._settings.skip_check:
            return
        self._first.judge(candidate, self._case(candidate))
        if problem := self._first.verdicts[0].failed.get(candidate):
            raise TrialFailed(f"its result is wrong: {problem}")
        self._passed.append(candidate)
        for check in self._further:
            if case := self._varied_case(check, candidate):
                check.judge_if_it_runs(candidate, case)

    def ruled_out(self) -> dict[Candidate, str]:
        """Those that passed `check` and lose to the others so far, with the reason."""
        return self._losers()[0]

    def ignored(self) -> list[str]:
        """The occasions of the further checks that no candidate passes."""
        return self._losers()[1]

    def _losers(self) -> tuple[dict[Candidate, str], list[str]]:
        has_reference = self._settings.ref_prog is not None
        first, *further = (each for check in (self._first, *self._further) for each in check.verdicts)
        lost, ignored = first.losers(self._passed, has_reference), []
        for verdicts in further:
            left = [one for one in self._passed if one not in lost]
            if len(losers := verdicts.losers(left, has_reference)) < len(left):
                lost |= {one: f"{verdicts.occasion}, {reason}" for one, reason in losers.items()}
            elif losers:
                ignored.append(verdicts.occasion)
        return lost, ignored

    def _case(self, candidate: Candidate) -> _Case:
        kernel = candidate.kernel
        assert kernel
        return self._first.case(kernel, lambda: self._share(self._first, kernel, self._inputs.for_kernel(kernel)))

    def _varied_case(self, check: _Check, candidate: Candidate) -> _Case | None:
        kernel = candidate.kernel
        assert kernel
        if (key := (check, _signature(kernel))) not in self._varied_cases:
            self._varied_cases[key] = None
            if varied := self._further[check](kernel, self.inputs(candidate).get()):
                with contextlib.suppress(Exception):  # the reference may refuse them
                    self._varied_cases[key] = check.case(kernel, lambda: self._share(check, kernel, varied))
        return self._varied_cases[key]

    def _shrunk(self, kernel: Kernel, inputs: Sequence[Any]) -> list[Any] | None:
        latest = self._first.case(kernel, list).latest
        assert latest
        results, read = latest[1].get(), {one.name for one in kernel.plan.given if getattr(one, "read", True)}
        return shrunk(inputs, (value for name, value in results.tensors.items() if name not in read))

    def _share(self, check: _Check, kernel: Kernel, inputs: Sequence[Any]) -> list[Any]:
        """Candidates that differ only in the tensors that they write get the same values, so that they can vote."""
        given = kernel.plan.given
        read_only = tuple(signature_of(one) for one in given if one.name not in self._written)
        return [
            self._shared.setdefault((check, read_only, signature_of(one)), value)
            for one, value in zip(given, inputs, strict=True)
        ]


def _signature(kernel: Kernel) -> Hashable:
    """What a caller sees of it: not the workspaces that it allocates."""
    plan = kernel.plan
    return tuple(map(signature_of, (*plan.given, *plan.allocated[: len(plan.results)])))


def _item(results: Callable[[], dict[str, Any]], name: str) -> Any:
    return results().get(name)


def _is_idle(results: Results, inputs: dict[str, Any]) -> bool:
    for name, tensor in results.tensors.items():
        values = widened(tensor)
        computed = (values != 0) & (values == values)
        if name in results.written:
            computed &= values != widened(inputs[name])
        poisoned = 0 if "float" in str(tensor.dtype) else results.unwritten.get(name, 0)
        if int(computed.sum()) > poisoned:
            return False
    return True
