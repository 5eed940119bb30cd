"""Running a kernel or its reference for the results, on copies of the inputs."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from smalti.profiler.compare import as_list, clone, dtype_name, float_facts, identical, library_of, widened
from smalti.profiler.tolerance import Tolerance
from smalti.runtime.code import Code
from smalti.runtime.frameworks import is_torch
from smalti.runtime.launcher import Launcher
from smalti.runtime.plan import Plan, TensorParameter

ManualCheck: TypeAlias = Callable[[list[Any], list[Any]], object]

_INTEGER_POISON = 0x5A


@dataclass(frozen=True)
class Results:
    """A kernel's outputs and the inputs that it writes, by name. `unwritten` counts the gaps in each output."""

    outputs: dict[str, Any]
    written: dict[str, Any]
    unwritten: dict[str, int]

    @property
    def tensors(self) -> dict[str, Any]:
        return self.outputs | self.written

    @property
    def main(self) -> dict[str, Any]:
        """Those that a reference returns."""
        return self.outputs or self.written


def launcher_of(code: Code) -> Launcher:
    return Launcher(code.plan, lambda _: code)


def run_poisoned(code: Code, inputs: Sequence[Any], written: Set[str]) -> Results:
    """The outputs, and the inputs that `written` names.

    A fresh output may hold the right answer of an earlier run, so the kernel runs again on poisoned ones.
    """
    plan, copies = code.plan, [clone(value) for value in inputs]
    outputs = dict(zip(plan.results, as_list(launcher_of(code)(*copies)), strict=True))
    if not all(is_torch(output) or isinstance(output, np.ndarray) for output in outputs.values()):
        return Results(outputs, _named(plan, copies, written), dict.fromkeys(outputs, 0))  # JAX's cannot be written
    unwritten = dict.fromkeys(outputs, 0)
    if outputs:
        _run_into(code, inputs, outputs, _poison)
        suspects = {name: _holds_poison(output) for name, output in outputs.items()}
        if any(suspect.any() for suspect in suspects.values()):  # a kernel may also compute the poison's value
            zeroed = {name: clone(output) for name, output in outputs.items()}
            _run_into(code, inputs, zeroed, lambda _: 0)
            unwritten = {name: int((suspects[name] & ~_holds_poison(zeroed[name])).sum()) for name in outputs}
    return Results(outputs, _named(plan, copies, written), unwritten)


def _poison(output: Any) -> float:
    dtype = dtype_name(output)
    return math.nan if "float" in dtype and "e2m1" not in dtype else True if dtype == "bool" else _INTEGER_POISON


def _holds_poison(output: Any) -> Any:
    values, poison = widened(output), _poison(output)
    return values != values if math.isnan(poison) else values == poison


def _run_into(code: Code, inputs: Sequence[Any], outputs: dict[str, Any], fill: Callable[[Any], float]) -> None:
    for output in outputs.values():
        output[...] = fill(output)
    values = dict(zip((given.name for given in code.plan.given), map(clone, inputs), strict=True)) | outputs
    parameters = tuple(
        replace(one, origin="given") if isinstance(one, TensorParameter) and one.name in outputs else one
        for one in code.plan.parameters
    )
    plan = replace(code.plan, parameters=parameters, results=())
    launcher_of(replace(code, plan=plan))(*(values[given.name] for given in plan.given))


def written_inputs(plan: Plan) -> set[str]:
    return {one.name for one in plan.given if isinstance(one, TensorParameter) and one.written}


def _named(plan: Plan, inputs: Sequence[Any], names: Set[str]) -> dict[str, Any]:
    pairs = zip(plan.given, inputs, strict=False)
    return {one.name: value for one, value in pairs if one.name in names and hasattr(value, "shape")}


def perturbed(value: Any) -> Any:
    """A copy with floats moved by one rounding, up or down. Whole numbers stay: they may be masks or indices."""
    if not (is_torch(value) or isinstance(value, np.ndarray)) or "float" not in dtype_name(value) or value.itemsize < 2:
        return clone(value)
    xp, wide = library_of(value), widened(value.detach() if is_torch(value) else value)
    signs = np.asarray(np.random.default_rng(0).integers(0, 2, tuple(value.shape), np.int8) * 2 - 1)
    step = float(float_facts(dtype_name(value)).eps) * widened(xp.asarray(signs, device=wide.device))
    return with_values(value, xp.where(wide == wide.round(), wide, wide * (1 + step)))


