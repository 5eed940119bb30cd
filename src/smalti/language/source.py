"""Finding a function's source, and making its rewritten twin."""

import __future__

import ast
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from smalti.errors import CompileError, Span
from smalti.language import rewrite
from smalti.language.outline import Outline, read

_lock = threading.Lock()  # rewriting changes the cached tree, and Python 3.11's parser is not safe in two threads


def span_of(function: FunctionType) -> Span:
    return Span(function.__code__.co_filename, function.__code__.co_firstlineno)


def outline(function: FunctionType) -> Outline:
    with _lock:
        return _find(function).outline


def twin(function: FunctionType) -> Callable[[object], Callable[..., Any]]:
    """What makes the rewritten function for a scope. That shares the closure, and takes all arguments by position."""
    with _lock:
        code = _find(function).rewritten(function.__code__)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def make(scope: object) -> Callable[..., Any]:
        closure = tuple(CellType(scope) if name == rewrite.SCOPE else cells[name] for name in code.co_freevars)
        return FunctionType(code, function.__globals__, function.__name__, None, closure)

    return make


def _find(function: FunctionType) -> "_Definition":
    code = function.__code__
    try:
        lines, _ = inspect.findsource(function)
    except OSError:
        raise CompileError(
            f"Python has no source for {function.__name__}, and smalti reads a kernel's source",
            span_of(function),
            "Define it in a file or a notebook cell, rather than with exec, `python -c` or standard input.",
        ) from None
    found = _definitions("".join(lines), code.co_filename).get((code.co_firstlineno, code.co_name))
    if found is None:
        raise CompileError(
            f"the source of {function.__name__} is not where Python says it is",
            span_of(function),
            "A kernel must be written with `def`. If its file has changed since it was imported, import it again.",
        )
    return found


@dataclass
class _Definition:
    node: ast.FunctionDef
    owner: str  # the class whose private names it may use
    code: CodeType | None = None

    @functools.cached_property
    def outline(self) -> Outline:
        return read(self.node)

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
        flags = original.co_flags & __future__.annotations.compiler_flag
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
