"""What all the code for chats shares: the types, the error about one row, and JSON inside a text."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from tokenmill.wording import shorten

Fields = dict[str, Any]  # a JSON object in a chat, as its writer spelled it
Message = Fields
Tools = list[Fields] | None

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates look under different names
_SURROGATE = re.compile("[\ud800-\udfff]")
_MEDIA = ("image", "audio", "video")
# Keys that say something about a message, and are no part of what is said.
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|uuid|identifier|index|time|timestamp|date|at|ip|model|language|lang|source|metadata|meta|fingerprint)"
    r"|name|type|weight|status|created|country|state|header|finish_reason|stop_reason|cache_control|signature"
    r"|annotations|citations|logprobs|usage|content_type"
)

json_text = json.JSONEncoder(ensure_ascii=False, default=str).encode


class BadExample(Exception):
    """One row cannot be used. The message goes on from the row's name: "chats.jsonl, row 7: it has no ..."."""


class LeftOut(Exception):
    """The row is sound, but of no use. The message is the reason under which it is counted."""


class Chat(NamedTuple):
    messages: list[Message]
    tools: Tools = None
    first_learned: int = 0  # the messages before this one are a prompt
    variables: Fields | None = None  # for the template


def parsed(text: str, what: str) -> Any:
    try:
        value = json.loads(text)
        return json.loads(_SURROGATE.sub("\ufffd", json_text(value))) if "\\ud" in text.lower() else value
    except (ValueError, RecursionError):
        raise BadExample(f"{what} is the text {shown(text)}, which is not JSON") from None


def unwrapped(value: Any) -> Any:
    """The list or object that a text holds as JSON. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return parsed(value, "")
        except BadExample:
            pass
    return value


def listed(value: Any, what: str) -> list[Any]:
    while isinstance(value, str):
        value = parsed(value, what) if value.strip() else None
    return [] if value is None else value if isinstance(value, list) else [value]


def as_text(value: Any) -> str:
    """A date or a decimal, from a table, is written without quotes."""
    return json_text(value) if isinstance(value, list | dict | int | float) else str(value)


def without_nulls(fields: Fields) -> Fields:
    """Tables give every record the keys of all the others, with null."""
    return {key: value for key, value in fields.items() if value is not None}


def take(fields: Fields, *keys: str) -> Any:
    """Remove and give the value under the first of the keys that has one. Another one stays, so that none is lost."""
    values = [fields.pop(key) for key in keys if key in fields and fields[key] in ("", [])]
    return next((fields.pop(key) for key in keys if key in fields), values[0] if values else None)


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


@lru_cache(maxsize=1024)
def is_bookkeeping(key: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(key.lower()))


def has_parts(content: Any) -> bool:
    """Whether a content is a list of parts. A tool's result may also be a list of its own."""
    return isinstance(content, list) and all(is_text_part(part) or is_medium(part) for part in content)


def is_text_part(part: Any) -> bool:
    """In our own form."""
    is_text = isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
    return is_text and part.keys() <= {"type", "text", "weight"}


def is_medium(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return isinstance(kind, str) and kind.removeprefix("input_").removesuffix("_url") in _MEDIA


def text_parts(*texts: str) -> list[Fields]:
    return [{"type": "text", "text": text} for text in texts]


def shown(value: Any) -> str:
    return shorten(json_text(value), 60)
