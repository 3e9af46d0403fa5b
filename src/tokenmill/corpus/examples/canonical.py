"""An example as one JSON object, which stands in a shard where a document would. Whatever form its row had, it is:

    {"chat": [message, ...], "first_learned": 2}     the number only if the assistant speaks in a prompt
    {"prompt": text, "completion": text}
    {"prompt": ..., "chosen": ..., "rejected": ...}  lists of messages, or texts, which need no prompt
    {"text": text, "pair": text}, {"text": text, "target": text}, {"text": text}

The first three may have "tools" and "chat_template_kwargs", and texts among them a "system". Any may have a "label".
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic_core import from_json, to_json

from tokenmill.core.late_imports import pc
from tokenmill.corpus.examples.messages import first_role, is_learned, read_messages, read_system, read_tools
from tokenmill.corpus.examples.values import (
    BadExample,
    LeftOut,
    Message,
    as_text,
    has_parts,
    listed,
    parsed,
    shown,
    unwrapped,
)
from tokenmill.corpus.formats import json_types

Example = dict[str, Any]  # its parts by name, which hold the user's JSON

ANSWERS = ("chosen", "rejected")
_MAIN_ROLES = ("chat", "chosen", "prompt", "text")
_STRUCTURE = frozenset({"role", "type", "id", "tool_call_id", "name", "label", "label_name"})  # keys that say nothing
_SAFE_DEPTH = 150  # the parser takes 200 levels
_TOO_DEEP = "it is nested too deeply"
_LARGEST_LABEL = 2**63 - 1


class MadeExamples(NamedTuple):
    texts: pa.Array  # of a row that gives no example, its columns as they were
    dropped: dict[str, list[int]]  # the positions for each reason
    causes: dict[int, str]  # for those that are malformed


class ExampleTexts(NamedTuple):
    """What cleaning and the splits see of examples. None of them has the system message or the tools' schemas."""

    text: pa.Array  # all that the turns say
    input: pa.Array
    answer: pa.Array  # with the label

    @property
    def identity(self) -> pa.Array:
        """Equal for exact copies."""
        return pc.binary_join_element_wise(self.input, self.answer, "\0")


def make_examples(columns: Mapping[str, Sequence[Any]], label_names: Sequence[str] = ()) -> MadeExamples:
    """`columns` has the values of each role. `label_names` are the classes of a label that the source has numbered."""
    main = next(role for role in _MAIN_ROLES if role in columns)
    others = {role: values for role, values in columns.items() if role != main and values.count(None) < len(values)}
    texts: list[bytes | str | None] = []
    dropped: dict[str, list[int]] = {}
    causes = {}
    for position, value in enumerate(columns[main]):
        row = {main: value}
        for role, values in others.items():
            if values[position] is not None:
                row[role] = values[position]
        try:
            if value is None:
                raise LeftOut("null")
            example = _MAKERS[main](row) if main != "text" else _texts(row, columns)
            texts.append(_written(example | _label(row["label"], label_names) if "label" in row else example))
            continue
        except LeftOut as error:
            reason = str(error)
        except (BadExample, RecursionError) as error:
            reason, causes[position] = "malformed", str(error) if isinstance(error, BadExample) else _TOO_DEEP
        dropped.setdefault(reason, []).append(position)
        texts.append(json_types.to_json(row))
    return MadeExamples(pa.array(texts, pa.string()), dropped, causes)


def parse_example(text: bytes) -> Example:
    return from_json(text, cache_strings="keys")  # three times as fast as `json`


def example_texts(examples: pa.Array) -> ExampleTexts:
    rows = [_texts_of(parse_example(text)) for text in examples.cast(pa.binary()).to_pylist()]
    return ExampleTexts(*(pa.array([row[column] for row in rows], pa.string()) for column in range(3)))


