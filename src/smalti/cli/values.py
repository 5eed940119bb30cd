"""Python values, from words on the command line.

A word that is not a literal is a string, and every string but "" is true. So a word that might have been meant as
something else, such as `off` or `4k`, is read by its parameter's default and annotation, or else refused.
"""

import ast
import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from smalti.errors import SmaltiError

_CONSTANTS = {"true": True, "false": False, "none": None, "null": None, "inf": float("inf"), "nan": float("nan")}
_SWITCHES = dict.fromkeys(("yes", "y", "on", "t", "1"), True) | dict.fromkeys(("no", "n", "off", "f", "0"), False)
_AMBIGUOUS = ("yes", "no", "on", "off", "none", "null")
_KINDS = ("bool", "int", "float", "str")


def read_arguments(function: Callable[..., Any], words: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments and keywords that words such as `4096` and `dtype=float16` stand for."""
    parameters = inspect.signature(function).parameters
    positional = iter([one for one in parameters.values() if one.kind <= one.POSITIONAL_OR_KEYWORD])
    arguments, keywords = [], {}
    for word in words:
        if not (named := re.fullmatch(r"(\w+)=(.*)", word, re.DOTALL)):
            if "=" in word and not word.startswith(("'", '"', "(", "[", "{")):
                raise SmaltiError(f"cannot read {word!r}: write NAME=VALUE, with the parameter's own name")
            arguments.append(read_value(word, next(positional, None)))
        elif named[1] in keywords:
            raise SmaltiError(f"{named[1]} is given twice")
        else:
            keywords[named[1]] = read_value(named[2], parameters.get(named[1]))
    return arguments, keywords


def read_value(word: str, parameter: inspect.Parameter | None = None) -> Any:
    text, kinds = word.strip(), _kinds(parameter)
    lower, label = text.lower(), f"{parameter.name}={word}" if parameter else repr(word)
    is_quoted = text.startswith(("'", '"'))
    if kinds == {"str"} and not is_quoted and lower not in ("none", "null", "true", "false"):
        return word
    if "bool" in kinds and kinds.isdisjoint({"int", "float", "str"}) and lower in _SWITCHES:
        return _SWITCHES[lower]
    if lower in _AMBIGUOUS and text != "None":
        if "str" in kinds and "bool" not in kinds and not (lower in _CONSTANTS and "None" in kinds):
            return word
        if not kinds or "str" in kinds or lower not in _CONSTANTS:
            raise SmaltiError(f"{label} is ambiguous: write True, False or None, or for the text \"'{text}'\"")
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(_Constants().visit(ast.parse(text, mode="eval")))
        has_separator = kinds & {"int", "float"} and re.fullmatch(r"-?\d+(,\d+)+(\.\d*)?", text)  # 8,192 or 0,5
        if is_quoted or isinstance(value, bool | None) or not (has_separator or kinds - {"None"} == {"bool"}):
            return value
    if "str" not in kinds and (kinds - {"None"} or not re.match(r"[^\W\d]|/|\./", text)):
        wanted = " or ".join(sorted(kinds - {"None"})) or "a Python literal"
        raise SmaltiError(f"cannot read {label} as {wanted}. If it is text, quote it: \"'{text}'\"")
    return word


class _Constants(ast.NodeTransformer):
    """Reads `true`, `inf` and the like in any case, at any depth."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id.lower()]) if node.id.lower() in _CONSTANTS else node


def _kinds(parameter: inspect.Parameter | None) -> set[str]:
    """Which of the plain types a parameter takes, as far as its default and its annotation tell."""
    if parameter is None:
        return set()
    annotation = parameter.annotation
    written = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    is_union = re.fullmatch(r"((typing\.)?(Optional|Union)\[)?[\w|, ]+\]?", written)
    names = set(re.findall(r"\w+", written)) if is_union else set()
    kinds = {kind for kind in _KINDS if kind in names or type(parameter.default).__name__ == kind}
    return kinds | ({"None"} if parameter.default is None or names & {"None", "NoneType", "Optional"} else set())
