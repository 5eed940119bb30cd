"""HTML and SVG from parts. All text is escaped here, and only what these functions made is taken as markup."""

import html
from collections.abc import Iterable

from smalti.explain.text import printable


class Markup(str):
    __slots__ = ()


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """A child is markup, text, or an iterable of children. In an attribute's name "_" is "-", or nothing at its end."""
    settings = "".join(f' {key.rstrip("_").replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{settings}>" if name == "meta" else f"<{name}{settings}>{_joined(children)}</{name}>")


def _joined(child: object) -> str:
    if isinstance(child, Markup):
        return child
    return (
        "".join(map(_joined, child)) if isinstance(child, Iterable) and not isinstance(child, str) else _escaped(child)
    )


def _escaped(value: object) -> str:
    said = f"{value:.6g}" if isinstance(value, float) else str(value)
    return html.escape(said if said.isprintable() else printable(said))
