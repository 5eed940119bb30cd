"""Kernels that the command line names as `file.py:function ARGUMENTS`."""

import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from smalti.cli.values import read_arguments
from smalti.errors import SmaltiError

if TYPE_CHECKING:
    from smalti.kernel.kernel import Kernel

KERNEL_PATH = re.compile(r"(.+\.py):([\w.]+)")


def load_kernel(path: str, words: Sequence[str] = ()) -> "Kernel":
    """`path` names a kernel, a program, a @jit function or a plain function that returns one of those.

    The words are its arguments: `4096`, `dtype=float16`, `tile=(64,64)`.
    """
    import inspect

    from smalti.kernel.kernel import Kernel, as_program

    found = _find(path)
    function = found if inspect.isfunction(found) else getattr(found, "__wrapped__", lambda: None)
    positional, keywords = read_arguments(function, words)
    if inspect.isfunction(found):
        try:
            inspect.signature(found).bind(*positional, **keywords)
        except TypeError as error:
            raise SmaltiError(f"{path}: {error}") from None
        found, positional, keywords = found(*positional, **keywords), [], {}
    if hasattr(found, "compile"):
        found = found.compile(*positional, **keywords)
    elif positional or keywords:
        raise SmaltiError(f"{path} is not a function, so it takes no arguments")
    return found if isinstance(found, Kernel) else Kernel(as_program(found))


def file_of(path: str) -> Path:
    if not (named := KERNEL_PATH.fullmatch(path)):
        raise SmaltiError(f"{path!r} does not name a kernel: write file.py:function")
    return Path(named[1])


def _find(path: str) -> Any:
    file, name = file_of(path), path.rpartition(":")[2]
    if not file.is_file():
        raise SmaltiError(f"there is no file {file}")
    module = _import(file.resolve())
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise SmaltiError(f"{file} defines no {name}") from None


@functools.cache
def _import(file: Path) -> ModuleType:
    """As `python file.py` would, with the file's folder on the path, but not as __main__."""
    import importlib.util

    spec = importlib.util.spec_from_file_location(file.stem if file.stem not in sys.modules else f"_{file.stem}", file)
    assert spec and spec.loader
    sys.path.insert(0, str(file.parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
