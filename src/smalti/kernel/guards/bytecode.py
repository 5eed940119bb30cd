"""What a function's bytecode may do with the objects that it reaches, whichever branches it takes.

    def scaled(x):                      escape   variable x
        rate = config.rates["a"]        assign   variable rate = item "a" of attribute rates of global config
        return x * rate                 escape   variable rate

Only loads, attributes, items and calls are followed, along straight lines of instructions. At any other instruction,
or where two lines meet, all that is on the stack *escapes*: anything may be read from it. So an instruction of a later
Python, which is unknown here, costs precision and nothing else.
"""

import dis
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeAlias

Expression: TypeAlias = tuple[Any, ...]
"""UNKNOWN, or ("literal", value), ("global", name), ("cell", index), ("variable", name), ("attribute", holder, name),
("item", holder, key), ("module", name, level), ("call", function, arguments, the names of the last arguments), or
("updated", old) for the result of `old += ...`."""

Fact: TypeAlias = tuple[Any, ...]
"""("evaluate", value), ("escape", value), ("identify", value) for an operand of `is`, ("return", value),
("assign", variable's name, value), or ("store", holder, attribute's name or None)."""

UNKNOWN: Expression = ("unknown",)

_NO_EFFECT = {"NOP", "RESUME", "PRECALL", "PUSH_NULL", "EXTENDED_ARG", "MAKE_CELL", "COPY_FREE_VARS", "DELETE_FAST"}
_OPERANDS = {"COMPARE_OP": 2, "UNARY_NEGATIVE": 1, "BINARY_SLICE": 3, "BUILD_TUPLE": 0, "BUILD_LIST": 0}  # 0: in `arg`
_ON_VARIABLES = {*dis.haslocal, *dis.hasfree}
_LITERALS = (int, float, str, tuple, type(None))


@dataclass
class Summary:
    """Of a function together with all that is defined in it.

    `names` are the attributes that it reads. `stored` are the attributes and globals that it assigns.
    """

    facts: dict[Fact, None] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)


def summarise(code: CodeType, annotations: Callable[[CodeType], Iterable[str]]) -> Summary:
    """`annotations` gives those of a function's parameters, which smalti evaluates and Python may not have compiled."""
    summary, serials = Summary(), itertools.count()

    def read(code: CodeType, outer: Mapping[str, Expression], is_nested: bool) -> None:
        prefix = f"{next(serials)} " if is_nested else ""
        own = (name for name in (*code.co_varnames, *code.co_cellvars) if name not in code.co_freevars)
        scope = {**outer, **{name: ("variable", prefix + name) for name in own}}
        if is_nested:
            summary.facts |= {("assign", prefix + name, UNKNOWN): None for name in parameters_of(code)}
        _Reader(summary, code, scope, is_nested).read()
        if texts := "".join(f"{text}," for text in annotations(code)):
            _Reader(summary, compile(f"({texts})", "", "eval"), scope, True).read()
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                read(inner, scope, True)

    read(code, {name: ("cell", index) for index, name in enumerate(code.co_freevars)}, False)
    return summary


def parameters_of(code: CodeType) -> tuple[str, ...]:
    """The positional ones, those that are keyword-only, and then *arguments and **keywords."""
    starred = (code.co_flags & 0b1100).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def formatted_attributes(value: object) -> list[str]:
    """Those that it reads if it is a template, as in "{0.scale}".format(config)."""
    return re.findall(r"\.(\w+)", value) if isinstance(value, str) and "{" in value else []