def map_texts(examples: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """The examples with every text in them changed. `change` is given all those texts at once."""
    rows = [parse_example(text) for text in examples.cast(pa.binary()).to_pylist()]
    places = [place for row in rows for place in _places_of_texts(row, False)]
    changed = change(pa.array([holder[key] for holder, key in places], pa.string()))
    for (holder, key), text in zip(places, changed.to_pylist(), strict=True):
        holder[key] = text
    return pa.array(map(to_json, rows), pa.string())


def shared_start(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """How much of two texts, or of two chats, is their prompt. As in TRL, an answer keeps the space before it."""
    length = next((at for at, pair in enumerate(zip(chosen, rejected, strict=False)) if pair[0] != pair[1]), None)
    if length is None:
        return max(min(len(chosen), len(rejected)) - 1, 0)
    return length - 1 if length and chosen[length - 1] == " " else length


def _written(example: Example) -> bytes:
    try:
        text = to_json(example, fallback=str)
        if text.count(b"{") + text.count(b"[") > _SAFE_DEPTH:
            parse_example(text)
    except ValueError:
        raise BadExample(_TOO_DEEP) from None
    return text


def _chat(row: Example) -> Example:
    chat = row["chat"]
    is_alpaca = any(row.get(role) is not None for role in ("output", "response"))
    if is_alpaca and not first_role(unwrapped(chat)):
        chat = _alpaca_messages(row)
    elif isinstance(chat, str):
        if chat.strip() in ("", "null"):
            raise LeftOut("null")
        if not chat.lstrip().startswith(("[", "{")):
            raise BadExample(
                f'its chat is the text {shown(chat)}: not a list of messages, nor an instruction with an "output"'
            )
        chat = parsed(chat, "its chat")
    if not (messages := read_messages(chat)):
        raise BadExample("it has no messages")
    return {"chat": messages} if len(row) == 1 else {"chat": _with_system(messages, row)} | _for_template(row)


def _completion(row: Example) -> Example:
    prompt, completion = _parts_of(row, ("prompt", "completion"))
    if isinstance(prompt, str) and isinstance(completion, str):
        if not completion:
            raise LeftOut("nothing_to_learn")
        return {"prompt": prompt, "completion": completion} | _beside_texts(row)
    prompt = _with_system(read_messages(prompt, "user"), row)
    example: Example = {"chat": prompt + read_messages(completion, "assistant")}
    if any(message["role"] == "assistant" for message in prompt):
        example["first_learned"] = len(prompt)
    return example | _for_template(row)


def _preference(row: Example) -> Example:
    has_prompt = row.get("prompt") not in (None, [])
    *prompts, chosen, rejected = given = _parts_of(row, ("prompt",) * has_prompt + ANSWERS)
    if chosen == rejected:
        raise LeftOut("same_answers")
    if all(isinstance(part, str) for part in given):
        return dict(zip(("prompt",) * has_prompt + ANSWERS, given, strict=True)) | _beside_texts(row)
    prompt = read_messages(prompts[0], "user") if prompts else []
    chosen, rejected = read_messages(chosen, "assistant"), read_messages(rejected, "assistant")
    if chosen == rejected:
        raise LeftOut("same_answers")
    shared = chosen[: shared_start(chosen, rejected)]
    if all(message in shared for message in prompt):  # the answers are whole chats
        prompt, chosen, rejected = shared, chosen[len(shared) :], rejected[len(shared) :]
    if not prompt:
        raise BadExample("its two answers do not begin with the same prompt. Name the prompt's column with --prompt")
    for role, answer in zip(ANSWERS, (chosen, rejected), strict=True):
        if not answer or answer[0]["role"] != "assistant":
            raise BadExample(f"its {role} answer does not go on from the prompt with a turn of the assistant")
        parts = [part for message in answer if has_parts(message.get("content")) for part in message["content"]]
        if not all(map(is_learned, [message for message in answer if message["role"] == "assistant"] + parts)):
            raise BadExample(f"its {role} answer opts out of the loss, for which a preference pair has no place")
    return {"prompt": _with_system(prompt, row), "chosen": chosen, "rejected": rejected} | _for_template(row)


def _texts(row: Example, roles: Mapping[str, Any]) -> Example:
    example = {role: _text(row, role) for role in ("text", "pair", "target") if role in roles}
    if not example["text"] or example.get("target") == "":
        raise LeftOut("empty")
    return example


_MAKERS = {"chat": _chat, "prompt": _completion, "chosen": _preference}


def _text(row: Example, role: str) -> str:
    if (value := row.get(role)) is None:
        raise LeftOut("null")
    if isinstance(value, list | dict):
        raise BadExample(f"its {role} is {shown(value)}, not a text")
    return as_text(value)


def _parts_of(row: Example, roles: Sequence[str]) -> list[Any]:
    """Each is a text or messages. A CSV file has its messages as JSON in a text."""
    parts = [row[role] if isinstance(row.get(role), list | dict) else _text(row, role) for role in roles]
    held = [unwrapped(part) for part in parts]
    firsts = [first_role(value) for value in held]
    # After a plain prompt, a whole chat in JSON is the text that the model is to write.
    if roles[-1] == "completion" and not firsts[0] and firsts[1] != "assistant":
        return parts
    return [value if role else part for value, part, role in zip(held, parts, firsts, strict=True)]


def _alpaca_messages(row: Example) -> list[Message]:
    history = listed(row.get("history"), "its history")
    if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise BadExample("its history is not a list of [question, answer] pairs")
    question = "\n\n".join(
        as_text(row[role]) for role in ("chat", "input", "context") if row.get(role) not in (None, "")
    )
    answers = [as_text(row[role]) for role in ("output", "response") if row.get(role) is not None]
    return [
        {"role": role, "content": text}
        for turn in [*history, (question, next(filter(None, answers), ""))]
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _with_system(messages: list[Message], row: Example) -> list[Message]:
    system = read_system(row.get("system"))
    return messages if not system or _said(system[0]) in map(_said, messages[:1]) else system + messages


def _beside_texts(row: Example) -> Example:
    """Texts need these only if they go through a template."""
    system = read_system(row.get("system"))
    return ({"system": system} if system else {}) | _for_template(row)


def _for_template(row: Example) -> Example:
    variables = row.get("chat_template_kwargs") or {}
    if isinstance(variables, str):
        variables = parsed(variables, "its chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadExample(f"its chat_template_kwargs are {shown(variables)}, not an object")
    variables = {name: value for name, value in variables.items() if value is not None}
    tools = read_tools(variables.pop("tools", None) or row.get("tools"))
    return ({"tools": tools} if tools else {}) | ({"chat_template_kwargs": variables} if variables else {})


def _label(value: Any, names: Sequence[str]) -> Example:
    if value is None or value == "" or (isinstance(value, float) and math.isnan(value)):
        return {}
    if isinstance(value, list | dict) or (isinstance(value, int) and abs(value) > _LARGEST_LABEL):
        raise BadExample(f"its label is {shown(value)}, not one class or one number. Use --keep for such a column")
    if not names:
        return {"label": value}
    return (
        {"label": value, "label_name": names[value]} if type(value) is int and 0 <= value < len(names) else {}
    )  # -1 is no class


def _texts_of(example: Example) -> tuple[str, str, str]:
    """Its text, its input and its answer."""
    turns = [turn for turn in _turns(example) if turn[1]]
    asked = [text for role, text in turns if role == "user"]
    answered = [text for role, text in turns if role in ("assistant", "tool")]
    said = [text for role, text in turns if role in ("user", "assistant", "tool")]
    if "label" in example:
        answered.append(as_text(example.get("label_name", example["label"])))
    # Without a user, the system message is all that was asked. Without either, each text stands for itself.
    asked = asked or [text for role, text in turns if role in ("system", "developer")] or said
    return "\n".join(said), "\n".join(asked), "\n".join(answered)


def _turns(example: Example) -> list[tuple[str, str]]:
    if "chat" in example:
        return [(message["role"], _said(message)) for message in example["chat"]]
    if isinstance(example.get("chosen"), list):
        return [(message["role"], _said(message)) for role in ("prompt", *ANSWERS) for message in example[role]]
    if "chosen" in example and "prompt" not in example:
        # Answers often begin alike, so only whole lines of what they share are taken as the question.
        shared = commonprefix([example[role] for role in ANSWERS])
        prompt = shared.rpartition("\n")[0] or shared
        example = {"prompt": prompt} | {role: example[role][len(prompt) :] for role in ANSWERS}
    asked = [("user", example[role]) for role in ("prompt", "text", "pair") if role in example]
    return asked + [("assistant", example[role]) for role in ("completion", "target", *ANSWERS) if role in example]


def _said(message: Message) -> str:
    """The same, whichever form the message came in."""
    content = message.get("content", "")
    if len(message) == 2 and isinstance(content, str) and message["role"] != "tool":
        return content
    if has_parts(content):
        content = "".join(part["text"] if part["type"] == "text" else _plain_json(part) for part in content)
    functions = [call["function"] for call in message.get("tool_calls", ())]
    texts = [
        message.get("reasoning_content"),
        _plain_json(content) if message["role"] == "tool" else content,
        *(f"{function['name']} {_plain_json(function['arguments'])}" for function in functions),
    ]
    return "\n".join(filter(None, texts))


def _plain_json(value: Any) -> str:
    value = unwrapped(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _places_of_texts(holder: Any, is_data: bool) -> Iterator[tuple[Any, Any]]:
    """Each as what holds it, and its key there. In a call's arguments or a result, a key like "name" is data."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, str) and (is_data or key not in _STRUCTURE):
            yield holder, key
        elif isinstance(value, list | dict):
            yield from _places_of_texts(
                value, is_data or key == "arguments" or (key == "content" and not has_parts(value))
            )
