"""The small functions and types that printed code relies on, taken one by one from the headers in include/.

A header is a list of definitions. Each begins at the margin, after its comment if it has one, and defines one name
that starts with `sm_` or `SM_`. A later header's definition replaces an earlier one's, so a dialect is a stack of
headers with the portable one at the bottom. The CuTe DSL printer has one in Python.
"""

import functools
import re
from importlib import resources

_NAME = re.compile(r"\b(?:sm|SM)_\w+")
_DEFINITION = re.compile(r"^(?://.*\n)*(?:template.*>\n)?[A-Za-z#].*\n(?:(?:[ }]|#(?!define)).*\n)*", re.MULTILINE)
_DEFINED = re.compile(r"#define (\w+)|\b(sm_\w+)(?=[(;\[<]| \{| =| __attribute__)")
_PYTHON_DEFINITION = re.compile(r"^(?:@.*\n)*(?:def |class )?((?:sm|SM)_\w+).*\n(?:\n? .*\n)*", re.MULTILINE)


@functools.cache
def _read(header: str) -> dict[str, str]:
    text = resources.files(__package__).joinpath("include", header).read_text()
    if not header.endswith(".h"):
        return {found[1]: f"{found[0]}\n\n" for found in _PYTHON_DEFINITION.finditer(text)}
    definitions: dict[str, str] = {}
    for definition in _DEFINITION.findall(text):
        found = _DEFINED.search(re.sub("//.*", "", definition))
        assert found, definition
        name = found[1] or found[2]
        definitions[name] = definitions.get(name, "") + definition  # overloads travel together
    return definitions


class Helpers:
    def __init__(self, *headers: str) -> None:
        self._definitions = {name: text for header in headers for name, text in _read(header).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._definitions

    def define(self, name: str, text: str) -> None:
        """Add or replace a definition."""
        self._definitions[name] = text

    def needed_by(self, source: str) -> str:
        """The definitions that the source uses, each after those that it uses itself."""
        seen: set[str] = set()
        ordered: list[str] = []

        def visit(text: str) -> None:
            for name in _NAME.findall(text):
                if name not in seen and name in self._definitions:
                    seen.add(name)
                    visit(self._definitions[name])
                    ordered.append(self._definitions[name])

        visit(source)
        return "".join(sorted(ordered, key=lambda text: not text.startswith(("#define", "typedef"))))
