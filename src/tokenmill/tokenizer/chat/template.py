"""A model's chat template, tried and ready: it gives a chat's text, and the spans of it that are learned."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jinja2 import TemplateSyntaxError

from tokenmill.corpus.examples.messages import is_learned
from tokenmill.corpus.examples.values import (
    BadExample,
    Chat,
    LeftOut,
    Message,
    Tools,
    has_parts,
    json_text,
    shown,
)
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.chat.dialect import TRIAL_TOOL, find_dialect, plainer
from tokenmill.tokenizer.chat.marking import markers_for
from tokenmill.tokenizer.chat.outlines import Outlines
from tokenmill.tokenizer.chat.proof import Piece, left_out
from tokenmill.tokenizer.chat.sandbox import Renderer
from tokenmill.tokenizer.chat.spans import SpanFinder, Unproved
from tokenmill.tokenizer.configuration import complete_settings

Spans = list[tuple[int, int]]  # in characters, in order
T = TypeVar("T")

TRIAL_CHAT = [{"role": role, "content": f"A trial of the {role}."} for role in ("user", "assistant")]
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")
_MOST_VARIANTS = 64


@dataclass(frozen=True)
class TemplateSource:
    """All that a rendering depends on, as plain data."""

    name: str  # for messages
    sources: Mapping[str, str]  # "default", and perhaps "tool_use"
    special_tokens: Mapping[str, Any]
    added_tokens: Sequence[str]
    now: datetime  # some templates write the date
    variables: Mapping[str, Any] = field(default_factory=dict)  # the job's chat_template_kwargs

    def with_defaults(self) -> dict[str, str]:
        """The sources, changed so that they take the job's variables unless they are given others."""
        lines = "".join(
            f"{{% set {name} = {name} if {name} is defined and {name} is not none else {value!r} %}}\n"
            for name, value in json.loads(json_text(self.variables)).items()
        )
        return {use: lines + source for use, source in self.sources.items()}


def template_source(base: Base, file: str | None, variables: Mapping[str, Any]) -> TemplateSource:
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
    return TemplateSource(name, used, tokens, added, datetime.now(), dict(variables))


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


def learned_turns(chat: Chat, loss: str) -> list[int]:
    """The numbers of the assistant's messages that are learned. It needs no template."""
    messages = chat.messages
    turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if loss != "all":
        if not turns or turns[-1] < chat.first_learned:
            raise BadExample("it has no assistant turn")
        turns = turns[-1:] if loss == "last" else [turn for turn in turns if turn >= chat.first_learned]
    if not (learned := [turn for turn in turns if "weight" not in messages[turn]]) and loss != "all":
        raise LeftOut("nothing_to_learn")
    return learned


class _Rendering(NamedTuple):
    """A text that is proved to hold all of its chat, but perhaps for some reasoning."""

    text: str
    messages: list[Message]  # as the template got them
    spans: Sequence[tuple[int, int, int]] | None  # if an outline gave them
    lost_reasoning: Sequence[Piece]


