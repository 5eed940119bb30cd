"""How a search is set up, and what it raises and warns about."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from smalti.errors import SmaltiError
from smalti.profiler.bench import Backend, check_choices
from smalti.profiler.supply import TensorSupplyType
from smalti.profiler.tolerance import Tolerance


class AutotuneError(SmaltiError):
    """The search was set up wrongly, or no candidate worked."""


class AutotuneWarning(UserWarning):
    """A candidate that compiled gave a wrong result, faulted or hung. That is a bug, in the kernel or in smalti."""


@dataclass(frozen=True)
class Settings:
    """The keywords of `autotune`. docs/tuning.md explains each."""

    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    backend: Backend = "event"
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[..., Sequence[Any]] | None = None
    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None
    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    skip_check: bool = False
    switches: bool | Sequence[str] = False
    early_stop: bool = False
    early_stop_factor: float = 2.0
    cache_input_tensors: bool = False  # has no effect: candidates with equal parameters always share inputs

    def __post_init__(self) -> None:
        if self.timeout <= 0 or self.early_stop_factor < 1:
            raise AutotuneError("timeout must be positive, and early_stop_factor at least 1")
        check_choices(self.backend)
        Tolerance(self.rtol, self.atol, self.max_mismatched_ratio)  # refuses bad values

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol, self.max_mismatched_ratio)
