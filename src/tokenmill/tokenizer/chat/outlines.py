"""The fast way to a chat's spans: find them once for all chats of one shape.

An outline is the rendering of a chat whose texts are blanks, with its spans. Each chat is still rendered for real, and
the outline counts only if filling in its blanks gives that very text. So the shortcut is proved for every chat.

Tools differ from chat to chat, and most templates list them before the first question. So the outline of a chat with
tools begins at that question, and must give the rest of the text.
"""

import json
import re
from collections.abc import Hashable
from itertools import accumulate
from typing import Any, NamedTuple

from tokenmill.tokenizer.chat.dialect import TRIAL_TOOL
from tokenmill.tokenizer.chat.messages import REASONING_KEYS, BadExample, Message, Tools
from tokenmill.tokenizer.chat.spans import Span, SpanFinder

_ONE = "\ue000\\d+\ue000"
# A call's arguments, if the template writes them as JSON, are one blank: that before their first key's.
_BLANK = re.compile(f'{{"\ue000(\\d+)\ue000": "{_ONE}"(?:, "{_ONE}": "{_ONE}")*}}|\ue000(\\d+)\ue000')
_TEXT_KEYS = frozenset({"content", *REASONING_KEYS})
_NAME_KEYS = frozenset({"name", "id", "tool_call_id"})
_REASONING_EDGE = re.compile(r"(</?think>)")
_MOST_KEPT_CHARACTERS = 4_000_000
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class _Outline(NamedTuple):
    pattern: str  # for the % operator
    order: list[int]  # the numbers of the blanks, as they come in the text
    # For each span: its message, and for its start and its end, the template's characters and the blanks before it.
    spans: list[tuple[int, int, int, int, int]]
    is_whole: bool

    def fit(self, texts: list[str], text: str) -> list[Span] | None:
        filling = [texts[number] for number in self.order]
        expected = self.pattern % tuple(filling)
        if not (text == expected if self.is_whole else text.endswith(expected)):
            return None
        filled = list(accumulate(map(len, filling), initial=len(text) - len(expected)))
        return [Span(turn, start + filled[first], end + filled[last]) for turn, start, first, end, last in self.spans]