class _Reader:
    """`stack` is the top of Python's, as far down as it is known, without the empty slots that calls have."""

    def __init__(self, summary: Summary, code: CodeType, scope: Mapping[str, Expression], is_nested: bool) -> None:
        self.summary, self.code, self.scope, self.is_nested = summary, code, scope, is_nested
        self.stack: list[Expression] = []
        self.keywords: tuple[str, ...] = ()

    def read(self) -> None:
        if "super" in self.code.co_names and self.code.co_argcount:
            self.escape(self.scope[self.code.co_varnames[0]])
        if {"locals", "vars", "eval", "exec"}.intersection(self.code.co_names):
            self.escape(*self.scope.values())
        for instruction in dis.get_instructions(self.code):
            if instruction.is_jump_target:
                self.flush()
            if instruction.opname not in _NO_EFFECT and not self.follow(instruction):
                self.give_up(instruction)

    def follow(self, instruction: dis.Instruction) -> bool:
        name, value, count, stack = instruction.opname, instruction.argval, instruction.arg or 0, self.stack
        match name:
            case "LOAD_DEREF":
                stack.append(self.scope[value])
            case "LOAD_GLOBAL":
                stack.append(("global", value))
            case "LOAD_NAME":
                stack.append(self.scope.get(value, ("global", value)))
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                self.summary.names.update(formatted_attributes(value))
                stack.append(("literal", value) if isinstance(value, _LITERALS) else UNKNOWN)
            case "LOAD_CLOSURE":
                stack.append(UNKNOWN)
            case "LOAD_ATTR" | "LOAD_METHOD":
                self.summary.names.add(value)
                holder = self.pop()
                stack.append(holder if holder is UNKNOWN else ("attribute", holder, value))
            case "BINARY_SUBSCR" | "BINARY_OP" if name == "BINARY_SUBSCR" or instruction.argrepr == "[]":
                key, holder = self.pop(), self.pop()
                stack.append(("item", holder, key))
            case "CONTAINS_OP":
                self.note("evaluate", ("item", self.pop(), self.pop()))
                stack.append(UNKNOWN)
            case "BINARY_OP" if instruction.argrepr.endswith("="):
                self.escape(self.pop())
                stack.append(("updated", self.pop()))
            case _ if name == "BINARY_OP" or name in _OPERANDS:
                self.escape(*[self.pop() for _ in range(_OPERANDS.get(name, 2) or count)])
                stack.append(UNKNOWN)
            case "IS_OP":
                operands = self.pop(), self.pop()
                for operand in operands:
                    self.note("evaluate" if ("literal", None) in operands else "identify", operand)
                stack.append(UNKNOWN)
            case "KW_NAMES":
                self.keywords = self.code.co_consts[count]
            case "CALL" | "CALL_KW":
                keywords, self.keywords = self.pop()[1] if name == "CALL_KW" else self.keywords, ()
                arguments = [self.pop() for _ in range(count)]
                stack.append(("call", self.pop(), tuple(reversed(arguments)), keywords))
            case "IMPORT_NAME" if len(stack) > 1:
                members, level = self.pop()[1], self.pop()[1]
                stack.append(("module", value if members else value.partition(".")[0], level))
            case "IMPORT_FROM" if stack:
                stack.append(("attribute", stack[-1], value))
            case "COPY":
                stack.append(stack[-count] if count <= len(stack) else UNKNOWN)
            case "SWAP" if count <= len(stack):
                stack[-1], stack[-count] = stack[-count], stack[-1]
            case "POP_TOP":
                self.note("evaluate", self.pop())
            case "STORE_DEREF" | "STORE_GLOBAL":
                self.store(self.scope[value] if name == "STORE_DEREF" else ("global", value), self.pop())
            case "STORE_ATTR":
                self.store(("attribute", self.pop(), value), self.pop())
            case "STORE_SUBSCR":
                key, holder = self.pop(), self.pop()
                self.escape(key)
                self.store(("item", holder, key), self.pop())
            case "RETURN_VALUE" if not self.is_nested:
                self.note("return", self.pop())
                self.flush()
            case _ if name.startswith("POP_JUMP") and name.endswith("NONE"):
                self.note("evaluate", self.pop())
                self.flush()
            case _ if name.startswith(("LOAD_FAST", "STORE_FAST")) and name != "LOAD_FAST_AND_CLEAR":
                self.use_variables(re.findall("LOAD|STORE", name), value if isinstance(value, tuple) else (value,))
            case _:
                return False
        return True

    def use_variables(self, verbs: list[str], names: tuple[str, ...]) -> None:
        for verb, name in zip(verbs, names, strict=True):
            if verb == "STORE":
                self.store(self.scope[name], self.pop())
            else:  # on a cell, it loads the cell itself
                is_cell = name in self.code.co_cellvars or name in self.code.co_freevars
                self.stack.append(UNKNOWN if is_cell else self.scope[name])

    def give_up(self, instruction: dis.Instruction) -> None:
        if instruction.opname == "MATCH_CLASS":
            self.summary.names.add("__match_args__")
        self.flush()
        if instruction.opcode in _ON_VARIABLES:
            for name in instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,):
                self.escape(self.scope[name])
                self.store(self.scope[name], UNKNOWN)
        elif instruction.opcode in dis.hasname:
            self.summary.names.add(instruction.argval)

    def store(self, target: Expression, value: Expression) -> None:
        """`count += 1` on an outer name is no read: unless something else reads `count`, the trace cannot see it."""
        if target[0] == "variable":
            return self.note("assign", target[1], value)
        if value != ("updated", target):
            self.escape(value)
        if target[0] in ("global", "cell"):
            return self.summary.stored.add(target[1] if target[0] == "global" else "cell_contents")
        name = target[2] if target[0] == "attribute" else None
        self.summary.stored.update([name] if name else [])
        return self.note("store", target[1], name)

    def pop(self) -> Expression:
        return self.stack.pop() if self.stack else UNKNOWN

    def flush(self) -> None:
        self.escape(*self.stack)
        self.stack.clear()

    def escape(self, *values: Expression) -> None:
        for value in values:
            if value[0] not in ("unknown", "literal"):
                self.note("escape", value)

    def note(self, *fact: object) -> None:
        self.summary.facts[fact] = None
