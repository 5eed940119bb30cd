"""Kernels that the command line names as `file.py:function ARGUMENTS`."""

import ast
import functools
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from smalti.errors import SmaltiError

if TYPE_CHECKING:
    from smalti.kernel.kernel import Kernel

PLACE = re.compile(r"(.+\.py):([\w.]+)")


def load_kernel(place: str, words: Sequence[str] = ()) -> "Kernel":
    """The place names a kernel, a program, a @jit function or a plain function that returns one of those.

    The words are its arguments: `4096`, `dtype=float16`, `tile=(64,64)`. What is not a Python literal is a string.
    """
    import inspect

    from smalti.kernel.kernel import Kernel, as_program

    found = _find(place)
    positional = [_literal(word) for word in words if not re.match(r"\w+=", word)]
    keywords = {name: _literal(value) for name, _, value in (w.partition("=") for w in words if re.match(r"\w+=", w))}
    if inspect.isfunction(found):
        try:
            inspect.signature(found).bind(*positional, **keywords)
        except TypeError as error:
            raise SmaltiError(f"{place}: {error}") from None
        found, positional, keywords = found(*positional, **keywords), [], {}
    if hasattr(found, "compile"):
        found = found.compile(*positional, **keywords)
    elif positional or keywords:
        raise SmaltiError(f"{place} is not a function, so it takes no arguments")
    return found if isinstance(found, Kernel) else Kernel(as_program(found))


def _find(place: str) -> Any:
    if not (named := PLACE.fullmatch(place)):
        raise SmaltiError(f"{place!r} does not name a kernel: write file.py:function")
    if not Path(named[1]).is_file():
        raise SmaltiError(f"there is no file {named[1]}")
    module = _import(Path(named[1]).resolve())
    try:
        return functools.reduce(getattr, named[2].split("."), module)
    except AttributeError:
        raise SmaltiError(f"{named[1]} defines no {named[2]}") from None


@functools.cache
def _import(path: Path) -> ModuleType:
    """As `python file.py` would, with the file's folder on the path, but not as __main__."""
    import importlib.util

    spec = importlib.util.spec_from_file_location(path.stem if path.stem not in sys.modules else f"_{path.stem}", path)
    assert spec and spec.loader
    sys.path.insert(0, str(path.parent))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _literal(word: str) -> Any:
    try:
        return ast.literal_eval(word)
    except (ValueError, SyntaxError):
        return word
