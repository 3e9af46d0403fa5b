"""Marks in the messages show where a template puts each one, whatever the messages say.

A mark is a number between two characters that the chat does not have. A marked rendering counts only if, with its marks
taken out, it is the real rendering: then the template has treated both alike, and the marks' places are proved.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tokenmill.corpus.examples.values import REASONING_KEYS, BadExample, Message

_PRIVATE_CHARACTERS = [chr(code) for code in range(0xF8F0, 0xE000, -1)]


class Mark(NamedTuple):
    message: int
    field: str  # "c" for content, "r" for reasoning, "n0" for the name of the first tool call
    at: int  # in the text without marks


@dataclass(frozen=True)
class Marked:
    text: str  # without the marks
    marks: list[Mark]  # in the order of the text

    @cached_property
    def places(self) -> dict[tuple[int, str], list[int]]:
        """Of each field of each message."""
        places: dict[tuple[int, str], list[int]] = {}
        for message, field, at in self.marks:
            places.setdefault((message, field), []).append(at)
        return places


class Marker:
    """One way to mark one chat."""

    def __init__(self, edge: str, place: str, marks_empty: bool) -> None:
        self.edge, self._place, self._marks_empty = edge, place, marks_empty
        self._pattern = re.compile(f"{edge}(\\d+)([crnCRN]\\d*){edge}")

    def mark(self, message: Message, number: int) -> Message:
        marked = dict(message)
        is_assistant, calls = message["role"] == "assistant", message.get("tool_calls")
        content = message.get("content")
        if content is not None and (content or not calls):
            mark = self._mark(number, "c")
            marks_empty = self._marks_empty and not calls
            marked["content"] = self._inside(content, mark, "end" if is_assistant else self._place, marks_empty)
        if is_assistant:
            for key in REASONING_KEYS:
                if isinstance(message.get(key), str):
                    marked[key] = self._inside(message[key], self._mark(number, "r"), "end", False)
        if calls:
            marked["tool_calls"] = [
                call | {"function": call["function"] | {"name": call["function"]["name"] + self._mark(number, f"n{n}")}}
                for n, call in enumerate(calls)
            ]
        return marked

    def after(self, text: str, number: int) -> str:
        return self._inside(text, self._mark(number, "c"), "end", False)

    def read(self, rendered: str) -> Marked:
        pieces = self._pattern.split(rendered)
        marks, at = [], 0
        for index in range(1, len(pieces), 3):
            at += len(pieces[index - 1])
            marks.append(Mark(int(pieces[index]), pieces[index + 1].lower(), at))
        return Marked("".join(pieces[::3]), marks)

    def has_text(self, content: Any) -> bool:
        """Whether a marked content holds anything but white space."""
        if isinstance(content, list):
            return any(self.has_text(part.get("text")) for part in content)
        return isinstance(content, str) and bool(self.read(content).text.strip())

    def _mark(self, number: int, field: str) -> str:
        return f"{self.edge}{number}{field}{self.edge}"

    def _inside(self, value: Any, mark: str, place: str, marks_empty: bool) -> Any:
        """The mark goes inside the text's outer white space, which many templates trim."""
        if isinstance(value, str):
            if not (core := value.strip()):
                return value + mark if marks_empty else value
            start = value.index(core[0])
            at = start + {"end": len(core), "start": 0, "middle": (len(core) + 1) // 2}[place]
            return value[:at] + mark + value[at:]
        if isinstance(value, list):
            for index in reversed(range(len(value))):
                if (item := self._inside(value[index], mark, place, marks_empty)) != value[index]:
                    return [*value[:index], item, *value[index + 1 :]]
        elif isinstance(value, dict) and "type" in value:  # a part
            for key in ("text", "thinking", "output"):
                if key in value:
                    return value | {key: self._inside(value[key], mark, place, marks_empty)}
        elif isinstance(value, dict) and value:  # a tool's result
            *others, (key, item) = value.items()
            return dict([*others, (key + mark, item)])
        return value


def markers_for(text: str) -> Iterator[Marker]:
    """The ways to try, in order. A template may test how a message ends, how it starts, or whether it is empty."""
    edge = next((character for character in _PRIVATE_CHARACTERS if character not in text), None)
    if edge is None:
        raise BadExample("it holds every private-use character, so its turns cannot be marked")
    # Python's `repr` and `tojson(ensure_ascii=True)` escape a private character, but leave plain letters.
    for chosen in (edge, "zqjx"):
        if chosen not in text:
            for place in ("end", "start", "middle"):
                yield Marker(chosen, place, True)
                yield Marker(chosen, place, False)
