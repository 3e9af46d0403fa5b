"""The fast way to a chat's spans and its proof: make them once for all chats of one shape.

An outline is the rendering of a chat whose texts are blanks, with its spans and what it leaves out. Each chat is still
rendered for real, and the outline counts only if filling in its blanks gives that very text.

A tool is one blank if the template writes it as JSON. Otherwise the outline begins at the first question, since tools
are listed before that, and gives only the spans.
"""

import re
from bisect import bisect_right
from collections.abc import Hashable
from itertools import accumulate
from typing import Any, NamedTuple

from tokenmill.corpus.examples.values import REASONING_KEYS, BadExample, Message, Tools, is_text_part, json_text
from tokenmill.tokenizer.chat.dialect import TRIAL_TOOL, ChatJson
from tokenmill.tokenizer.chat.proof import Piece, left_out
from tokenmill.tokenizer.chat.spans import Span, SpanFinder

_ONE = "\ue000\\d+\ue000"
_TEXT_KEYS = frozenset({"content", *REASONING_KEYS})
_NAME_KEYS = frozenset({"name", "id", "tool_call_id"})
_REASONING_EDGE = re.compile(r"(</?think>)")
_MOST_KEPT_CHARACTERS = 4_000_000

Fit = tuple[list[tuple[int, int, int]], list[Piece] | None]  # plain tuples are made faster than a Span


class _Outline(NamedTuple):
    pattern: str  # for the % operator
    order: list[int]  # the numbers of the blanks, as they come in the text
    # For each span: its message, and for its start and its end, the template's characters and the blanks before it.
    spans: list[tuple[int, int, int, int, int]]
    is_whole: bool
    lost_reasoning: list[Piece] | None  # None if the outline does not prove the rest

    def fit(self, texts: list[str], text: str) -> Fit | None:
        filling = [texts[number] for number in self.order]
        expected = self.pattern % tuple(filling)
        if not (text == expected if self.is_whole else text.endswith(expected)):
            return None
        filled = list(accumulate(map(len, filling), initial=len(text) - len(expected)))
        spans = [(turn, start + filled[first], end + filled[last]) for turn, start, first, end, last in self.spans]
        return spans, self.lost_reasoning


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
            return [part | {"text": self._content(part["text"])} if is_text_part(part) else part for part in value]
        if not isinstance(value, str):
            return value
        parts = _REASONING_EDGE.split(value)
        for index in range(0, len(parts), 2):
            if core := parts[index].strip():
                parts[index] = parts[index].replace(core, self._shared_blank(core), 1)
        return "".join(parts)

    def _call(self, call: ChatJson) -> ChatJson:
        function = self._with_blank_names(call["function"])
        if isinstance(arguments := function.get("arguments"), dict):
            self._blank(json_text(arguments))
            function["arguments"] = {
                self._blank(key): self._blank(value if isinstance(value, str) else json_text(value))
                for key, value in arguments.items()
            }
        elif isinstance(arguments, str) and arguments:
            function["arguments"] = self._blank(arguments)
        return self._with_blank_names(call) | {"function": function}

    def _with_blank_names(self, fields: ChatJson) -> ChatJson:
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
        try:
            with_tool = finder.render([finder.question, finder.answer], [TRIAL_TOOL])
        except BadExample:
            with_tool = ""
        self._writes_tools_as_json = json_text(TRIAL_TOOL) in with_tool and with_tool.count("trial_tool") == 1

    def fit(self, messages: list[Message], tools: Tools, text: str) -> Fit | None:
        """The spans, and the reasoning that is left out if all else is proved to be there. None if no outline fits."""
        tool_texts = [*map(json_text, tools)] if tools and self._writes_tools_as_json else []
        tool_count = len(tool_texts) or -bool(tools)  # -1: some, in the template's own words
        return self._by_roles(messages, tool_texts, tool_count, text) or self._by_shape(
            messages, tool_texts, tool_count, text
        )

    def _by_roles(self, messages: list[Message], tool_texts: list[str], tool_count: int, text: str) -> Fit | None:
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
        key = (tool_count, *roles)
        if not (outline := self._known.get(key)):
            shape = [{"role": role, "content": _blank(number)} for number, role in enumerate(roles)]
            outline = self._outline(key, shape, tool_count, len(texts))
        texts += tool_texts
        return outline and (outline.fit(texts, text) or outline.fit([text.strip() for text in texts], text))

    def _by_shape(self, messages: list[Message], tool_texts: list[str], tool_count: int, text: str) -> Fit | None:
        blanking = _Blanking()
        shape, texts = [blanking.message(message) for message in messages], blanking.texts
        if self._prompt_rest and any(each.startswith(self._prompt_rest) for each in texts):
            return None
        outline = self._outline((tool_count, repr(shape), len(texts)), shape, tool_count, len(texts))
        return outline and outline.fit(texts + tool_texts, text)

    def _outline(self, key: Hashable, shape: list[Message], tool_count: int, count: int) -> _Outline | None:
        """The shape has `count` blanks. Those of the tools come after them."""
        if key in (known := self._known):
            return known[key]
        render = self._finder.render
        tools = [_tool(_blank(count + number)) for number in range(tool_count)] if tool_count >= 0 else [TRIAL_TOOL]
        try:
            text = render(shape, tools)
            start = _first_question(shape, text) if tool_count < 0 else 0
            lost = None if tool_count < 0 else left_out(render, shape, tools, text)
            if lost and any(piece.reasoning_of is None for piece in lost):
                lost = None
            outline = _outline_of(text, self._finder(shape, tools, text), count + max(tool_count, 0), start, lost)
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
    blank = re.search(_ONE, json_text(question.get("content")))
    return max(text.find(blank[0]), 0) if blank else 0


def _outline_of(text: str, spans: list[Span], count: int, start: int, lost: list[Piece] | None) -> _Outline | None:
    """Of the text from `start` on. The chat has `count` blanks."""
    blanks = list(_BLANK.finditer(text, start))
    order = [int(blank[1]) - 1 if blank[1] else int(blank[2] or blank[3]) for blank in blanks]
    # A number out of range is from a row whose own fields look like blanks.
    if any(span.start < start for span in spans) or not all(0 <= number < count for number in order):
        return None

    ends, blanked = [blank.end() for blank in blanks], list(accumulate((len(blank[0]) for blank in blanks), initial=0))

    def place(at: int) -> tuple[int, int]:
        before = bisect_right(ends, at)
        return at - start - blanked[before], before

    places = [(span.message, *place(span.start), *place(span.end)) for span in spans]
    return _Outline(_BLANK.sub("%s", text[start:].replace("%", "%%")), order, places, not start, lost)


def _blank(number: int) -> str:
    return f"\ue000{number}\ue000"


def _tool(name: str) -> ChatJson:
    return TRIAL_TOOL | {"function": TRIAL_TOOL["function"] | {"name": name}}


_BLANK = re.compile(
    # A call's arguments, if the template writes them as JSON, are one blank: that before their first key's.
    f'{{"\ue000(\\d+)\ue000": "{_ONE}"(?:, "{_ONE}": "{_ONE}")*}}|\ue000(\\d+)\ue000|'
    + re.escape(json_text(_tool("NAME"))).replace("NAME", "\ue000(\\d+)\ue000")
)
