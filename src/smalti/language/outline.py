"""What a function's text says of its parameters, before it runs."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from smalti.language.rewrite import own_nodes, parameters

Place: TypeAlias = tuple[str, str, int, int]
"""A parameter, "shape" or "strides", a dimension, and how many dimensions there are."""


@dataclass(frozen=True)
class Outline:
    annotations: dict[str, str]  # of the parameters that have one, in the signature or in the body
    lines: dict[str, int]  # where each parameter is
    declared: frozenset[str]  # the parameters that a statement of the body annotates
    places: dict[str, list[Place]]  # where a name is a whole extent
    targets: dict[int, list[str]]  # the names that the assignment at each line binds
    launches: bool  # whether its own body opens a kernel
    defines: bool  # whether it defines a prim_func


def read(function: ast.FunctionDef) -> Outline:
    own = own_nodes(function.body)
    signature = {given.arg: given for given in parameters(function.args)}
    declarations = [
        (node.target.id, node.annotation)
        for node in own
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value is None
        if node.target.id in signature
    ]
    annotations = {name: given.annotation for name, given in signature.items()} | dict(declarations)
    assignments = [node for node in own if isinstance(node, ast.Assign)]
    decorators = [each for node in own if isinstance(node, ast.FunctionDef) for each in node.decorator_list]
    return Outline(
        {name: ast.unparse(text) for name, text in annotations.items() if text},
        {name: given.lineno for name, given in signature.items()},
        frozenset(name for name, _ in declarations),
        _places(
            declarations + list(_matches(assignments)), {_word(node.targets[0]): node.value for node in assignments}
        ),
        {node.value.lineno: [_word(item) for item in _items(node.targets[0])] for node in assignments},
        any(_word(node.context_expr).endswith("Kernel") for node in own if isinstance(node, ast.withitem)),
        any(_word(decorator) == "prim_func" for decorator in decorators),
    )


def _matches(assignments: list[ast.Assign]) -> Iterator[tuple[str, ast.expr]]:
    """`T.match_buffer(A, shape)`, as if it were an annotation of A."""
    for call in (assignment.value for assignment in assignments):
        if isinstance(call, ast.Call) and _word(call) == "match_buffer" and call.args:
            yield _word(call.args[0]), ast.Call(call.func, call.args[1:2], call.keywords)


def _word(node: ast.expr) -> str:
    """The last name in `name`, `module.name` or a call of those."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple | ast.List) else [node]


def _places(declarations: list[tuple[str, ast.expr]], assigned: dict[str, ast.expr]) -> dict[str, list[Place]]:
    places: dict[str, list[Place]] = {}
    for parameter, annotation in declarations:
        given: dict[str | None, ast.expr] = {}
        if isinstance(annotation, ast.Call):
            given = dict(zip(("shape", "strides"), annotation.args, strict=False))
            given |= {keyword.arg: keyword.value for keyword in annotation.keywords}
        elif isinstance(annotation, ast.Subscript):
            given = dict(zip(("shape", "strides"), _items(annotation.slice), strict=False))
        for field in ("shape", "strides"):
            extents = _items(_resolved(given[field], assigned)) if field in given else []
            for dim, extent in enumerate(extents):
                if isinstance(name := _resolved(extent, assigned), ast.Name):
                    places.setdefault(name.id, []).append((parameter, field, dim, len(extents)))
    return places


def _resolved(node: ast.expr, assigned: dict[str, ast.expr]) -> ast.expr:
    """What a name was assigned, if that is another name or a list."""
    value = assigned.get(node.id) if isinstance(node, ast.Name) else None
    return value if isinstance(value, ast.Name | ast.Tuple | ast.List) else node
