"""Finding a function's source, and making its rewritten twin.

A function's source is the text that Python compiled it from. That is kept from the time of its definition, so a later
edit of its file changes nothing, here as in any other function.
"""

import __future__

import ast
import contextlib
import functools
import inspect
import os
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from smalti import forks
from smalti.errors import CompileError, Span
from smalti.language import rewrite
from smalti.language.outline import Outline, read

_POSTPONED = __future__.annotations.compiler_flag

_lock = forks.Lock()  # rewriting changes the cached tree, and Python 3.11's parser is not safe in two threads
_started = time.time()
_versions: dict[str, list[str]] = {}  # the texts that each file was seen to have, the latest first
_texts: dict[int, str] = {}  # by the id of a code object

packages: set[str] = set()
"""The top-level packages in which a kernel or a macro was defined."""


def span_of(function: FunctionType) -> Span:
    return Span(function.__code__.co_filename, function.__code__.co_firstlineno)


def remember(function: Callable[..., Any]) -> None:
    """Keep the source of a function that has just been defined, and of those that it wraps or will define."""
    for each in (function, inspect.unwrap(function)):
        if isinstance(each, FunctionType):
            packages.add(str(each.__globals__.get("__name__")).partition(".")[0])
            with _lock, contextlib.suppress(CompileError):  # a function of the lazy style needs none
                _text(each)


def is_known(function: FunctionType) -> bool:
    return id(function.__code__) in _texts


def annotations(function: FunctionType, code: CodeType) -> list[str]:
    """Those of the parameters of `code`, which is the function's own or is inside it. None if it has no source."""
    with _lock, contextlib.suppress(CompileError):
        if found := _definitions(_text(function), code.co_filename).get((code.co_firstlineno, code.co_name)):
            return list(found.outline.annotations.values())
    return []


def outline(function: FunctionType) -> Outline:
    with _lock:
        return _find(function).outline


def twin(function: FunctionType) -> Callable[[object], Callable[..., Any]]:
    """What makes the rewritten function for a scope. That shares the closure, and takes all arguments by position."""
    with _lock:
        code = _find(function).rewritten(function.__code__)
        _keep(code, _text(function))  # the functions that it defines may be compiled otherwise than in their file
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def make(scope: object) -> Callable[..., Any]:
        closure = tuple(CellType(scope) if name == rewrite.SCOPE else cells[name] for name in code.co_freevars)
        return FunctionType(code, function.__globals__, function.__name__, None, closure)

    return make


def _find(function: FunctionType) -> "_Definition":
    code = function.__code__
    found = _definitions(_text(function), code.co_filename).get((code.co_firstlineno, code.co_name))
    if found is None:
        raise _moved(function)
    return found


def _moved(function: FunctionType) -> CompileError:
    return CompileError(
        f"the source of {function.__name__} is not where Python says it is",
        span_of(function),
        "A kernel must be written with `def`. If its file has changed since it was imported, import it again.",
    )


def _text(function: FunctionType) -> str:
    """The whole text of its file. If that may have been edited, it is the version that compiles to its code."""
    code = function.__code__
    if id(code) in _texts:
        return _texts[id(code)]
    versions = _versions.setdefault(code.co_filename, [])
    with contextlib.suppress(OSError):
        if (text := "".join(inspect.findsource(function)[0])) not in versions[:1]:
            versions[:] = dict.fromkeys((text, *versions))
    if not versions:
        raise CompileError(
            f"Python has no source for {function.__name__}, and smalti reads a kernel's source",
            span_of(function),
            "Define it in a file or a notebook cell, rather than with exec, `python -c` or standard input.",
        )
    is_edited = os.path.isfile(code.co_filename) and (
        len(versions) > 1 or os.stat(code.co_filename).st_ctime > _started
    )
    if is_edited and "@pytest_ar" not in function.__globals__:  # pytest compiles a text of its own
        versions = [text for text in versions if code in _compiled(text, code.co_filename, code.co_flags & _POSTPONED)]
    if not versions:
        raise _moved(function)
    _keep(code, versions[0])
    return versions[0]


def _keep(code: CodeType, text: str) -> None:
    for inner in _within(code):
        if id(inner) not in _texts:
            _texts[id(inner)] = text
            weakref.finalize(inner, _texts.pop, id(inner), None)


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


@functools.lru_cache(maxsize=8)
def _compiled(text: str, file: str, flags: int) -> frozenset[CodeType]:
    try:
        return frozenset(_within(compile(text.removeprefix("\ufeff"), file, "exec", flags, dont_inherit=True)))
    except (SyntaxError, ValueError):
        return frozenset()


@dataclass
class _Definition:
    node: ast.FunctionDef
    owner: str  # the class whose private names it may use
    code: CodeType | None = None
    _outline: Outline | None = None

    @property
    def outline(self) -> Outline:
        self._outline = self._outline or read(self.node)
        return self._outline

    def rewritten(self, original: CodeType) -> CodeType:
        if self.code is None:
            self.outline  # noqa: B018  (it must be read before the tree changes)
            try:
                self.code = self._compile(rewrite.Rewriter(self.node, original.co_filename).rewrite(), original)
            except BaseException:
                _definitions.cache_clear()
                raise
        return self.code

    def _compile(self, body: list[ast.stmt], original: CodeType) -> CodeType:
        """Compile the new body inside a function that has its free variables, and a class that mangles its names."""
        free = ", ".join((rewrite.SCOPE, *original.co_freevars))
        hidden = "" if not self.owner or self.owner in original.co_freevars else f"global {self.owner}"
        shell: Any = ast.parse(f"def outer({free}):\n {hidden}\n class {self.owner or '_' * 9}:\n  def inner(): pass")
        inner, given = shell.body[0].body[-1].body[0], self.node.args
        in_order = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
        inner.args.args = [ast.copy_location(ast.arg(part.arg), part) for part in in_order if part]
        inner.name, inner.body = self.node.name, body
        inner.lineno, inner.end_lineno = original.co_firstlineno, self.node.end_lineno
        flags = original.co_flags & _POSTPONED
        code: CodeType = compile(shell, original.co_filename, "exec", flags, dont_inherit=True)
        for _ in range(3):
            code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
        return code


@functools.lru_cache(maxsize=64)
def _definitions(text: str, file: str) -> dict[tuple[int, str], _Definition]:
    """The functions of a source text, by first line and name."""
    found = {}

    def visit(node: ast.AST, owner: str) -> None:
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *[decorator.lineno for decorator in node.decorator_list]])
            found[first, node.name] = _Definition(node, owner)
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            for child in getattr(node, field, ()):
                visit(child, node.name if isinstance(node, ast.ClassDef) else owner)

    with contextlib.suppress(SyntaxError):
        visit(ast.parse(text.removeprefix("\ufeff"), file), "")
    return found