class ChatTemplate:
    """Threads may share one."""

    def __init__(self, source: TemplateSource, loss: str) -> None:
        self._source, self._loss = source, loss
        self._renderers = {use: _compiled(source, use) for use in source.sources}
        self.reads = set().union(*(render.reads for render in self._renderers.values()))  # the variables
        self._variants = lru_cache(_MOST_VARIANTS)(self._new_variant)
        try:
            if unread := [name for name in source.variables if name not in self.reads]:
                raise BadExample(f'has no variable "{unread[0]}". Leave it out of chat_template_kwargs')
            self._plain = [self._variants(use, "{}") for use in self._renderers][0]  # noqa: RUF015
        except BadExample as error:
            raise TokenmillError(f"{source.name} {error}.") from None

    def __call__(self, chat: Chat, notices: Counter[str]) -> tuple[str, Spans]:
        """Raises BadExample or LeftOut. `notices` counts the chats whose earlier reasoning the template leaves out."""
        turns, variant = learned_turns(chat, self._loss), self._variant(chat)
        return _in_some_wording(lambda messages: self._learned(variant, messages, chat, turns, notices), chat.messages)

    def preference(self, prompt: Chat, answers: Sequence[list[Message]], notices: Counter[str]) -> list[str]:
        """The text that asks for an answer, and the whole chat with each answer."""
        variant = self._variant(prompt)

        def texts(asked: list[Message], *answered: list[Message]) -> list[str]:
            wholes = [variant.rendering(asked + answer, prompt.tools) for answer in answered]
            for whole in wholes:
                variant.check_reasoning(whole)
            notices["earlier_reasoning"] += any(whole.lost_reasoning for whole in wholes)
            asking = variant.render(wholes[0].messages[: len(asked)], prompt.tools, prompt=True)
            return [asking, *(whole.text for whole in wholes)]

        return _in_some_wording(texts, prompt.messages, *answers)

    def _variant(self, chat: Chat) -> "_Variant":
        if not chat.tools and not chat.variables:
            return self._plain
        use = "tool_use" if chat.tools and "tool_use" in self._renderers else "default"
        try:
            return self._variants(use, json_text(chat.variables or {}))
        except BadExample as error:
            raise BadExample(f"with its chat_template_kwargs, the chat template {error}") from None

    def _new_variant(self, use: str, row_variables: str) -> "_Variant":
        variables = {**self._source.variables, **json.loads(row_variables)}
        if reserved := [name for name in _RESERVED_VARIABLES if variables.get(name)]:
            raise BadExample(f'cannot be given "{reserved[0]}". Leave it out of chat_template_kwargs')
        return _Variant(self._renderers[use].given(variables), self._source.added_tokens, self._loss != "all")

    def _learned(
        self, variant: "_Variant", messages: list[Message], chat: Chat, turns: list[int], notices: Counter[str]
    ) -> tuple[str, Spans]:
        merged = len(chat.messages) - len(messages)  # system messages at the start
        turns = [turn - merged for turn in turns] if merged else turns
        whole = variant.rendering(messages, chat.tools)
        text, spans = whole.text, self._spans(variant, messages, chat.tools, whole, turns)
        if whole.lost_reasoning and (length := _length_without_closing_question(messages)) < len(messages):
            # The template takes the last answer for an earlier one. So the rest is added to a chat that ends there.
            head = variant.rendering(messages[:length], chat.tools)
            head_end, rest_start, closing = variant.seam(head, whole, chat.tools)
            head_spans = self._spans(variant, messages[:length], chat.tools, head, turns)
            text = head.text[:head_end] + closing + whole.text[rest_start:]
            shift = head_end + len(closing) - rest_start
            spans = [
                *(
                    (start, end if end < head_end else rest_start + shift)
                    for start, end in head_spans
                    if start < head_end
                ),
                *((max(start, rest_start) + shift, end + shift) for start, end in spans if end > rest_start),
            ]
            whole = head
        if whole.lost_reasoning:
            variant.check_reasoning(whole)
            notices["earlier_reasoning"] += 1
        return text, spans

    def _spans(
        self, variant: "_Variant", messages: list[Message], tools: Tools, rendering: _Rendering, turns: list[int]
    ) -> Spans:
        if self._loss == "all":
            spans = [(0, len(rendering.text))]
            if opted_out := {n for n, each in enumerate(messages) if each["role"] == "assistant"} - set(turns):
                spans = _without(spans, [span[1:] for span in variant.spans(rendering, tools) if span[0] in opted_out])
        else:
            wanted = set(turns)
            spans = [(start, end) for turn, start, end in variant.spans(rendering, tools) if turn in wanted]
        for message in messages:
            if (self._loss == "all" and "weight" in message) or type(message.get("content")) is list:
                return _without(spans, variant.texts_opted_out(messages, tools, rendering.text, self._loss == "all"))
        return spans


def _in_some_wording(work: Callable[..., T], *chats: list[Message]) -> T:
    """The messages go to the template as they are. If it rejects them, or loses something, they are made plainer."""
    try:
        return work(*chats)
    except BadExample:
        if (plain := tuple(map(plainer, chats))) == chats:
            raise
    return work(*plain)


