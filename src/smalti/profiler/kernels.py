"""A kernel's Profiler, which `kernel.get_profiler()` returns."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from smalti.profiler.bench import Backend, Summary, do_bench
from smalti.profiler.places import device_of, place_of
from smalti.profiler.results import Reference, Results, run_poisoned, written_inputs
from smalti.profiler.supply import Parameter, TensorSupplyType, describe, supply
from smalti.profiler.tolerance import Tolerance
from smalti.runtime.code import Code
from smalti.runtime.devices import Device
from smalti.runtime.plan import Plan

_ROUNDING = Tolerance(rtol=1e-5, atol=1e-8, max_mismatched_ratio=0)


class Profiled(Protocol):
    @property
    def plan(self) -> Plan: ...

    @property
    def device(self) -> Device: ...

    def code(self, device: Device) -> Code: ...

    def __call__(self, *arguments: Any) -> Any: ...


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
        atol: float | None = None,
        rtol: float | None = None,
        max_mismatched_ratio: float | None = None,
    ) -> None:
        """Compare the kernel's results with the reference's. See `Tolerance` for the defaults."""
        tolerance = Tolerance(rtol, atol, max_mismatched_ratio)
        self._check(reference_program, input_tensors, partial(Reference.mismatch, tolerance=tolerance))

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None,
        manual_check_prog: Callable[[list[Any], list[Any]], object],
    ) -> None:
        """Hand the kernel's results and the reference's to a check of your own, which asserts or returns False."""
        self._check(reference_program, input_tensors, partial(Reference.checked_by, check=manual_check_prog))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Look for races: the same inputs must give the same results, but for rounding."""
        inputs = self.inputs()
        first = self._run(inputs)
        for run in range(2, repeat + 2):
            for name, result in self._run(inputs).tensors.items():
                if how := _ROUNDING.mismatch(result, first.tensors[name]):
                    raise AssertionError(f"run {run} of {self.func.plan.name} differs from the first: {name}: {how}")

    def _check(
        self, reference: Callable[..., Any], given: Sequence[Any] | None, compare: Callable[[Reference, Results], str]
    ) -> None:
        inputs, plan = self.inputs() if given is None else given, self.func.plan
        results = self._run(inputs)
        if how := compare(Reference(reference, plan, inputs, written_inputs(plan)), results):
            raise AssertionError(f"{plan.name} differs from its reference: {how}")

    def _run(self, inputs: Sequence[Any]) -> Results:
        code = self.func.code(device_of(inputs, self.func.device))
        return run_poisoned(code, inputs, written_inputs(self.func.plan))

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
