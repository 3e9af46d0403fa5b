"""From a row's JSON to the texts that are encoded. This is the part that runs in Python, once for each row."""

import json
import re
from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

from pydantic_core import from_json

from tokenmill.encoding.examples.masks import Spans
from tokenmill.encoding.examples.plan import ExamplePlan
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.chat.messages import BadExample, read_chat, shown
from tokenmill.tokenizer.chat.template import ChatTemplate, template_source

_SURROGATE = re.compile("[\ud800-\udfff]")


class Example(NamedTuple):
    text: bytes
    second: bytes = b""  # of a pair, or the target
    spans: Spans = ()
    is_chat: bool = False  # then the template has written its markers
    ends_with_eos: bool = False  # apart from white space


class LeftOut(Exception):
    """The row lacks a part. The message is the reason under which it is counted."""


class RowReader:
    def __init__(self, base: Base, plan: ExamplePlan) -> None:
        self._base, self._plan = base, plan
        self._eos_token = base.config.get("eos_token") if plan.eos is not None else None

    @cached_property
    def _template(self) -> ChatTemplate:
        try:
            return ChatTemplate(self._plan.template or template_source(self._base, None), self._plan.loss)
        except TokenmillError as error:
            raise TokenmillError(f"The prompts are lists of messages. {error}") from None

    def __call__(self, row: dict[str, Any], prefix: str, notices: Counter[str]) -> Example:
        """Raises BadExample or LeftOut."""
        if "chat" in row:
            return self._chat(row, notices)
        if "prompt" in row:
            return self._completion(row, notices)
        text, second = _text(row, "text"), _text(row, kind) if (kind := self._plan.kind) != "labelled" else ""
        if not text or (kind == "target" and not second):
            raise LeftOut("empty")
        return Example(_encoded(prefix + text, notices), _encoded(second, notices))

    def _chat(self, row: dict[str, Any], notices: Counter[str]) -> Example:
        text, spans = self._template(read_chat(row), notices)
        ends_with_eos = self._eos_token is not None and text.rstrip().endswith(self._eos_token)
        return Example(_encoded(text, notices), b"", spans, True, ends_with_eos)

    def _completion(self, row: dict[str, Any], notices: Counter[str]) -> Example:
        if "completion" not in row:
            raise LeftOut("null")
        if self._plan.always_chats or isinstance(row["prompt"], list) or isinstance(row["completion"], list):
            return self._chat(row, notices)
        prompt, completion = _text(row, "prompt"), _text(row, "completion")
        if not completion:
            raise LeftOut("nothing_to_learn")
        spans = [(0 if self._plan.loss == "all" else len(prompt), len(prompt) + len(completion))]
        return Example(_encoded(prompt + completion, notices), b"", spans)


def parse_row(text: bytes) -> dict[str, Any]:
    try:
        return from_json(text, cache_strings="keys")  # three times as fast as `json`
    except ValueError as error:  # selection wrote it, so only its depth or a huge number can be at fault
        raise BadExample(f"it cannot be parsed ({error})") from None


def _text(row: dict[str, Any], role: str) -> str:
    if (value := row.get(role)) is None:
        raise LeftOut("null")
    if isinstance(value, list | dict):
        raise BadExample(f"its {role} is {shown(value)}, not a text")
    return value if isinstance(value, str) else json.dumps(value)


def _encoded(text: str, notices: Counter[str]) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        notices["surrogates"] += 1
        return _SURROGATE.sub("\ufffd", text).encode()