def _compiled(source: TemplateSource, use: str) -> Renderer:
    try:
        render = Renderer(source.name, source.sources[use], source.special_tokens, source.now)
    except TemplateSyntaxError as error:
        raise TokenmillError(f"{source.name} is not valid Jinja: line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError):
        raise TokenmillError(f"{source.name} is nested too deeply. Pass another as --chat-template FILE.") from None
    render.stand_in_tools = [TRIAL_TOOL] if use == "tool_use" else None
    return render


class _Variant:
    """One of a tokenizer's templates, with one set of variables. Its errors go on from the template's name."""

    def __init__(self, render: Renderer, added_tokens: Sequence[str], needs_masks: bool) -> None:
        self.render, self.dialect = render, find_dialect(render)
        self._finder: SpanFinder | None = None
        self._outlines: Outlines | None = None
        try:
            render([self.dialect.translate(message) for message in TRIAL_CHAT])
        except BadExample as error:
            raise BadExample(
                f"cannot render a question and an answer: {error}. Pass another as --chat-template FILE"
            ) from None
        try:
            finder = SpanFinder(render, self.dialect, added_tokens)
            self._finder, self._outlines = finder, Outlines(finder)
        except BadExample as error:
            if needs_masks:
                raise BadExample(
                    f"cannot give loss masks: in a trial chat, {error}. "
                    "Pass another as --chat-template FILE, or learn every token with --loss all"
                ) from None

    def rendering(self, messages: list[Message], tools: Tools) -> _Rendering:
        given = [*map(self.dialect.translate, messages)]
        text = self.render(given, tools)
        spans, lost = self._outlines and self._outlines.fit(given, tools, text) or (None, None)
        if lost is None:
            lost = left_out(self.render, given, tools, text)
            _refuse([piece for piece in lost if piece.reasoning_of is None])
        return _Rendering(text, given, spans, lost)

    def check_reasoning(self, rendering: _Rendering) -> None:
        """A template for a reasoning model may leave out the reasoning of all turns but the last."""
        if lost := rendering.lost_reasoning:
            last = max(number for number, each in enumerate(rendering.messages) if each["role"] == "assistant")
            by_design = self.dialect.knows_reasoning
            _refuse([piece._replace(text="") for piece in lost if piece.reasoning_of == last or not by_design])

    def spans(self, rendering: _Rendering, tools: Tools) -> Sequence[tuple[int, int, int]]:
        if self._finder is None:
            raise Unproved("the template gives no masks")
        return rendering.spans or self._finder(rendering.messages, tools, rendering.text)

    def seam(self, head: _Rendering, whole: _Rendering, tools: Tools) -> tuple[int, int, str]:
        """Where the last turn ends in each text, and the tag that ends it only in the whole one."""
        if not ((in_head := self.spans(head, tools)) and (in_whole := self.spans(whole, tools))):
            raise Unproved("the template marks none of them")
        assert self._finder
        (_, _, head_end), (_, start, end) = in_head[-1], in_whole[-1]
        tags = self._finder.next_tag.findall(whole.text, start, end) if self._finder.stops_at_next_tag else []
        return head_end, end, tags[-1] if tags and not head.text.endswith(tags[-1], 0, head_end) else ""

    def texts_opted_out(self, messages: list[Message], tools: Tools, text: str, of_others: bool) -> Spans:
        """Where the parts lie that opt out. `of_others` takes in the whole text of such a user, system or tool too."""
        pieces: list[str] = []
        marker = next(markers_for(text))

        def marked(value: Any, opts_out: bool) -> Any:
            if has_parts(value):
                return [
                    part | {"text": marked(part["text"], opts_out or not is_learned(part))} if "text" in part else part
                    for part in value
                ]
            if not opts_out or (isinstance(value, str) and not value.strip()):
                return value
            if not isinstance(value, str):
                raise BadExample("a tool's result that opts out of the loss must be a text")
            pieces.append(value)
            return marker.after(value, len(pieces) - 1)

        chat = [
            message | {"content": marked(message["content"], of_others and _is_other_that_opts_out(message))}
            if "content" in message
            else message
            for message in messages
        ]
        if not pieces:
            return []
        found = marker.read(self.render([*map(self.dialect.translate, chat)], tools))
        if found.text != text or not all(text.endswith(pieces[n].strip(), 0, at) for n, _, at in found.marks):
            raise BadExample("the chat template rewrites a text that opts out of the loss, so that cannot be found")
        return [(at - len(pieces[n].strip()), at) for n, _, at in found.marks]


def _is_other_that_opts_out(message: Message) -> bool:
    return message["role"] != "assistant" and not is_learned(message)


def _refuse(lost: Sequence[Piece]) -> None:
    if lost:
        text = f" ({shown(lost[0].text)})" if lost[0].text else ""
        raise BadExample(
            f"the chat template leaves out or changes {lost[0].name}{text}. "
            "Pass a template that has a place for it as --chat-template FILE, or take it out with --query"
        )


def _length_without_closing_question(messages: list[Message]) -> int:
    last = max(number for number, message in enumerate(messages) if message["role"] == "assistant")
    return next((n for n in range(last + 1, len(messages)) if messages[n]["role"] != "tool"), len(messages))


def _without(spans: Spans, holes: Spans) -> Spans:
    """Both are in order."""
    rest, at = [], 0
    for start, end in spans:
        while at < len(holes) and holes[at][0] < end:
            if holes[at][0] > start:
                rest.append((start, holes[at][0]))
            start = max(start, holes[at][1])
            at += 1
        if start < end:
            rest.append((start, end))
    return rest
