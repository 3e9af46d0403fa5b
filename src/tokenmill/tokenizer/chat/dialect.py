"""Templates disagree on how a message is written down. A few trial chats show what one template reads."""

import json
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from tokenmill.corpus.examples.messages import is_learned
from tokenmill.corpus.examples.values import (
    REASONING_KEYS,
    BadExample,
    Message,
    Tools,
    as_text,
    has_parts,
    is_bookkeeping,
    is_text_part,
    json_text,
    parsed,
    text_parts,
)
from tokenmill.tokenizer.chat.sandbox import Renderer

_QUESTION, _ANSWER, _THOUGHT = "Trial question", "Trial answer", "Trial thought"
_ARGUMENTS = {"trial_key": "trial value"}
_ALWAYS_GIVEN = ("role", "content", "tool_calls", "tool_call_id", "name")
ChatJson = dict[str, Any]  # a tool, a call or a part of one, as the user's chat has it

TRIAL_TOOL: ChatJson = {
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
class ChatDialect:
    source: str  # the template's. It cannot read a role or a key that it does not name.
    takes_text: bool  # as content
    takes_parts: bool  # as content: [{"type": "text", "text": ...}]
    takes_argument_text: bool  # a tool call's arguments as JSON text, as OpenAI gives them
    takes_argument_object: bool
    needs_content: bool  # even beside a tool call
    reasoning_as: Literal["field", "part", "tags"] | None

    @property
    def knows_reasoning(self) -> bool:
        """If so, it leaves out that of earlier turns by design."""
        return bool(self.reasoning_as) or "</think>" in self.source

    def translate(self, message: Message) -> Message:
        """The same message in a form that the template reads. One that it reads already is left as it is."""
        if len(message) == 2 and type(message.get("content")) is str and message["role"] != "developer":
            return message if self.takes_text else message | {"content": text_parts(message["content"])}
        message = {key: value for key, value in message.items() if self._is_given(key)}
        if message["role"] == "developer" and "developer" not in self.source:
            message["role"] = "system"
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if "content" not in message and (self.needs_content or "tool_calls" not in message):
            message["content"] = ""
        if has_parts(message.get("content")) and not self.takes_parts:
            message = _as_one_text(message)
            if self.takes_text and isinstance(message["content"], list):
                raise BadExample("a message has a part that is not text, and the chat template takes only text")
        if "reasoning_content" in message:
            message = self._with_reasoning(message)
        if isinstance(message.get("content"), str) and not self.takes_text:
            message["content"] = text_parts(message["content"])
        return message

    def _is_given(self, key: str) -> bool:
        """Ids and times that the template does not read would make each chat's shape a new one."""
        return key in _ALWAYS_GIVEN or not is_bookkeeping(key) or (key != "weight" and key in self.source)

    def _with_reasoning(self, message: Message) -> Message:
        if self.reasoning_as in ("field", None) or not message["reasoning_content"]:
            return message | dict.fromkeys(REASONING_KEYS, message["reasoning_content"])
        thought, content = message.pop("reasoning_content"), message.get("content", "")
        parts = content if isinstance(content, list) else text_parts(content)
        if self.reasoning_as == "part":
            return message | {"content": [{"type": "thinking", "thinking": thought}, *parts]}
        return _as_one_text(message | {"content": text_parts(f"<think>\n{thought}\n</think>\n\n") + parts})

    def _call(self, call: ChatJson) -> ChatJson:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) and self.takes_argument_object and not self.takes_argument_text:
            arguments = parsed(arguments, f"the argument of its call of {call['function']['name']}")
        elif not isinstance(arguments, str) and self.takes_argument_text and not self.takes_argument_object:
            arguments = json_text(arguments)
        return call | {"function": call["function"] | {"arguments": arguments}}


def plainer(messages: list[Message]) -> list[Message]:
    """For a template that loses something of a chat: one text in each message, and one system message at the start."""
    if any(has_parts(each.get("content")) and not all(map(is_learned, each["content"])) for each in messages):
        return messages  # a part that opts out must stay a part
    messages = [_as_one_text(message) for message in messages]
    leading = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    if not leading or not all(len(message) == 2 and isinstance(message["content"], str) for message in leading):
        return messages
    merged = {"role": "system", "content": "\n\n".join(message["content"] for message in leading)}
    return [merged, *messages[len(leading) :]]


def _as_one_text(message: Message) -> Message:
    content = message.get("content", "")
    if isinstance(content, list) and content and all(map(is_text_part, content)):
        return message | {"content": "".join(part["text"] for part in content)}
    is_data = not isinstance(content, str) and not (content and has_parts(content))
    return message | {"content": as_text(content)} if is_data else message


def find_dialect(render: Renderer) -> ChatDialect:
    def tried(question: Any, answer: Message, tools: Tools = None) -> str:
        try:
            return render([{"role": "user", "content": question}, {"role": "assistant", **answer}], tools)
        except BadExample:
            return ""

    def shows(text: str, *expected: str) -> bool:
        return all(each in text for each in expected) and "'type'" not in text and '"type"' not in text

    in_parts = tried(text_parts("First", _QUESTION), {"content": text_parts("First", _ANSWER)})
    in_text = tried(_QUESTION, {"content": _ANSWER})
    takes_one_part = shows(tried(text_parts(_QUESTION), {"content": text_parts(_ANSWER)}), _QUESTION, _ANSWER)
    takes_text = not takes_one_part or (_QUESTION in in_text and _ANSWER in in_text)

    def content(text: str) -> Any:
        return text if takes_text else text_parts(text)

    def called(arguments: Any, **more: Any) -> str:
        call = {"id": "trial0001", "type": "function", "function": {"name": "trial_tool", "arguments": arguments}}
        return tried(content(_QUESTION), {"tool_calls": [call], **more})

    argument_text, value = json.dumps(_ARGUMENTS), _ARGUMENTS["trial_key"]
    from_text, from_object = (called(each) + called(each, content=content("")) for each in (argument_text, _ARGUMENTS))
    takes_argument_text = argument_text in from_text
    # A template that prints the arguments wants JSON text, and would write an object as Python does.
    takes_argument_object = value in from_object and not (takes_argument_text and repr(_ARGUMENTS) in from_object)
    arguments = _ARGUMENTS if takes_argument_object else argument_text
    fields = dict.fromkeys(REASONING_KEYS, _THOUGHT)
    part = [{"type": "thinking", "thinking": _THOUGHT}, *text_parts(_ANSWER)]
    tags = content(f"<think>{_THOUGHT}</think>{_ANSWER}")
    reasoning_as: Literal["field", "part", "tags"] | None = None
    if _THOUGHT in tried(content(_QUESTION), {"content": content(_ANSWER), **fields}) + called(arguments, **fields):
        reasoning_as = "field"
    elif shows(tried(content(_QUESTION), {"content": part}), _THOUGHT, _ANSWER):
        reasoning_as = "part"
    elif "think>" in render.source and _THOUGHT in tried(content(_QUESTION), {"content": tags}):
        reasoning_as = "tags"
    return ChatDialect(
        render.source,
        takes_text,
        shows(in_parts, "First", _QUESTION, _ANSWER),
        takes_argument_text,
        takes_argument_object,
        needs_content=value not in called(arguments) or "None" in called(arguments),
        reasoning_as=reasoning_as,
    )
