"""Templates disagree on how a message is written down. A few trial chats show what one template reads."""

import json
from dataclasses import dataclass
from typing import Any

from tokenmill.tokenizer.chat.messages import BadExample, Message, Tools
from tokenmill.tokenizer.chat.sandbox import Renderer

_QUESTION, _ANSWER = "Trial question", "Trial answer"
_ARGUMENTS = {"trial_key": "trial value"}
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "A trial.",
        "parameters": {
            "type": "object",
            "properties": {"trial_key": {"type": "string", "description": "A key."}},
            "required": ["trial_key"],
        },
    },
}


@dataclass(frozen=True)
class Dialect:
    takes_text: bool  # as content
    takes_parts: bool  # as content: [{"type": "text", "text": ...}]
    takes_argument_text: bool  # a tool call's arguments as JSON text, as OpenAI gives them
    takes_argument_object: bool
    needs_content: bool  # even beside a tool call
    shows_tools: bool
    shows_reasoning: bool
    shows_think_tags: bool  # what the last answer has between <think> and </think>. DeepSeek R1 drops it.

    @property
    def shows_tool_calls(self) -> bool:
        return self.takes_argument_text or self.takes_argument_object

    def translate(self, message: Message) -> Message:
        """The same message in a form that the template reads. One that it reads already is left as it is."""
        content = message.get("content")
        if "tool_calls" in message:
            message = message | {"tool_calls": [self._call(call) for call in message["tool_calls"]]}
        if content is None and (self.needs_content or "tool_calls" not in message):
            message = message | {"content": (content := "")}
        if isinstance(content, list) and not self.takes_parts and all(_is_part(part) for part in content):
            texts = [part.get("text") for part in content]
            if all(isinstance(text, str) for text in texts):
                message = message | {"content": (content := "".join(texts))}
            elif self.takes_text:
                raise BadExample("a message has a part that is not text, and the chat template takes only text")
        if isinstance(content, str) and not self.takes_text:
            return message | {"content": _parts(content)}
        return message

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"].get("arguments")
        if arguments is None:
            arguments = {}
        if isinstance(arguments, str) and self.takes_argument_object and not self.takes_argument_text:
            try:
                arguments = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                raise BadExample(f"the arguments of its call of {call['function']['name']} are not JSON") from None
        elif not isinstance(arguments, str) and self.takes_argument_text and not self.takes_argument_object:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}


def find_dialect(render: Renderer) -> Dialect:
    def tried(question: Any, answer: Message, tools: Tools = None) -> str:
        try:
            return render([{"role": "user", "content": question}, {"role": "assistant", **answer}], tools)
        except BadExample:
            return ""

    def shows_both(text: str) -> bool:
        return _QUESTION in text and _ANSWER in text and "'type'" not in text and '"type"' not in text

    takes_parts = shows_both(tried(_parts("First", _QUESTION), {"content": _parts("First", _ANSWER)}))
    as_text = tried(_QUESTION, {"content": _ANSWER})
    takes_one_part = shows_both(tried(_parts(_QUESTION), {"content": _parts(_ANSWER)}))
    takes_text = not takes_one_part or (_QUESTION in as_text and _ANSWER in as_text)
    question, answer, nothing = (text if takes_text else _parts(text) for text in (_QUESTION, _ANSWER, ""))

    def called(arguments: Any, **content: Any) -> str:
        call = {"id": "trial0001", "type": "function", "function": {"name": "trial_tool", "arguments": arguments}}
        return tried(question, {"tool_calls": [call], **content})

    def shows(arguments: Any) -> bool:
        return any(expected in called(arguments, **content) for content in ({}, {"content": nothing}))

    expected = argument_text = json.dumps(_ARGUMENTS)
    takes_argument_text = shows(argument_text)
    expected = _ARGUMENTS["trial_key"]
    takes_argument_object = shows(_ARGUMENTS)
    reasoning = dict.fromkeys(("reasoning_content", "thinking"), "Trial thought")
    thinking = f"<think>Trial thought</think>{_ANSWER}"
    return Dialect(
        takes_text,
        takes_parts,
        takes_argument_text,
        takes_argument_object,
        needs_content=expected not in called(_ARGUMENTS if takes_argument_object else argument_text),
        shows_tools="trial_tool" in tried(question, {"content": answer}, [TRIAL_TOOL]),
        shows_reasoning="Trial thought" in tried(question, {"content": answer, **reasoning}),
        shows_think_tags="Trial thought" in tried(question, {"content": thinking if takes_text else _parts(thinking)}),
    )


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and "type" in value
