"""Modules that exist only as a table of where their names live."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from smalti.errors import SmaltiError, closest

TILELANG_VERSION = "0.1.16"  # whose names these are

_HELPERS = "smalti.compat.helpers"
_LANGUAGE = {"smalti.compat.products": "gemm gemm_v1 gemm_v2 wgmma_gemm", "smalti.language": "*"}
_HINTS = "smalti.compat.layouts"
_SUPPLY = {"smalti.profiler": "TensorSupplyType", "smalti.compat.testing": "torch_assert_close"}
_SWIZZLES = {_HINTS: "make_mma_swizzle_layout"}
_TARGETS = {"smalti.compat.device": "determine_target check_cuda_availability check_hip_availability"}
_ADAPTERS = {"smalti.compat.adapters": "BaseKernelAdapter"}
_CALLBACKS = {_HELPERS: "register_cuda_postproc register_cuda_postproc_callback"}

# For each path: the modules that hold its names, with the names that it takes from each. "*" is all of them.
_MODULES: dict[str, dict[str, str]] = {
    "": {"smalti": "*", **_CALLBACKS},
    "autotuner": {"smalti.autotuner": "*"},
    "autotuner.capture": {"smalti.autotuner": "*"},
    "autotuner.tuner": {"smalti.autotuner": "*"},
    "cache": {_HELPERS: "clear_cache"},
    "carver.arch": {"smalti.compat.device": "CUDA"},
    "carver.arch.driver": {"smalti.compat.device": "*"},
    "backend": {},
    "backend.target": _TARGETS,
    "contrib": {},
    "contrib.nvcc": {"smalti.compat.device": "get_target_compute_version parse_compute_version"},
    "cuda": {},
    "cuda.intrinsics": _SWIZZLES,
    "cuda.intrinsics.layout.mma_layout": _SWIZZLES,
    "cuda.intrinsics.sparse_layout": {"smalti.language.sparse": "get_e_factor GROUP_CONFIG"},
    "cuda.language": _LANGUAGE,
    "cuda.target": _TARGETS,
    "dtypes": {"smalti.language": "*"},
    "engine": {**_CALLBACKS, "smalti": "lower"},
    "engine.callback": _CALLBACKS,
    "engine.lower": {"smalti": "lower"},
    "engine.param": {"smalti.profiler.supply": "KernelParam"},
    "env": {_HELPERS: "TILELANG_CACHE_DIR CUDA_HOME env"},
    "intrinsics": _SWIZZLES,
    "jit": {"smalti": "jit compile par_compile JITKernel JITImpl"},
    "jit.adapter": _ADAPTERS,
    "jit.adapter.base": _ADAPTERS,
    "jit.kernel": {"smalti": "JITKernel"},
    "language": _LANGUAGE,
    "language.common": _LANGUAGE,
    "language.dtypes": {"smalti.language": "*", _HELPERS: "_TORCH_DTYPE_TO_STR"},
    "language.fp8": {_HELPERS: "determine_fp8_type determine_torch_fp8_type"},
    "language.kernel": {"smalti.language": "*"},
    "language.tir": {"smalti.language": "*"},
    "language.tir.ir": {"smalti.language": "*"},
    "layout": {_HINTS: "*", "smalti.language": "Layout Fragment"},
    "layout.fragment": {_HINTS: "*", "smalti.language": "Fragment"},
    "layout.swizzle": {_HINTS: "*"},
    "math": {_HELPERS: "cdiv next_power_of_2"},
    "primitives": {},
    "primitives.gemm": {},
    "primitives.gemm.base": {"smalti.language": "GemmWarpPolicy"},
    "profiler": {"smalti.profiler": "*"},
    "profiler.bench": {"smalti.profiler": "do_bench", "smalti.profiler.bench": "suppress_stdout_stderr"},
    "rocm": {},
    "rocm.target": _TARGETS,
    "testing": {"smalti.compat.testing": "*"},
    "tileop": {},
    "tileop.base": {"smalti.language": "GemmWarpPolicy"},
    "tools": {"smalti.compat.costs": "*"},
    "transform": {"smalti": "PassConfigKey", _HELPERS: "simplify_prim_func"},
    "transform.pass_config": {"smalti": "PassConfigKey"},
    "transform.simplify": {_HELPERS: "simplify_prim_func apply_simplify"},
    "tvm": {"smalti": "DataType"},
    "tvm.ir": {"smalti.language": "PrimExpr"},
    "tvm.target": {_HELPERS: "Target"},
    "tvm.testing": {"smalti.compat.testing": "*"},
    "tvm.tir": {"smalti.compat.tir": "*"},
    "tvm.tirx": {"smalti.compat.tir": "*"},
    "utils": _SUPPLY,
    "utils.device": {"smalti.compat.device": "get_current_device"},
    "utils.target": _TARGETS,
    "utils.tensor": {**_SUPPLY, _HELPERS: "get_tensor_supply map_torch_type"},
}
_ALSO_FUNCTIONS = ("jit", "engine.lower")  # importing such a module must not hide the function of its name
_NO_PASSES = "A program is not in TVM's IR, so no pass over that can run. Leave the pass out."
# Scripts import these at the top and often never use them, so it is a use that fails, not the import.
_LEFT_OUT = {
    "carver": "List the configurations for smalti.autotune yourself.",
    "cuda.intrinsics": "The compiler picks the tensor core instructions: use T.gemm.",
    "intrinsics": "The compiler picks the tensor core instructions: use T.gemm.",
    "tools": "Use `smalti explain` to see a kernel's layouts and costs.",
    "tvm.tir.stmt_functor": _NO_PASSES,
    "tvm.tirx.stmt_functor": _NO_PASSES,
    "tvm": "smalti is not built on TVM: use the functions of its language.",
}


class MissingFeature(SmaltiError, AttributeError):
    """A part of TileLang that smalti does not have."""


def _reason(path: str) -> str:
    return next((why for root, why in _LEFT_OUT.items() if path == root or path.startswith(root + ".")), "")


class _Facade(ModuleType):
    """A module whose names are looked up in others."""

    @property
    def _path(self) -> str:
        return "tvm" + self.__name__[3:] if self.__name__.startswith("tvm") else self.__name__.partition(".")[2]

    @property
    def __all__(self) -> list[str]:
        sources = _MODULES.get(self._path, {}).items()
        return [
            name
            for home, names in sources
            for name in (importlib.import_module(home).__all__ if names == "*" else names.split())
        ]

    def __getattr__(self, name: str) -> Any:
        if name == "__file__" and not self._path:
            return sys.modules["smalti"].__file__
        if name in ("__version__", "version") and self.__name__ == "tilelang":
            return TILELANG_VERSION
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        inner = f"{self._path}.{name}".lstrip(".")
        if inner in _MODULES and inner not in _ALSO_FUNCTIONS:
            return importlib.import_module(f"{self.__name__}.{name}")
        for home, names in _MODULES.get(self._path, {}).items():
            if name in names.split() or (names == "*" and hasattr(importlib.import_module(home), name)):
                return vars(self).setdefault(name, getattr(importlib.import_module(home), name))
        if _reason(inner):
            return importlib.import_module(f"{self.__name__}.{name}")
        if self._path == "language":
            getattr(importlib.import_module("smalti.language"), name)
        children = [path.rpartition(".")[2] for path in _MODULES if path.rpartition(".")[0] == self._path]
        raise no_such_name(self.__name__, name, [*self.__all__, *children])

    def __setattr__(self, name: str, value: Any) -> None:
        if not (isinstance(value, _Facade) and value._path in _ALSO_FUNCTIONS):
            super().__setattr__(name, value)


class _LeftOut(_Facade):
    """A name of a part that smalti lacks. It may be imported, and fails when it is called."""

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise SmaltiError(f"smalti has no {self.__name__}. {_reason(self._path)}".strip())


def no_such_name(module: str, name: str, known: Sequence[str]) -> MissingFeature:
    close = closest(name, known)
    return MissingFeature(
        f"smalti has no {module}.{name}.".replace("no smalti.", "no ") + (f" Did you mean {close}?" if close else "")
    )


class _Finder:
    """Finds the table's modules under one package, and loads them."""

    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != self.package or name == "smalti.jit":
            return None
        if package == "tvm" or inner in _MODULES or _reason(inner):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        parent, _, last = name.rpartition(".")
        if isinstance(module := sys.modules.get(parent), _Facade):
            try:
                getattr(module, last)
            except SmaltiError as error:  # with no `name`, `from parent import last` shows this text too
                raise ModuleNotFoundError(str(error)) from None
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        facade = _Facade(spec.name)
        return facade if facade._path in _MODULES else _LeftOut(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def serve(package: str, first: bool = False) -> None:
    """Let imports under `package` find the table's modules: before real ones, or where there is none."""
    if not any(isinstance(finder, _Finder) and finder.package == package for finder in sys.meta_path):
        sys.meta_path.insert(0 if first else len(sys.meta_path), _Finder(package))


def install() -> None:
    """Make `import tilelang` and its submodules give smalti, in this process."""
    if not isinstance(sys.modules.get("tilelang"), _Facade):
        for name in [name for name in sys.modules if name.partition(".")[0] == "tilelang"]:
            del sys.modules[name]
    serve("tilelang", first=True)
    serve("tvm")  # which TileLang's own import provides
    importlib.import_module("tilelang")