def with_values(like: Any, values: Any) -> Any:
    """A tensor with the dtype and strides of `like`. A broadcast or read-only one cannot be filled, and is returned."""
    if (copy := clone(like)) is not like:
        copy[...] = library_of(like).asarray(values)
    return copy


def manual_mismatch(check: ManualCheck, actual: Sequence[Any], expected: Sequence[Any]) -> str:
    """Why a user's check fails, or "". It fails by assertion, or by returning False."""
    try:
        verdict: Any = check([clone(value) for value in actual], [clone(value) for value in expected])
    except AssertionError as error:
        return f"the check failed: {str(error).strip()}".removesuffix(": ")
    if hasattr(verdict, "dtype") and dtype_name(verdict) == "bool":
        verdict = bool(verdict.all())
    return "the check returned False" if verdict is False else ""


class Reference:
    """What a reference function gives for some inputs. If it returns nothing, it works in place."""

    def __init__(self, function: Callable[..., Any], plan: Plan, inputs: Sequence[Any], written: Set[str]) -> None:
        self._function, self._plan, self._inputs, self._written = function, plan, inputs, written
        self._returned, self._changed = self._run([clone(value) for value in inputs])

    def covers(self, results: Results) -> set[str]:
        """The names of the results that it has an answer for."""
        returned = zip(self._counterparts(results), self._returned, strict=False)
        return {name for name, value in returned if value is not None} | self._changed.keys()

    def mismatch(self, results: Results, tolerance: Tolerance) -> str:
        """How a kernel's results differ, or "". An expected result of None is not compared."""
        if len(paired := self._counterparts(results)) != len(self._returned):
            return f"the kernel has {len(results.main)} results, and the reference {len(self._returned)}"
        tolerance = tolerance.for_inputs(self._inputs)
        for index, ((name, actual), expected) in enumerate(zip(paired.items(), self._returned, strict=True)):
            other = functools.partial(self._perturbed_result, index)
            if expected is not None and (how := tolerance.mismatch(actual, expected, other)):
                return f"result {index}: {how}"
            if expected is not None and "float" not in dtype_name(actual) and (count := results.unwritten.get(name)):
                return f"result {index}: {count} elements are never written"  # the poison may be what is expected
        for name in self._changed.keys() - paired.keys():
            other = functools.partial(self._perturbed_result, name)
            if how := tolerance.mismatch(results.written[name], self._changed[name], other):
                return f"{name}: {how}"
        return ""

    def checked_by(self, results: Results, check: ManualCheck) -> str:
        return manual_mismatch(check, list(results.main.values()), self._returned)

    def _counterparts(self, results: Results) -> dict[str, Any]:
        """The results that it returns. Written inputs of other shapes are workspaces, and then those that are read."""
        if results.outputs or len(results.written) <= len(self._returned):
            return results.main
        shapes = [tuple(np.shape(value)) for value in self._returned]
        alike = {name: value for name, value in results.written.items() if tuple(value.shape) in shapes}
        if len(alike) <= len(self._returned):
            return alike
        read = {one.name for one in self._plan.given if isinstance(one, TensorParameter) and one.read}
        return {name: value for name, value in alike.items() if name not in read}

    def _run(self, copies: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """What it returns, and those of the kernel's written inputs that it changes."""
        written = _named(self._plan, copies, self._written)
        before = {name: clone(value) for name, value in written.items()}
        returned = as_list(self._function(*copies)) or list(written.values())
        changed = {name: value for name, value in written.items() if not identical(value, before[name])}
        return [clone(value) for value in returned], changed

    def _perturbed_result(self, key: int | str) -> Any:
        return self._perturbed_results.get(key)

    @functools.cached_property
    def _perturbed_results(self) -> dict[int | str, Any]:
        with contextlib.suppress(Exception):  # it may insist on, say, a symmetric matrix
            returned, changed = self._run([perturbed(value) for value in self._inputs])
            return dict([*enumerate(returned), *changed.items()])
        return {}
