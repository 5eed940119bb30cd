"""Rewriting a function so that its control flow and assignments go through a `Scope`, which traces them.

    if c: A           b = scope.branch(c, ...)      x, y = e      scope["x"], scope["y"] = e
    else: B           if b.then(): A                              x = scope["x"]; y = scope["y"]
                      if b.otherwise(): B           x             scope.read("x", x)
                      b.end()                       a and b       scope.both(a, lambda: b)

New nodes take the positions of the ones that they replace, so tracebacks and spans point at the user's text.
Functions and classes that are defined inside stay as they are.
"""

import ast
import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

from smalti.errors import CompileError, Span

SCOPE = "smalti·scope"  # a name that no user writes

_Node = TypeVar("_Node", bound=ast.AST)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SIGNED: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}


def own_nodes(body: Iterable[ast.AST]) -> list[ast.AST]:
    """Every node of a body, apart from those inside the functions and classes that it defines."""
    found = list(body)
    for node in found:
        if not isinstance(node, _DEFINITIONS):
            found += ast.iter_child_nodes(node)
    return found


def _stored_names(nodes: Iterable[ast.AST]) -> list[str]:
    stored = (node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    return list(dict.fromkeys(stored))


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]


def _at(place: Any, node: _Node) -> _Node:
    """Give a new node the position of `place`; of a compound statement, only its first line."""
    node.lineno, node.col_offset = place.lineno, place.col_offset  # type: ignore[attr-defined]
    node.end_lineno, node.end_col_offset = place.end_lineno, place.end_col_offset  # type: ignore[attr-defined]
    return node


def _name(place: Any, name: str, store: bool = False) -> ast.Name:
    return _at(place, ast.Name(name, ast.Store() if store else ast.Load()))


def _call(place: Any, method: str, *arguments: ast.expr | str, on: str = SCOPE) -> ast.Call:
    given = [_at(place, ast.Constant(item)) if isinstance(item, str) else item for item in arguments]
    function = _at(place, ast.Attribute(_name(place, on), method, ast.Load()))
    function.end_lineno, function.end_col_offset = function.lineno, function.col_offset  # or Python moves the call
    return _at(place, ast.Call(function, given, []))


def _later(value: ast.expr) -> ast.Lambda:
    return _at(value, ast.Lambda(ast.arguments([], [], None, [], [], None, []), value))


