"""From an example's JSON to the texts that are encoded. This is the part that runs in Python, once for each row."""

import re
from collections import Counter
from functools import cached_property
from typing import Any, NamedTuple

from tokenmill.corpus.examples.canonical import ANSWERS, Example, shared_start
from tokenmill.corpus.examples.messages import read_messages
from tokenmill.corpus.examples.values import BadExample, Chat, LeftOut, Message, shown, strings_in
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.chat.template import ChatTemplate, learned_turns
from tokenmill.tokens.fine_tuning.example_layout import ExamplePlan
from tokenmill.tokens.fine_tuning.loss_masks import Spans


class Rendered(NamedTuple):
    texts: tuple[bytes, ...]  # one; or a text and its pair or target; or a prompt, alone and with each of two answers
    spans: Spans = ()
    is_chat: bool = False  # then the template has written its markers
    adds_eos: bool = False  # unless its last token is that already
    learns_eos: bool = True


class RowReader:
    def __init__(self, base: Base, plan: ExamplePlan) -> None:
        self._base, self._plan = base, plan
        self._eos_token = base.config.get("eos_token") or ""
        self._control_token = _control_tokens(base, plan) if base.config.get("sanitize_control_tokens") else None

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._plan.template is None:
            raise TokenmillError(f"The prompts are lists of messages. {self._plan.why_no_chats}")
        return ChatTemplate(self._plan.template, "all" if self._plan.kind == "preference" else self._plan.loss)

    def __call__(self, example: Example, prefix: str, notices: Counter[str]) -> Rendered:
        """Raises BadExample or LeftOut."""
        if "text" in example:
            seconds = [example[role].encode() for role in ("pair", "target") if role in example]
            return Rendered(((prefix + example["text"]).encode(), *seconds))
        if "chat" not in example and not self._is_chat(example):
            return self._preference(example) if "chosen" in example else self._completion(example)
        if self._control_token:
            self._refuse_control_tokens(example, self._control_token)
        if "chosen" not in example:
            return self._chat(_chat_of(example), notices)
        prompt, *answers = _as_messages(example, ANSWERS)
        asking, *wholes = self._template.preference(_chat(prompt, example), answers, notices)
        if self._plan.ends_all:
            wholes = [text if text.rstrip().endswith(self._eos_token) else text + self._eos_token for text in wholes]
        return Rendered(tuple(text.encode() for text in (asking, *wholes)), is_chat=True)

    def check_without_template(self, example: Example) -> None:
        """Raises as a call would if the example has no turn to learn."""
        if "chat" in example:
            learned_turns(_chat_of(example), self._plan.loss)

    def _is_chat(self, example: Example) -> bool:
        if self._plan.always_chats or isinstance(example.get("chosen"), list):
            return True
        if role := next((role for role in ("system", "tools", "chat_template_kwargs") if role in example), None):
            raise BadExample(
                f'it has a column "{role}", for which plain texts have no place. To make it a chat, pass '
                "--chat-template with the model's tokenizer_config.json or chat_template.jinja. "
                "Or leave the column out with --query"
            )
        if self._plan.why_no_texts:
            raise TokenmillError(self._plan.why_no_texts)
        return False

    def _chat(self, chat: Chat, notices: Counter[str]) -> Rendered:
        text, spans = self._template(chat, notices)
        if not self._plan.ends_chats or not spans:
            return Rendered((text.encode(),), spans, True)
        # After a user's turn, or one that opted out, the model is not to learn to stop.
        start, end = spans[-1]
        if learns_eos := text[end:].strip() in ("", self._eos_token):
            spans[-1] = (start, len(text))
        return Rendered((text.encode(),), spans, True, not text.rstrip().endswith(self._eos_token), learns_eos)

    def _completion(self, example: Example) -> Rendered:
        text = example["prompt"] + example["completion"]
        start = 0 if self._plan.loss == "all" else len(example["prompt"])
        return Rendered((text.encode(),), [(start, len(text))], adds_eos=self._plan.ends_texts)

    def _preference(self, example: Example) -> Rendered:
        """As in TRL, EOS is added as text, so that it comes before a marker that the tokenizer puts last."""
        prompt, *answers = _with_prompt(example)
        eos = self._eos_token if self._plan.ends_texts else ""
        if not (eos or all(answers)):
            raise LeftOut("nothing_to_learn")
        wholes = [prompt + answer + ("" if answer.endswith(eos) else eos) for answer in answers]
        return Rendered(tuple(text.encode() for text in (prompt, *wholes)))

    def _refuse_control_tokens(self, example: Example, control_token: re.Pattern[str]) -> None:
        if found := next(filter(None, map(control_token.search, strings_in(example))), None):
            raise BadExample(
                f"it spells out the token {shown(found[0])}. {self._base.name} asks for that to stay text "
                "(sanitize_control_tokens), but here it would become the token"
            )


def _control_tokens(base: Base, plan: ExamplePlan) -> re.Pattern[str]:
    special = [token["content"] for token in base.spec["added_tokens"] if token["special"]]
    others = base.config.get("chat_control_tokens") or (plan.template.added_tokens if plan.template else ())
    return re.compile("|".join(re.escape(token) for token in (*special, *others) if token.strip()) or "(?!)")


def _with_prompt(example: Example) -> list[Any]:
    """A preference pair's prompt and its two answers."""
    answers = [example[role] for role in ANSWERS]
    if "prompt" in example:
        return [example["prompt"], *answers]
    length = shared_start(*answers)
    return [answers[0][:length], *(answer[length:] for answer in answers)]


def _as_messages(example: Example, roles: tuple[str, ...]) -> list[list[Message]]:
    """The prompt, and the answers in these roles."""
    if isinstance(example.get("prompt"), list):
        return [example[role] for role in ("prompt", *roles)]
    if "prompt" not in example:
        raise BadExample("its answers are plain texts, and a chat needs their prompt apart. Name it with --prompt")
    prompt = example.get("system", []) + read_messages(example["prompt"], "user")
    return [prompt, *(read_messages(example[role], "assistant") for role in roles)]


def _chat_of(example: Example) -> Chat:
    if "chat" in example:
        return _chat(example["chat"], example)
    prompt, completion = _as_messages(example, ("completion",))
    return _chat(prompt + completion, example)


def _chat(messages: list[Message], example: Example) -> Chat:
    return Chat(messages, example.get("tools"), example.get("first_learned", 0), example.get("chat_template_kwargs"))
