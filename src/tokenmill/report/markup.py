"""HTML and SVG in which every string is text unless it was built here."""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from tokenmill.wording import printable


class Markup(str):
    """The result of `tag`. Any operation on it gives a plain string again, which would be escaped."""


Content: TypeAlias = "str | None | Iterable[Content]"


def tag(name: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """`class_` stands for `class`, and `stroke_width` for `stroke-width`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{_render(content)}</{name}>")


def _value(value: str | float) -> str:
    return escape(printable(value)) if isinstance(value, str) else f"{round(value, 2):g}"


def _render(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(printable(content), quote=False)
    return "".join(map(_render, content or ()))
