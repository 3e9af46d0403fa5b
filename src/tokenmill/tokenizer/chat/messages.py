"""From a row, in OpenAI's, ShareGPT's or Alpaca's form, to the messages that a chat template takes."""

import json
from typing import Any, NamedTuple

from tokenmill.wording import shorten

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

_ROLES = frozenset({"system", "developer", "user", "assistant", "tool", "ipython"})
_OTHER_ROLE_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_LEARN_KEYS = ("weight", "train", "training", "loss")  # 0 or false under any of these opts a message out


class BadExample(Exception):
    """One row cannot be used. The message goes on from the row's name: "chats.jsonl, row 7: it has no ..."."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: Tools = None
    first_learned: int = 0  # the messages before this one are a prompt


def read_chat(row: dict[str, Any]) -> Chat:
    """`row` holds `chat`, or `prompt` and `completion` as lists of messages, and whatever goes with them."""
    tools = _tools(row["tools"]) if "tools" in row else None
    if "chat" not in row:
        prompt = _messages(row["prompt"], "user")
        return Chat(prompt + _messages(row.get("completion", []), "assistant"), tools, len(prompt))
    chat = row["chat"]
    if isinstance(chat, str) and ("output" in row or "response" in row):
        chat = _alpaca_messages(row)
    elif isinstance(chat, str) and not chat.lstrip().startswith("["):
        raise BadExample(
            f'its chat is the text {shown(chat)}: not a list of messages, nor an instruction with an "output"'
        )
    elif isinstance(chat, str):
        chat = _parsed(chat, "its chat")
    messages = _messages(chat)
    if (system := row.get("system")) and isinstance(system, str) and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return Chat(messages, tools)


def is_learned(message: Message) -> bool:
    return not (message.get("masked") is True or any(message.get(key) == 0 for key in _LEARN_KEYS))


def _messages(value: Any, role_of_text: str | None = None) -> list[Message]:
    if isinstance(value, str) and role_of_text:
        return [{"role": role_of_text, "content": value}]
    if not isinstance(value, list):
        raise BadExample(f"its chat is {shown(value)}, not a list of messages")
    return [
        message
        if type(message) is dict
        and len(message) == 2
        and type(message.get("content")) is str
        and message.get("role") in ("user", "assistant", "system")
        else _message(message, number)
        for number, message in enumerate(value, 1)
    ]


def _message(given: Any, number: int) -> Message:
    if isinstance(given, str) and given.startswith("{"):
        given = _parsed(given, f"message {number}")
    if not isinstance(given, dict):
        raise BadExample(f"message {number} is {shown(given)}, not an object with a role and a content")
    message = {key: value for key, value in given.items() if value is not None}
    name = message.pop("role") if "role" in message else message.pop("from", None)
    if not isinstance(name, str):
        raise BadExample(f'message {number} has no role. It needs "role" and "content", or "from" and "value"')
    name = name.lower()
    if (role := name if name in _ROLES else _OTHER_ROLE_NAMES.get(name)) is None:
        raise BadExample(f"message {number} has the unknown role {shown(name)}. Roles: system, user, assistant, tool")
    message = {"role": role, **message}
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if len(message) > 2 or type(message.get("content")) is not str or name in ("function_call", "tool_call"):
        _settle_fields(message, name, number)
    return message


def _settle_fields(message: Message, name: str, number: int) -> None:
    if name in ("function_call", "tool_call"):
        message["tool_calls"] = message.pop("content", None)
    elif "function_call" in message and "tool_calls" not in message:
        message["tool_calls"] = message.pop("function_call")
    if calls := _listed(message.pop("tool_calls", None), f"the tool call of message {number}"):
        message["tool_calls"] = [_tool_call(call, number) for call in calls]
    # Templates look for the reasoning under different names, so transformers gives it under two.
    if (reasoning := next((message[key] for key in REASONING_KEYS if key in message), None)) is not None:
        message.setdefault("thinking", reasoning)
        message["reasoning_content"] = reasoning
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        message["content"] = [{key: value for key, value in part.items() if value is not None} for part in content]
    elif content is None and not calls and reasoning is None:
        raise BadExample(f"message {number} has no content")
    elif not isinstance(content, str | None) and message["role"] not in ("tool", "ipython"):
        raise BadExample(f"the content of message {number} is {shown(content)}, not a text or a list of parts")
    if any(
        not isinstance(message.get(key, 1), int | float) or message.get(key, 1) not in (0, 1) for key in _LEARN_KEYS
    ):
        raise BadExample(f"message {number} has a weight other than 0 or 1. A message is either learned or not")


def _tool_call(call: Any, number: int) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadExample(f"a tool call of message {number} has no name")
    call = {key: value for key, value in call.items() if value is not None}
    return call if "function" in call else {"type": "function", "function": call}


def _tools(value: Any) -> Tools:
    tools = [
        _parsed(tool, "one of its tools") if isinstance(tool, str) else tool for tool in _listed(value, "its tools")
    ]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadExample(f"its tools are {shown(value)}, not a list of JSON schemas")
    return tools or None  # some templates announce tools even for an empty list


def _alpaca_messages(row: dict[str, Any]) -> list[Message]:
    history = _listed(row.get("history"), "its history")
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise BadExample("its history is not a list of [question, answer] pairs")
    parts = (row["chat"], row.get("input", row.get("context")))
    question = "\n\n".join(_text(part) for part in parts if part not in (None, ""))
    turns = [*history, (question, _text(row.get("output", row.get("response"))))]
    return [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _listed(value: Any, what: str) -> list[Any]:
    if isinstance(value, str):
        value = _parsed(value, what) if value.strip() else None
    return [] if value is None else value if isinstance(value, list) else [value]


def _parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BadExample(f"{what} is the text {shown(text)}, which is not JSON") from None


def shown(value: Any) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), 60)