def _reach(place: Any, nodes: Iterable[ast.AST]) -> ast.Lambda:
    """A function that mentions the names, attributes and strings of some code. Call it before that is rewritten."""
    parts = [part for node in nodes for part in ast.walk(node)]
    names = dict.fromkeys(part.id for part in parts if isinstance(part, ast.Name))
    words = [part.attr for part in parts if isinstance(part, ast.Attribute)]
    words += [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    attributes = (ast.Attribute(_name(place, SCOPE), word, ast.Load()) for word in {*words} if word.isidentifier())
    mentioned: list[ast.expr] = [*(_name(place, name) for name in names), *(_at(place, each) for each in attributes)]
    return _later(_at(place, ast.Tuple(mentioned, ast.Load())))


def _assign(place: Any, name: str, value: ast.expr) -> ast.stmt:
    return _at(place, ast.Assign([_name(place, name, store=True)], value))


def _slot(place: Any, name: str, context: ast.expr_context) -> ast.Subscript:
    return _at(place, ast.Subscript(_name(place, SCOPE), _at(place, ast.Constant(name)), context))


def _conditions(node: ast.AST) -> list[ast.expr]:
    """The expressions right under a node, and their own `and` and `or`, of which only the truth matters."""
    is_not = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    found = [test] if (test := getattr(node, "operand" if is_not else "test", None)) else []
    for each in found:
        found += each.values if isinstance(each, ast.BoolOp) else []
    return found


class Rewriter(ast.NodeTransformer):
    """Rewrites the body of one function, in place."""

    def __init__(self, function: ast.FunctionDef, file: str) -> None:
        self.function, self.file = function, file
        self.tracked = set(_stored_names(own_nodes(function.body)))
        self.loops: list[str] = []
        self.serials = itertools.count()
        self.reads = [node for node in ast.walk(function) if isinstance(node, ast.Name) and type(node.ctx) is ast.Load]
        self.conditions = {each for node in ast.walk(function) for each in _conditions(node)}

    def rewrite(self) -> list[ast.stmt]:
        function = self.function
        entry = [
            _assign(given, given.arg, _call(given, "enter", given.arg, _name(given, given.arg)))
            for given in parameters(function.args)
        ]
        first = function.body[0]
        begin = _at(first, ast.Expr(_call(first, "begin", _reach(first, function.body))))
        return [begin, *entry, *self.body(function.body)]

    def body(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for statement in statements:
            new = statement if isinstance(statement, _DEFINITIONS) else self.visit(statement)
            result += new if isinstance(new, list) else [new]
        return result

    def fresh(self) -> str:
        return f"smalti·{next(self.serials)}"

    def deferred(self, value: ast.expr) -> ast.Lambda:
        """What it assigns by `:=` stays inside it, so nothing else may read that name."""
        first, last = (value.lineno, value.col_offset), (value.end_lineno, value.end_col_offset)
        for target in (node.target for node in ast.walk(value) if isinstance(node, ast.NamedExpr)):
            if any(x.id == target.id and not first <= (x.lineno, x.col_offset) < last for x in self.reads):
                span = Span(self.file, target.lineno, target.col_offset, target.col_offset + len(target.id))
                problem = f"`{target.id}` is assigned in a part of an expression that may be skipped or repeated"
                raise CompileError(problem, span, "Assign it in a statement of its own.")
        return _later(value)

    def refuse(self, node: Any) -> None:
        span = Span(self.file, node.lineno, node.col_offset, node.end_col_offset)
        raise CompileError("a kernel or macro cannot be a generator or a coroutine", span, "Return a list instead.")

    visit_Yield = visit_YieldFrom = visit_Await = refuse

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return node

    # Names and assignments

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if isinstance(node.ctx, ast.Load) and node.id in self.tracked:
            return _call(node, "read", node.id, node)
        return node

    def visit_Nonlocal(self, node: ast.Nonlocal) -> list[ast.stmt]:
        adopted = (_call(node, "adopt", name, _later(_name(node, name))) for name in node.names)
        return [node, *[_at(node, ast.Expr(call)) for call in adopted]]

    def target(self, node: ast.expr, of_loop: bool = False) -> ast.expr:
        if isinstance(node, ast.Name):
            slot = _slot(node, node.id, ast.Store())
            slot.value = _call(node, "loop_targets") if of_loop else slot.value
            return slot
        if isinstance(node, ast.Tuple | ast.List):
            node.elts = [self.target(item, of_loop) for item in node.elts]
        elif isinstance(node, ast.Starred):
            node.value = self.target(node.value, of_loop)
        elif isinstance(node, ast.Subscript | ast.Attribute):
            self.generic_visit(node)
            node.value = _call(node.value, "holder", node.value)
        return node

    def rebind(self, targets: list[ast.expr]) -> list[ast.stmt]:
        """The statements that copy a target's names back from the scope. Call it before `target`."""
        found = list(targets)
        for node in found:
            found += node.elts if isinstance(node, ast.Tuple | ast.List) else []
            found += [node.value] if isinstance(node, ast.Starred) else []
        return [_assign(targets[0], name, _slot(targets[0], name, ast.Load())) for name in _stored_names(found)]

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        after = self.rebind(node.targets)
        node.value, node.targets = self.visit(node.value), [self.target(target) for target in node.targets]
        return [node, *after]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> list[ast.stmt]:
        if node.value is not None:
            return self.visit_Assign(_at(node, ast.Assign([node.target], node.value)))
        if isinstance(node.target, ast.Name) and node.target.id in [arg.arg for arg in parameters(self.function.args)]:
            return [_assign(node, node.target.id, _call(node, "declare", node.target.id, self.visit(node.annotation)))]
        return [_at(node, ast.Pass())]

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        node.value = self.visit(node.value)
        if not isinstance(node.target, ast.Name):
            node.target = self.target(node.target)  # type: ignore[assignment]
            return [node]
        name, running = node.target.id, self.fresh()
        node.target = _name(node, running, store=True)
        result = _at(node, ast.Assign([_slot(node, name, ast.Store())], _name(node, running)))
        first = _assign(node, running, self.visit(_name(node, name)))
        update: ast.stmt = node
        if operation := _SIGNED.get(type(node.op)):
            update = _assign(node, running, _call(node, "computed", f"i{operation}", _name(node, running), node.value))
        return [first, update, result, _assign(node, name, _slot(node, name, ast.Load()))]

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        operation = _SIGNED.get(type(node.op))
        return _call(node, "computed", operation, node.left, node.right) if operation else node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        node.value = _call(node, "assign", node.target.id, self.visit(node.value))
        return node

    def shadowing(self, node: ast.AST, names: Iterable[str]) -> ast.AST:
        outer, self.tracked = self.tracked, self.tracked.difference(names)
        self.generic_visit(node)
        self.tracked = outer
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return self.shadowing(node, [given.arg for given in parameters(node.args)])

    def visit_ListComp(self, node: Any) -> ast.AST:
        return self.shadowing(node, _stored_names(own_nodes(part.target for part in node.generators)))

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    # Control flow

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        branch, test = self.fresh(), node.test
        reach = _reach(test, (*node.body, *node.orelse))
        result = [_assign(test, branch, _call(test, "branch", self.visit(test), reach))]
        names = _stored_names(own_nodes(node.body)) if node.orelse else []
        result.append(_at(test, ast.If(_call(test, "then", on=branch), self.body(node.body), [])))
        if node.orelse:
            otherwise = [*self.read_back(test, branch, names), *self.body(node.orelse)]
            result.append(_at(test, ast.If(_call(test, "otherwise", on=branch), otherwise, [])))
        return [*result, _at(test, ast.Expr(_call(test, "end", on=branch))), *self.read_back(test, branch, names)]

    @staticmethod
    def read_back(place: ast.expr, branch: str, names: list[str]) -> list[ast.stmt]:
        """The statements that copy those names from the scope to which a branch has given other values."""
        copies = [_assign(place, name, _slot(place, name, ast.Load())) for name in names]
        tests = (_call(place, "has_moved", name, on=branch) for name in names)
        return [_at(place, ast.If(test, [copy], [])) for test, copy in zip(tests, copies, strict=True)]

    def loop(
        self, node: ast.For | ast.While, reach: ast.expr, start: ast.expr, target: ast.expr, first: list[ast.stmt]
    ) -> list[ast.stmt]:
        loop = self.fresh()
        self.loops.append(loop)
        body = first + self.body(node.body)
        self.loops.pop()
        last = [_at(start, ast.Expr(_call(start, "finished", on=loop))), *self.body(node.orelse)] if node.orelse else []
        steps = _call(start, "steps", _name(start, loop), reach)
        return [_assign(start, loop, start), _at(start, ast.For(target, steps, body, last))]

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        steps, reach = node.iter, _reach(node.iter, (node.target, *node.body))
        if isinstance(steps, ast.Call) and isinstance(steps.func, ast.Name) and steps.func.id == "range":
            steps.func = _call(steps.func, "counter", steps.func)
        start = _call(steps, "loop", self.visit(steps))
        first = self.rebind([node.target])
        return self.loop(node, reach, start, self.target(node.target, of_loop=True), first)

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        test = node.test
        if isinstance(test, ast.Constant) and test.value:
            span = Span(self.file, test.lineno, test.col_offset, test.end_col_offset or 0)
            raise CompileError("this loop has no condition", span, "Loop on a variable from T.alloc_var, and set it.")
        reach = _reach(test, (test, *node.body))
        start = _call(test, "repeat", self.deferred(self.visit(test)))
        return self.loop(node, reach, start, _name(test, self.fresh(), True), [])

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        leaves = _call(node, "jump", type(node).__name__.lower(), on=self.loops[-1])
        return _at(node, ast.If(leaves, [node], []))

    visit_Continue = visit_Break

    def visit_With(self, node: ast.With) -> ast.stmt:
        place, end = node.items[-1].context_expr, self.fresh()
        watch = _assign(place, end, _call(place, "watch", _reach(place, node.body)))
        body = [watch, *self.body(node.body), _at(place, ast.Expr(_at(place, ast.Call(_name(place, end), [], []))))]
        for item in reversed(node.items):
            item.context_expr = self.visit(item.context_expr)
            if item.optional_vars is not None:
                body = self.rebind([item.optional_vars]) + body
                item.optional_vars = self.target(item.optional_vars)
            body = [_at(item.context_expr, ast.With([item], body))]
        return body[0]

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        node.value = _call(node, "result", self.visit(node.value or _at(node, ast.Constant(None))))
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = node.msg or _at(node, ast.Constant(ast.unparse(node.test)))
        return _at(node, ast.Expr(_call(node, "check", self.visit(node.test), _later(self.visit(message)))))

    # Conditions

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        result, *rest = map(self.visit, node.values)
        for operand in rest:
            name, is_condition = "both" if isinstance(node.op, ast.And) else "either", node in self.conditions
            result = _call(node, name, result, self.deferred(operand), _at(node, ast.Constant(is_condition)))
        return result  # type: ignore[no-any-return]

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.USub) and not isinstance(node.operand, ast.Constant):
            return _call(node, "negated", node.operand)
        return _call(node, "negation", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        are_negatives = all(ast.unparse(side).startswith(("-", "~")) for side in (node.body, node.orelse))
        self.generic_visit(node)
        method = "choice" if are_negatives else "mixed_choice"
        return _call(node, method, node.test, self.deferred(node.body), self.deferred(node.orelse))

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        is_get = isinstance(node.func, ast.Attribute) and node.func.attr == "get" and not node.keywords
        return _call(node, "looked_up", node.func, *node.args) if is_get else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn | ast.Is | ast.IsNot):
            return node
        links: list[ast.expr | str] = []
        for op, operand in zip(node.ops, node.comparators, strict=True):
            links += type(op).__name__, self.deferred(operand)
        return _call(node, "chain", node.left, *links)