class _Blanking:
    """Takes the texts out of a chat, and leaves its shape."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._blanks: dict[str, str] = {}  # a template may compare ids, so equal names get one blank

    def message(self, message: Message) -> Message:
        shape = self._with_blank_names(message)
        shape |= {key: self._content(value) for key, value in message.items() if key in _TEXT_KEYS}
        if "tool_calls" in message:
            shape["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return shape

    def _content(self, value: Any) -> Any:
        """Templates trim a text, and cut it at its reasoning. So its outer white space and those tags stay."""
        if isinstance(value, list):
            return [part | {"text": self._content(part["text"])} if _is_text(part) else part for part in value]
        if not isinstance(value, str):
            return value
        parts = _REASONING_EDGE.split(value)
        for index in range(0, len(parts), 2):
            if core := parts[index].strip():
                parts[index] = parts[index].replace(core, self._shared_blank(core), 1)
        return "".join(parts)

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = self._with_blank_names(call["function"])
        if isinstance(arguments := function.get("arguments"), dict):
            self._blank(_to_json(arguments))
            function["arguments"] = {
                self._blank(key): self._blank(value if isinstance(value, str) else _to_json(value))
                for key, value in arguments.items()
            }
        elif isinstance(arguments, str) and arguments:
            function["arguments"] = self._blank(arguments)
        return self._with_blank_names(call) | {"function": function}

    def _with_blank_names(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {
            key: self._shared_blank(value) if key in _NAME_KEYS and isinstance(value, str) and value else value
            for key, value in fields.items()
        }

    def _shared_blank(self, text: str) -> str:
        return self._blanks.get(text) or self._blanks.setdefault(text, self._blank(text))

    def _blank(self, text: str) -> str:
        self.texts.append(text)
        return _blank(len(self.texts) - 1)


class Outlines:
    def __init__(self, finder: SpanFinder) -> None:
        self._finder = finder
        self._known: dict[Hashable, _Outline | None] = {}
        self._kept_characters = 0
        # An answer that starts with one of these may carry on the template's prompt, and so move the start of its span.
        answered = finder.render([finder.question, finder.answer, finder.question]).partition("Question")[2]
        rest = finder.prompt[finder.shared_length(finder.prompt, answered) :]
        self._prompt_rest = _REASONING_EDGE.split(rest)[0].lstrip()[:1]  # white space and those tags stay in a shape
        self._prompt_starts = frozenset(["", " ", "\n", "<", self._prompt_rest])

    def spans(self, messages: list[Message], tools: Tools, text: str) -> list[Span] | None:
        """None if no outline fits."""
        return self._by_roles(messages, bool(tools), text) or self._by_shape(messages, bool(tools), text)

    def _by_roles(self, messages: list[Message], has_tools: bool, text: str) -> list[Span] | None:
        """The usual chat, in which each message is one blank."""
        roles, texts = [], []
        for message in messages:
            role, content = message["role"], message.get("content")
            if len(message) != 2 or type(content) is not str:
                return None
            if role == "assistant" and content[:1] in self._prompt_starts:
                return None
            roles.append(role)
            texts.append(content)
        key = (has_tools, *roles)
        if not (outline := self._known.get(key)):
            shape = [{"role": role, "content": _blank(number)} for number, role in enumerate(roles)]
            outline = self._outline(key, shape, has_tools, len(texts))
        return outline and (outline.fit(texts, text) or outline.fit([text.strip() for text in texts], text))

    def _by_shape(self, messages: list[Message], has_tools: bool, text: str) -> list[Span] | None:
        blanking = _Blanking()
        shape, texts = [blanking.message(message) for message in messages], blanking.texts
        if self._prompt_rest and any(each.startswith(self._prompt_rest) for each in texts):
            return None
        outline = self._outline((has_tools, repr(shape), len(texts)), shape, has_tools, len(texts))
        return outline and outline.fit(texts, text)

    def _outline(self, key: Hashable, shape: list[Message], has_tools: bool, count: int) -> _Outline | None:
        if key in (known := self._known):
            return known[key]
        tools = [TRIAL_TOOL] if has_tools else None
        try:
            text = self._finder.render(shape, tools)
            outline = _outline_of(
                text, self._finder(shape, tools, text), count, _first_question(shape, text) if tools else 0
            )
        except BadExample:
            outline = None
        if self._kept_characters > _MOST_KEPT_CHARACTERS:
            self._known, self._kept_characters = {}, 0
        self._known[key] = outline
        self._kept_characters += len(repr(key)) + (len(outline.pattern) if outline else 0) + 500
        return outline


def _first_question(shape: list[Message], text: str) -> int:
    """Where it starts. Without one, the outline is the whole text, and fits no chat with other tools."""
    question = next((message for message in shape if message["role"] == "user"), {})
    blank = re.search(_ONE, _to_json(question.get("content")))
    return max(text.find(blank[0]), 0) if blank else 0


def _outline_of(text: str, spans: list[Span], count: int, start: int) -> _Outline | None:
    """Of the text from `start` on. The chat has `count` blanks."""
    blanks = list(_BLANK.finditer(text, start))
    order = [int(blank[2]) if blank[2] else int(blank[1]) - 1 for blank in blanks]
    # A number out of range is from a row whose own fields look like blanks.
    if any(span.start < start for span in spans) or not all(0 <= number < count for number in order):
        return None

    def place(at: int) -> tuple[int, int]:
        before = [blank for blank in blanks if blank.end() <= at]
        return at - start - sum(len(blank[0]) for blank in before), len(before)

    places = [(span.message, *place(span.start), *place(span.end)) for span in spans]
    return _Outline(_BLANK.sub("%s", text[start:].replace("%", "%%")), order, places, not start)


def _blank(number: int) -> str:
    return f"\ue000{number}\ue000"


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
