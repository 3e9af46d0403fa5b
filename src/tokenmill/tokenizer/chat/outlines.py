"""The fast way to a chat's spans: find them once for all chats of one shape.

An outline is the rendering of a chat whose texts are blanks, with its spans. Each chat is still rendered for real,
and the outline counts only if filling in its blanks gives that very text. So the shortcut is proved for every chat.
"""

import json
import re
from collections.abc import Hashable
from itertools import accumulate
from typing import NamedTuple

from tokenmill.tokenizer.chat.messages import REASONING_KEYS, BadExample, Message, Tools
from tokenmill.tokenizer.chat.spans import Span, SpanFinder

_BLANK = re.compile("\ue000(\\d+)\ue000")
_TEXT_KEYS = ("content", *REASONING_KEYS)
# Templates trim a text, and cut it at its reasoning. So these parts of it belong to the shape.
_REASONING_EDGE = re.compile(r"(</?think>)")
_MOST_KEPT_CHARACTERS = 4_000_000


class _Outline(NamedTuple):
    pattern: str  # for the % operator
    order: list[int]  # the numbers of the blanks, as they come in the text
    # For each span: its message, and for its start and its end, the template's characters and the blanks before it.
    spans: list[tuple[int, int, int, int, int]]

    def fit(self, texts: list[str], text: str) -> list[Span] | None:
        filling = [texts[number] for number in self.order]
        if self.pattern % tuple(filling) != text:
            return None
        filled = [0, *accumulate(map(len, filling))]
        return [Span(turn, start + filled[first], end + filled[last]) for turn, start, first, end, last in self.spans]


class Outlines:
    def __init__(self, finder: SpanFinder) -> None:
        self._finder = finder
        self._known: dict[Hashable, _Outline | None] = {}
        self._kept_characters = 0
        # An answer that starts with one of these may carry on the template's prompt, and so move the start of its span.
        answered = finder.render([finder.question, finder.answer, finder.question]).partition("Question")[2]
        rest = finder.prompt[finder.shared_length(finder.prompt, answered) :]
        self._prompt_starts = frozenset(["", " ", "\n", "<", rest[:1]])

    def spans(self, messages: list[Message], tools: Tools, text: str) -> list[Span] | None:
        """None if no outline fits."""
        tools_key = tools and json.dumps(tools)
        return self._by_roles(messages, tools, tools_key, text) or self._by_parts(messages, tools, tools_key, text)

    def _by_roles(self, messages: list[Message], tools: Tools, tools_key: Hashable, text: str) -> list[Span] | None:
        """The usual chat, in which each message is one blank."""
        roles, texts = [], []
        for message in messages:
            role, content = message["role"], message.get("content")
            if (
                len(message) != 2
                or type(content) is not str
                or (role == "assistant" and content[:1] in self._prompt_starts)
            ):
                return None
            roles.append(role)
            texts.append(content)
        key = (tools_key, *roles)
        outline = self._known.get(key) or self._outline(
            key, [{"role": role, "content": _blank(number)} for number, role in enumerate(roles)], tools
        )
        return outline and (outline.fit(texts, text) or outline.fit([text.strip() for text in texts], text))

    def _by_parts(self, messages: list[Message], tools: Tools, tools_key: Hashable, text: str) -> list[Span] | None:
        if any("tool_calls" in message for message in messages):
            return None  # their shapes hardly repeat
        numbers: dict[str, int] = {}  # the reasoning stands under two keys, and takes one blank

        def blanked(value: object) -> object:
            if isinstance(value, list):
                return [part | {"text": blanked(part["text"])} if _is_text(part) else part for part in value]
            if not isinstance(value, str):
                return value
            parts = _REASONING_EDGE.split(value)
            for index in range(0, len(parts), 2):
                if core := parts[index].strip():
                    parts[index] = parts[index].replace(core, _blank(numbers.setdefault(core, len(numbers))), 1)
            return "".join(parts)

        shape = [
            {key: blanked(value) if key in _TEXT_KEYS else value for key, value in each.items()} for each in messages
        ]
        rest = self._prompt_starts - {"", " ", "\n", "<"}
        if rest and any(core[0] in rest for core in numbers):
            return None
        outline = self._outline((tools_key, repr(shape), None), shape, tools)
        return outline and outline.fit(list(numbers), text)

    def _outline(self, key: Hashable, shape: list[Message], tools: Tools) -> _Outline | None:
        if key in self._known:
            return self._known[key]
        try:
            text = self._finder.render(shape, tools)
            blanks = len(set(_BLANK.findall(json.dumps(shape, ensure_ascii=False))))
            outline = _outline_of(text, self._finder(shape, tools, text), blanks)
        except BadExample:
            outline = None
        if self._kept_characters > _MOST_KEPT_CHARACTERS:
            self._known, self._kept_characters = {}, 0
        self._known[key] = outline
        self._kept_characters += 2 * len(repr(key)) + (len(outline.pattern) if outline else 0) + 500
        return outline


def _outline_of(text: str, spans: list[Span], count: int) -> _Outline | None:
    blanks = list(_BLANK.finditer(text))
    if any(int(blank[1]) >= count for blank in blanks):  # the row's own text looks like a blank
        return None

    def place(at: int) -> tuple[int, int]:
        before = [blank for blank in blanks if blank.end() <= at]
        return at - sum(len(blank[0]) for blank in before), len(before)

    places = [(span.message, *place(span.start), *place(span.end)) for span in spans]
    return _Outline(_BLANK.sub("%s", text.replace("%", "%%")), [int(blank[1]) for blank in blanks], places)


def _blank(number: int) -> str:
    return f"\ue000{number}\ue000"


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
