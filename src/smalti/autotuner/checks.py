"""Checking candidates' results: against the reference, and by a vote on whatever that has no answer for."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from smalti.autotuner import trials
from smalti.autotuner.candidates import Candidate
from smalti.autotuner.inputs import Inputs, signature_of
from smalti.autotuner.settings import Settings
from smalti.autotuner.trials import Held
from smalti.autotuner.vote import Answer, Vote
from smalti.autotuner.worker import TrialFailed
from smalti.kernel.kernel import Kernel
from smalti.profiler.compare import widened
from smalti.profiler.results import Reference, Results, manual_mismatch, perturbed, written_inputs
from smalti.runtime.dtypes import POINTER

Run: TypeAlias = Callable[..., Any]
"""Takes a function of trials.py, a candidate, and the function's other arguments. Raises TrialFailed."""


@dataclass
class _Case:
    """The inputs of all candidates with the same parameters, and the latest distinct results with their problem."""

    inputs: Held[list[Any]]
    reference: Reference | None
    latest: tuple[Candidate, Held[Results], str] | None = None


class _Check:
    """A check of every candidate on one set of inputs."""

    def __init__(self, settings: Settings, run: Run, folder: str, written: set[str]) -> None:
        self._settings, self._run, self._folder, self._written = settings, run, folder, written
        self._cases: dict[Hashable, _Case] = {}
        self.vote = Vote(self._difference)

    def case(self, kernel: Kernel, make: Callable[[], list[Any]]) -> _Case:
        key = _signature(kernel)
        if key not in self._cases:
            inputs, function = make(), not self._settings.skip_check and self._settings.ref_prog
            reference = Reference(function, kernel.plan, inputs, self._written) if function else None
            self._cases[key] = _Case(Held(inputs, self._folder), reference)
        return self._cases[key]

    def problem(self, candidate: Candidate, case: _Case) -> str:
        """What is wrong with its results, or "". If nothing is, it has voted."""
        earlier, previous, problem = case.latest or (None, None, "")
        held: Held[Results] | None = self._run(trials.compare, candidate, case.inputs, self._written, previous)
        if held is None:
            assert earlier
            self.vote.repeat(candidate, earlier)
            return problem
        if previous:
            previous.delete()
        if not (problem := self._mismatch(held.get(), case)):
            self._cast(candidate, held.get(), case)
        case.latest = candidate, held, problem
        return problem

    def _mismatch(self, results: Results, case: _Case) -> str:
        manual = self._settings.manual_check_prog
        if not case.reference:
            own = list(results.main.values())
            return manual_mismatch(manual, own, own) if manual else ""
        if manual:
            return case.reference.checked_by(results, manual)
        return case.reference.mismatch(results, self._settings.tolerance)

    def _difference(self, one: Answer, other: Answer) -> str:
        """Both ways round, since each side's size sets a tolerance of its own."""
        if manual := self._settings.manual_check_prog:
            return manual_mismatch(manual, one.value, other.value)
        inputs = (value for case in self._cases.values() for value in case.inputs.get())
        mismatch = self._settings.tolerance.for_inputs(inputs).mismatch
        if one.unwritten != other.unwritten:
            return "they write different elements"
        return mismatch(one.value, other.value, other.perturbed) or mismatch(other.value, one.value, one.perturbed)

    def _cast(self, candidate: Candidate, results: Results, case: _Case) -> None:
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
        self.vote.cast(candidate, answers, not case.reference and _is_idle(results, inputs))


class Checker:
    """Checks each candidate on its inputs, and again on `Inputs.varied` if those could hide a wrong result.

    The kernel may not be meant for the varied inputs, so the second check counts only if some candidate passes it.
    """

    def __init__(self, inputs: Inputs, settings: Settings, run: Run, folder: str) -> None:
        self._inputs, self._settings = inputs, settings
        self._written: set[str] = set()
        self._first, self._second = (_Check(settings, run, folder, self._written) for _ in range(2))
        self._shared: dict[Hashable, Any] = {}
        self._varied_cases: dict[Hashable, _Case | None] = {}
        self._passed: list[Candidate] = []
        self._failed_on_varied: dict[Candidate, str] = {}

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
        if problem := self._first.problem(candidate, self._case(candidate)):
            raise TrialFailed(f"its result is wrong: {problem}")
        self._passed.append(candidate)
        if case := self._varied_case(candidate):
            try:
                problem = self._second.problem(candidate, case)
            except TrialFailed as failure:
                problem = str(failure)
            if problem:
                self._failed_on_varied[candidate] = problem

    def ruled_out(self) -> dict[Candidate, str]:
        """Those that passed `check` and lose to the others so far, with the reason."""
        lost, varied = self._losers()
        if self.ignores_varied_inputs():
            return lost
        return {one: f"on random inputs, {reason}" for one, reason in varied.items()} | lost

    def ignores_varied_inputs(self) -> bool:
        lost, varied = self._losers()
        return bool(varied) and all(one in lost or one in varied for one in self._passed)

    def _losers(self) -> tuple[dict[Candidate, str], dict[Candidate, str]]:
        has_reference = self._settings.ref_prog is not None
        lost = self._first.vote.losers(self._passed, has_reference)
        left = [one for one in self._passed if one not in lost and one not in self._failed_on_varied]
        return lost, self._failed_on_varied | self._second.vote.losers(left, has_reference)

    def _case(self, candidate: Candidate) -> _Case:
        kernel = candidate.kernel
        assert kernel
        return self._first.case(kernel, lambda: self._share(self._first, kernel, self._inputs.for_kernel(kernel)))

    def _varied_case(self, candidate: Candidate) -> _Case | None:
        kernel = candidate.kernel
        assert kernel
        if (key := _signature(kernel)) not in self._varied_cases:
            self._varied_cases[key] = None
            if varied := self._inputs.varied(kernel, self.inputs(candidate).get()):
                with contextlib.suppress(Exception):  # the reference may refuse them
                    self._varied_cases[key] = self._second.case(
                        kernel, lambda: self._share(self._second, kernel, varied)
                    )
        return self._varied_cases[key]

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
