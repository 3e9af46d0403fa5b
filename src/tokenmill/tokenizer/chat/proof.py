"""The proof that all which a chat says is in its text.

Each piece of the chat (a text, a call's name, an argument, a result, a tool's description) gets a mark of its own at
its end, and the chat is rendered again. A piece is proved if its mark comes out, with the whole piece right before it.
So a piece cannot pass because its words stand elsewhere, in another turn or in the template.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenmill.corpus.examples.values import (
    REASONING_KEYS,
    BadExample,
    Message,
    Tools,
    has_parts,
    is_bookkeeping,
    is_medium,
    json_text,
)
from tokenmill.tokenizer.chat.dialect import ChatJson
from tokenmill.tokenizer.chat.sandbox import Renderer

_THOUGHT = re.compile(r"(\s*<think>)(.*?)(</think>)|()(.*?\n)(</think>)", re.DOTALL)
_THINK_TAG = re.compile("(</?think>)")
_INDEX_DIGITS = 7


class Piece(NamedTuple):
    name: str  # for people, like "the text of message 2"
    text: str
    reasoning_of: int | None = None  # the number of the message, if this is its reasoning


def left_out(render: Renderer, messages: list[Message], tools: Tools, text: str) -> list[Piece]:
    """The pieces that `text`, which is the chat as rendered, lacks or has changed."""
    marking = _Marking(text)
    marked = [marking.message(message, number) for number, message in enumerate(messages)]
    marked_tools = tools and [marking.tool(tool) for tool in tools]
    variables = {name: marking.prose(value, name) for name, value in render.variables.items()}
    try:
        rendered = (render.given(variables) if variables else render)(marked, marked_tools)
    except BadExample as error:
        raise BadExample(f"its text cannot be checked, since with marks in it {error}") from None
    return [*marking.unproved(rendered), *_media_left_out(render, messages, tools, text)]


class _Marking:
    """Gives copies with marks, and keeps the pieces. A number or a truth value gives way to a number that is a mark."""

    def __init__(self, text: str) -> None:
        self._text, self._word, self._number = text, "zqjx", "7391846"
        while self._word in text or self._number in text:
            self._word, self._number = f"{self._word}z", f"{self._number}7"
        self._pieces: list[Piece] = []

    def message(self, message: Message, number: int) -> Message:
        where, marked = f"message {number + 1}", dict(message)
        thoughts: dict[str, str] = {}  # the template reads the reasoning under one of its names
        for key, value in message.items():
            if key == "content":
                turn = number if message["role"] == "assistant" else None
                marked[key] = self._content(
                    value, f"the {'result' if message['role'] == 'tool' else 'text'} of {where}", turn
                )
            elif key in REASONING_KEYS:
                if value not in thoughts:
                    thoughts[value] = self._string(value, f"the reasoning of {where}", number)
                marked[key] = thoughts[value]
            elif key == "tool_calls":
                marked[key] = [self._call(call, where) for call in value]
            elif key != "role":
                marked |= self._others({key: value}, where)
        return marked

    def tool(self, tool: ChatJson) -> ChatJson:
        """Its name and its parameters, with their descriptions. Templates differ in what else they tell of a schema."""
        if not isinstance(function := tool.get("function"), dict):
            return {key: self._string(value, "a tool") if key == "type" else value for key, value in tool.items()}
        what = f"the tool {function.get('name')}"
        marked = function | {key: self._data(function[key], what) for key in ("name", "description") if key in function}
        if isinstance(schema := function.get("parameters"), dict):
            if isinstance(schema.get("properties"), dict):
                marked["parameters"] = schema | self._parameters(schema["properties"], schema.get("required"), what)
            elif schema.get("type") != "object":  # the parameters themselves, without a schema around them
                marked["parameters"] = self._parameters(schema, None, what)["properties"]
        return tool | {"function": marked}

    def prose(self, value: Any, name: str) -> Any:
        """Of a variable. A single word is a switch, which the template acts on and need not write."""
        return self._strings(value, f"the variable {name}", " ")

    def unproved(self, rendered: str) -> Iterator[Piece]:
        index = f"(\\d{{{_INDEX_DIGITS}}})"
        parts = re.split(f"{self._word}{index}|{self._number}{index}", rendered)
        unmarked, ends = [parts[0]], []
        at = len(parts[0])
        for after_text, for_number, following in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            value = self._pieces[int(for_number)].text if for_number else ""
            ends.append((int(after_text or for_number), at + len(value)))
            unmarked += [value, following]
            at += len(value) + len(following)
        plain = "".join(unmarked)
        spelled = {}
        for number, end in ends:
            if found := next((way for way in _spellings(self._pieces[number].text) if plain.endswith(way, 0, end)), ""):
                spelled[number] = found
        # Marks may change the order of sorted keys, or what the template decides. Then the real text must hold each
        # piece as often as the marked one does.
        real, plain = _as_json(self._text), _as_json(plain)
        is_alike = real == plain or sorted(real) == sorted(plain)
        for number, piece in enumerate(self._pieces):
            way = _as_json(spelled.get(number, ""))
            if not way or not (is_alike or real.count(way) >= plain.count(way)):
                yield piece

    def _content(self, content: Any, what: str, turn: int | None) -> Any:
        if has_parts(content):
            return [
                part if is_medium(part) else part | {"text": self._content(part["text"], what, turn)}
                for part in content
            ]
        if isinstance(content, list) and turn is not None:  # it begins with its reasoning as a part
            thought = self._string(content[0]["thinking"], what.replace("text", "reasoning"), turn)
            return [content[0] | {"thinking": thought}, *self._content(content[1:], what, turn)]
        if turn is None or not isinstance(content, str) or "think>" not in content:
            return self._data(content, what)
        opening = ""
        if found := _THOUGHT.match(content):
            start, thought, end = (group for group in found.groups() if group is not None)
            opening = start + self._string(thought, what.replace("text", "reasoning"), turn) + end
            content = content[found.end() :]
        parts = _THINK_TAG.split(content)  # templates rewrite these tags, and cut the text at them
        return opening + "".join(part if index % 2 else self._string(part, what) for index, part in enumerate(parts))

    def _call(self, call: ChatJson, where: str) -> ChatJson:
        function = call["function"]
        what = f"the call of {function['name']} in {where}"
        marked = {
            "name": self._string(function["name"], what),
            "arguments": self._data(function["arguments"], f"an argument of {what}"),
        }
        others = self._others({key: value for key, value in function.items() if key not in marked}, what)
        outer = self._others({key: value for key, value in call.items() if key != "function"}, what)
        return call | outer | {"function": function | others | marked}

    def _parameters(self, parameters: ChatJson, required: Any, tool: str) -> ChatJson:
        what = f"a parameter of {tool}"
        names = {name: self._string(name, what) for name in parameters}
        marked: ChatJson = {"properties": {}}
        for name, schema in parameters.items():
            is_described = isinstance(schema, dict) and "description" in schema
            described = schema | {"description": self._data(schema["description"], what)} if is_described else schema
            marked["properties"][names[name]] = described
        if isinstance(required, list):
            marked["required"] = [names.get(name, name) if isinstance(name, str) else name for name in required]
        return marked

    def _others(self, fields: ChatJson, where: str) -> ChatJson:
        """Keys that we do not know may hold text that only some templates read."""
        return {
            key: self._strings(value, f"the key {json_text(key)} of {where}", "")
            for key, value in fields.items()
            if not is_bookkeeping(key)
        }

    def _strings(self, value: Any, what: str, holding: str) -> Any:
        if isinstance(value, dict):
            return {key: self._strings(item, what, holding) for key, item in value.items()}
        if isinstance(value, list):
            return [self._strings(item, what, holding) for item in value]
        return self._string(value, what) if isinstance(value, str) and holding in value.strip() else value

    def _data(self, value: Any, what: str) -> Any:
        if isinstance(value, str):
            return self._string(value, what)
        if isinstance(value, dict):
            return {
                key if item is None else self._string(key, what): self._data(item, what) for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._data(item, what) for item in value]
        return None if value is None else int(self._number + self._index(Piece(what, json_text(value))))

    def _string(self, text: str, what: str, reasoning_of: int | None = None) -> str:
        """Templates trim a text, so its outer white space is no part of the piece."""
        if not (core := text.strip()):
            return text
        end = len(text.rstrip())
        return text[:end] + self._word + self._index(Piece(what, core, reasoning_of)) + text[end:]

    def _index(self, piece: Piece) -> str:
        self._pieces.append(piece)
        return f"{len(self._pieces) - 1:0{_INDEX_DIGITS}}"


def _spellings(text: str) -> Iterator[str]:
    """As it is, or inside the quotes of JSON or of Python."""
    yield text
    yield json_text(text)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]


def _as_json(text: str) -> str:
    """A template may write a truth value as Python does."""
    return text.replace("True", "true").replace("False", "false")


def _media_left_out(render: Renderer, messages: list[Message], tools: Tools, text: str) -> Iterator[Piece]:
    """A picture or a sound has no text. The template must write something in its place."""
    for number, message in enumerate(messages):
        parts = message["content"] if isinstance(message.get("content"), list) else []
        for at, part in enumerate(parts):
            if is_medium(part):
                without = message | {"content": [*parts[:at], {"type": "text", "text": ""}, *parts[at + 1 :]]}
                if render([*messages[:number], without, *messages[number + 1 :]], tools) == text:
                    yield Piece(f"a part of message {number + 1}", part["type"])
