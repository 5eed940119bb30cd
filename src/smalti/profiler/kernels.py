"""A kernel's Profiler, which `kernel.get_profiler()` returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from smalti.profiler.bench import Backend, Summary, do_bench
from smalti.profiler.compare import as_list, clone, mismatch
from smalti.profiler.supply import Parameter, TensorSupplyType, describe, supply
from smalti.runtime.devices import Device
from smalti.runtime.plan import Plan, TensorParameter


class Profiled(Protocol):
    @property
    def plan(self) -> Plan: ...

    @property
    def device(self) -> Device: ...

    def __call__(self, *arguments: Any) -> Any: ...


@dataclass(frozen=True, slots=True)
class Tolerance:
    rtol: float
    atol: float
    max_mismatched_ratio: float

    def mismatch(self, actual: Sequence[Any], expected: Sequence[Any]) -> str:
        """How two lists of results differ, or "". An expected result of None is not compared."""
        if len(actual) != len(expected):
            return f"the kernel has {len(actual)} results, and the reference {len(expected)}"
        for index, (left, right) in enumerate(zip(actual, expected, strict=True)):
            if right is not None and (how := mismatch(left, right, self.rtol, self.atol, self.max_mismatched_ratio)):
                return f"result {index}: {how}"
        return ""


def results_of(function: Callable[..., Any], plan: Plan, inputs: Sequence[Any]) -> list[Any]:
    """Call a kernel or its reference on copies of the inputs. If it returns nothing, it works in place."""
    copies = [clone(value) for value in inputs]
    return as_list(function(*copies)) or written_among(plan, copies)


def written_among(plan: Plan, inputs: Sequence[Any]) -> list[Any]:
    pairs = zip(plan.given, inputs, strict=False)
    return [value for one, value in pairs if isinstance(one, TensorParameter) and one.written and value is not None]


class Profiler:
    """Checks and times a kernel, on inputs that it makes unless they are passed."""

    def __init__(self, kernel: Profiled, tensor_supply_type: TensorSupplyType | None = None) -> None:
        self.func = kernel
        self.supply_type = tensor_supply_type or TensorSupplyType.Auto

    def __call__(self, *arguments: Any) -> Any:
        return self.func(*arguments)

    def parameters(self, sizes: Mapping[str, int] | None = None) -> list[Parameter]:
        return [describe(parameter, sizes or {}) for parameter in self.func.plan.given]

    def inputs(self, sizes: Mapping[str, int] | None = None) -> list[Any]:
        """Fresh arguments for the kernel. `sizes` gives dynamic sizes and scalar parameters their values."""
        return [supply(one, self.supply_type, self.func.device, sizes or {}) for one in self.parameters(sizes)]

    _get_inputs = inputs  # TileLang's examples use this name

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self.inputs())

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Compare the kernel's results with the reference's; for a kernel without any, the tensors that it writes."""

        def check(actual: list[Any], expected: list[Any]) -> None:
            if how := Tolerance(rtol, atol, max_mismatched_ratio).mismatch(actual, expected):
                raise AssertionError(f"{self.func.plan.name} differs from its reference: {how}")

        self.manual_assert_close(reference_program, input_tensors, check)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None,
        manual_check_prog: Callable[[list[Any], list[Any]], object],
    ) -> None:
        """Hand the kernel's results and the reference's to a check of your own."""
        inputs, plan = self.inputs() if input_tensors is None else input_tensors, self.func.plan
        # The kernel goes first, or memory that it fails to write might hold the reference's leftovers.
        manual_check_prog(results_of(self.func, plan, inputs), results_of(reference_program, plan, inputs))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Look for races: the same inputs must give the same results, but for rounding."""
        inputs, plan = self.inputs(), self.func.plan
        first = results_of(self.func, plan, inputs)
        for run in range(2, repeat + 2):
            if how := Tolerance(1e-5, 1e-8, 0).mismatch(results_of(self.func, plan, inputs), first):
                raise AssertionError(f"run {run} of {plan.name} differs from the first: {how}")

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: Backend = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: Summary = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        device: Any = None,
        early_stop_baseline: float | None = None,
    ) -> Any:
        """The milliseconds that the kernel takes, or `func` on the kernel's inputs. See `do_bench`."""
        inputs = self.inputs(dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        timed = func or self.func
        return do_bench(
            lambda: timed(*inputs),
            warmup,
            rep,
            n_warmup,
            n_repeat,
            quantiles,
            backend=backend,
            return_mode=return_mode,
            device=place_of(inputs, self.func.device) if device is None else device,
            early_stop_baseline=early_stop_baseline,
        )


def place_of(inputs: Sequence[Any], default: Device) -> str:
    """Where a call with these inputs runs, in do_bench's words."""
    for value in inputs:
        if hasattr(value, "__dlpack_device__"):
            kind, index = value.__dlpack_device__()
            return f"cuda:{index}" if kind in (2, 13) else "cpu"  # DLPack's CUDA and CUDA-managed
    return f"cuda:{default.index}" if default.platform == "cuda" else "cpu"
