"""TileLang's `AutoTuner`, a builder for what `@autotune` does."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from smalti.autotuner.interface import AutotuneResult, Configs, TunedFunction, list_configs
from smalti.autotuner.settings import Settings
from smalti.kernel.jit import JitFunction
from smalti.kernel.options import Options

_SCHEDULING_KEYWORDS = (
    "use_pipeline",
    "enable_grouped_compile",
    "group_compile_size",
    "benchmark_devices",
    "benchmark_multi_gpu",
)


class AutoTuner:
    """The long form: `AutoTuner.from_kernel(function, configs).set_compile_args(...).set_profile_args(...).run()`."""

    def __init__(self, kernel: Any, configs: Configs) -> None:
        self._function = kernel if isinstance(kernel, JitFunction) else JitFunction(kernel, Options())
        self._configs = configs if callable(configs) else list_configs(configs)
        self._settings = Settings()

    @classmethod
    def from_kernel(cls, kernel: Any, configs: Configs) -> Self:
        return cls(kernel, configs)

    def set_compile_args(self, out_idx: int | Sequence[int] | None = None, **keywords: Any) -> Self:
        """The keywords of `smalti.jit`."""
        self._function = self._function.with_options(**keywords, **({} if out_idx is None else {"out_idx": out_idx}))
        return self

    def set_profile_args(self, **settings: Any) -> Self:
        """The keywords of `autotune`."""
        self._settings = dataclasses.replace(self._settings, **settings)
        return self

    def run(
        self, warmup: float | None = None, rep: float | None = None, timeout: float | None = None, **settings: Any
    ) -> AutotuneResult:
        """TileLang's keywords for how to spread the work are accepted, and do nothing."""
        settings |= {"warmup": warmup, "rep": rep, "timeout": timeout}
        given = {name: value for name, value in settings.items() if value is not None}
        changes = {name: value for name, value in given.items() if name not in _SCHEDULING_KEYWORDS}
        return TunedFunction(self._function, self._configs, dataclasses.replace(self._settings, **changes)).tune()
