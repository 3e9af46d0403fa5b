"""A model's chat template, tried and ready: it gives a chat's text, and the spans of it that are learned."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.chat.dialect import TRIAL_TOOL, find_dialect
from tokenmill.tokenizer.chat.messages import BadExample, Chat, Message, Tools, is_learned
from tokenmill.tokenizer.chat.outlines import Outlines
from tokenmill.tokenizer.chat.sandbox import Renderer
from tokenmill.tokenizer.chat.spans import Span, SpanFinder, Unproved
from tokenmill.tokenizer.settings import complete_settings

Spans = list[tuple[int, int]]  # in characters, in order


@dataclass(frozen=True)
class TemplateSource:
    """All that a rendering depends on, as plain data."""

    name: str  # for messages
    sources: Mapping[str, str]  # "default", and perhaps "tool_use"
    special_tokens: Mapping[str, Any]
    added_tokens: Sequence[str]
    now: datetime  # some templates write the date


def template_source(base: Base, file: str | None) -> TemplateSource:
    """The template in `file`, or else the tokenizer's own."""
    if file and ("{%" in file or "{{" in file):
        raise TokenmillError(
            "chat_template takes the name of a file, not the template itself. Save it to a file first."
        )
    found = _read_template(Path(file).expanduser()) if file else base.config.get("chat_template")
    if not found:
        raise TokenmillError(
            f"{base.name} has no chat template. Name the model's instruct version, or pass --chat-template FILE."
        )
    name = f"The chat template {file}" if file else f"The chat template of {base.name}"
    sources = {"default": found} if isinstance(found, str) else found
    if "default" not in sources:
        raise TokenmillError(
            f"{name} comes as {', '.join(sources)}, with no default. Pass one as --chat-template FILE."
        )
    tokens = {role: token for role, token in base.config.items() if role.endswith("_token")}
    used = {use: sources[use] for use in ("default", "tool_use") if use in sources}
    added = [token for token in base.added_tokens if any(token in text for text in (*used.values(), *tokens.values()))]
    return TemplateSource(name, used, tokens, added, datetime.now())


def _read_template(path: Path) -> Any:
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() != ".json":
            found: Any = text
        else:  # a tokenizer_config.json or a chat_template.json
            found = complete_settings(dict(json.loads(text))).get("chat_template")
    except (OSError, ValueError, TypeError, KeyError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise TokenmillError(
            f"Cannot read the chat template {path}: {cause}. Name a Jinja file, saved as UTF-8."
        ) from None
    if not found:
        raise TokenmillError(f"{path} holds no chat template. Name a Jinja file, like a model's chat_template.jinja.")
    return found


class ChatTemplate:
    """Threads may share one."""

    def __init__(self, source: TemplateSource, loss: str) -> None:
        self._loss = loss
        self._plain = _Variant(source, "default", loss)
        self._with_tools = _Variant(source, "tool_use", loss) if "tool_use" in source.sources else self._plain

    @property
    def trial_text(self) -> str:
        """A small chat as rendered. It has the date, if the template writes that."""
        return self._plain.trial_text

    def __call__(self, chat: Chat, notices: Counter[str]) -> tuple[str, Spans]:
        """Raises BadExample. `notices` counts what the template leaves out, and what was rewritten for it."""
        messages, tools, first_learned = chat
        variant = self._with_tools if tools else self._plain
        turns, is_plain = [], True
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                turns.append(number)
            if len(message) != 2 or type(message.get("content")) is not str:
                is_plain = False
        if not messages or (self._loss != "all" and (not turns or turns[-1] < first_learned)):
            raise BadExample("it has no assistant turn" if messages else "it has no messages")
        if tools and not variant.dialect.shows_tools:
            notices["tools_left_out"] += 1
        if not variant.dialect.shows_think_tags and "</think>" in str(messages[-1].get("content")):
            notices["think_tags_left_out"] += 1
        if not (is_plain and variant.dialect.takes_text):
            messages = variant.translate(messages, notices)
        text = variant.render(messages, tools)
        opted_out = () if is_plain else [turn for turn in turns if not is_learned(messages[turn])]
        if self._loss == "all":
            spans = variant.spans(messages, tools, text) if opted_out else []
            edges = [0, *(edge for span in spans if span.message in opted_out for edge in span[1:]), len(text)]
            return text, list(zip(edges[::2], edges[1::2], strict=True))
        first = turns[-1] if self._loss == "last" else first_learned
        spans = variant.spans(messages, tools, text)
        return text, [(start, end) for turn, start, end in spans if turn >= first and turn not in opted_out]


class _Variant:
    def __init__(self, source: TemplateSource, use: str, loss: str) -> None:
        try:
            self.render = Renderer(source.sources[use], source.special_tokens, source.now)
        except TemplateSyntaxError as error:
            raise TokenmillError(f"{source.name} is not valid Jinja: line {error.lineno}: {error.message}") from None
        if use == "tool_use":
            self.render.stand_in_tools = [TRIAL_TOOL]
        self.dialect = find_dialect(self.render)
        self._finder: SpanFinder | None = None
        try:
            trial = [{"role": role, "content": f"A trial of the {role}."} for role in ("user", "assistant")]
            self.trial_text = self.render([self.dialect.translate(message) for message in trial])
        except BadExample as error:
            raise TokenmillError(
                f"{source.name} cannot render a question and an answer: {error}. Pass another as --chat-template FILE."
            ) from None
        try:
            self._finder = SpanFinder(self.render, self.dialect, source.added_tokens)
            self._outlines = Outlines(self._finder)
        except BadExample as error:
            if loss != "all":
                raise TokenmillError(
                    f"{source.name} cannot give loss masks: in a trial chat, {error}. "
                    "Pass another as --chat-template FILE, or learn every token with --loss all."
                ) from None
            self._finder = None

    def translate(self, messages: list[Message], notices: Counter[str]) -> list[Message]:
        dialect = self.dialect
        translated = [dialect.translate(message) for message in messages]
        if calls := [(old, new) for old, new in zip(messages, translated, strict=True) if "tool_calls" in old]:
            notices["tool_calls_left_out"] += not dialect.shows_tool_calls
            notices["arguments_rewritten"] += any(old["tool_calls"] != new["tool_calls"] for old, new in calls)
        if not dialect.shows_reasoning:
            notices["reasoning_left_out"] += any(message.get("reasoning_content") for message in messages)
        return translated

    def spans(self, messages: list[Message], tools: Tools, text: str) -> list[Span]:
        if self._finder is None:
            raise Unproved("the template gives no masks, which a message that opts out needs")
        return self._outlines.spans(messages, tools, text) or self._finder(messages, tools, text)
