"""Messages, from any common form to the one that chat templates read.

That form is OpenAI's. The roles are system, developer, user, assistant and tool. A content is a text or a list of
parts, or any JSON for a tool's result. Reasoning is under `reasoning_content`, and calls are under `tool_calls`. A
message or a part that is not to be learned has `"weight": 0`. Other keys stay as they are, for the template.
"""

import re
from typing import Any

from tokenmill.corpus.examples.values import (
    REASONING_KEYS,
    BadExample,
    Fields,
    Message,
    Tools,
    is_bookkeeping,
    is_medium,
    listed,
    parsed,
    shown,
    strings_in,
    take,
    text_parts,
    unwrapped,
    without_nulls,
)

_CALLS = ("function_call", "tool_call", "tool_use", "functionCall", "toolUse")  # as a role, or as a part's type
_RESULTS = ("tool_result", "function_call_output", "function_response", "functionResponse", "toolResult")
_TEXTS = ("text", "input_text", "output_text", "refusal")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALLS), "assistant"),
    **dict.fromkeys(("ipython", "observation", "function", "tool_response", *_RESULTS), "tool"),
}
_LEARNS = re.compile(
    r"(is|do|use|has|should|compute|calculate|step)?(weight|train(ing|able|on)?|learn(able)?|loss(weight|mask|scale)?)"
)
_DOES_NOT_LEARN = re.compile(r"(is)?masked|(no|skip|ignore|mask)(loss|train(ing)?)")
_SPEAKS_OF_LOSS = re.compile(r"(?<!g)loss|weight|(?<!s)train|istrain|mask|learn|supervis|ignore|^labels?$")
_SWITCHES = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


def read_messages(value: Any, role_of_text: str | None = None) -> list[Message]:
    """`value` is a list of messages, or one. A bare text is a message too, if it has a role to take."""
    if isinstance(value, str) and role_of_text:
        return [{"role": role_of_text, "content": value}]
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        raise BadExample(f"its chat is {shown(value)}, not a list of messages")
    messages: list[Message] = []
    for number, given in enumerate(value, 1):
        if (
            type(given) is dict
            and len(given) == 2
            and type(given.get("content")) is str
            and given.get("role") in ("user", "assistant", "system")
        ):
            messages.append(given)
            continue
        for message in _messages(given, f"message {number}"):
            if messages and _goes_on(messages[-1], message):
                message = _one_turn(messages.pop(), message, f"message {number}")
            messages.append(message)
    return messages


def read_system(value: Any) -> list[Message]:
    """From a column beside the chat: a text, a list of blocks, or a message."""
    held = unwrapped(value)
    items = held if isinstance(held, list) else [held]
    if not any(text.strip() for text in strings_in(held if held == [] else value)):
        return []
    if first_role(held) or (isinstance(held, dict) and held.keys() == {"parts"}):
        return read_messages({"role": "system"} | held if "parts" in held else held)
    return _messages({"role": "system", "content": items if _holds_parts(items) else value}, "its system message")


def first_role(value: Any) -> str | None:
    """Of a message, or of a list of them. None for anything else."""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict) or first.keys().isdisjoint(("content", "value", "parts", "tool_calls")):
        return None
    name = first.get("role", first.get("from"))
    return _ROLES.get(name.lower(), name) if isinstance(name, str) else None


def is_learned(fields: Fields) -> bool:
    """Of a message, or a part."""
    return fields.get("weight") != 0


def _messages(given: Any, what: str) -> list[Message]:
    """Usually one. Anthropic's form has the tools' results inside a user's message."""
    if not isinstance(given := unwrapped(given), dict):
        raise BadExample(f"{what} is {shown(given)}, not an object with a role and a content")
    fields = without_nulls(given)
    name = take(fields, "role", "from")
    if name is None and fields.get("type") in (*_CALLS, *_RESULTS):  # an item of OpenAI's Responses
        fields, name = {"content": [fields]}, "assistant" if fields["type"] in _CALLS else "tool"
    if not isinstance(name, str):
        raise BadExample(f'{what} has no role. It needs "role" and "content", or "from" and "value"')
    if (role := _ROLES.get(name := name.strip().lower())) is None:
        raise BadExample(f"{what} has the unknown role {shown(name)}. Roles: system, user, assistant, tool")
    weight = _take_weight(fields, what)
    content = take(fields, "content", "value", "parts", "text", "refusal")
    calls = read_calls(take(fields, "tool_calls", "function_call"), what)
    thoughts = list(dict.fromkeys(_thought(fields.pop(key), what) for key in REASONING_KEYS if key in fields))
    results: list[Message] = []
    if name in _CALLS and not _holds_parts(content):
        calls, content = calls + read_calls(content, what), None
    elif _holds_parts(content) or (role != "tool" and isinstance(content, list | dict)):
        content = _read_parts(content if isinstance(content, list) else [content], what, calls, thoughts, results)
    elif not isinstance(content, str | None) and role != "tool":
        raise BadExample(f"the content of {what} is {shown(content)}, not a text or a list of parts")
    if (calls or any(thoughts)) and role != "assistant":
        raise BadExample(f"{what} has a tool call or reasoning, but its role is {role}, not assistant")
    if results and not (content or calls or thoughts):
        return [fields | result | weight for result in results]
    if content is None and not calls and not thoughts and "function_calls" not in fields:
        raise BadExample(f"{what} has no content")
    message = {"role": role} | ({} if content is None else {"content": content}) | fields | weight
    message |= {"reasoning_content": "\n\n".join(filter(None, thoughts))} if thoughts else {}
    message |= {"tool_calls": calls} if calls else {}
    if results and role == "assistant":
        raise BadExample(f"{what} has a tool's result inside the assistant's turn. Make it a message of its own")
    return [*(result | weight for result in results), message]


def _read_parts(
    given: list[Any], what: str, calls: list[Fields], thoughts: list[str], results: list[Message]
) -> list[Fields] | str | None:
    """The content. Parts that are no content go to the three lists."""
    parts = []
    for item in given or text_parts(""):
        part = text_parts(item)[0] if isinstance(item, str) else without_nulls(item) if isinstance(item, dict) else {}
        weight = _take_weight(part, f"a part of {what}")
        kind = _kind(part)
        if kind in _TEXTS and isinstance(text := take(part, "text", "value", "content", "refusal"), str):
            if part.pop("thought", False) is not True:  # as Gemini marks reasoning
                if key := next((key for key in part if not is_bookkeeping(key) and any(strings_in(part[key]))), None):
                    raise BadExample(f"a text part of {what} has more text under the unknown key {shown(key)}")
                parts.append(text_parts(text)[0] | weight)
                continue
            kind, part = "thinking", {"thinking": text}
        if weight:
            raise BadExample(f"a part of {what} opts out of the loss, which only a text or a whole message can do")
        if kind in REASONING_KEYS:
            thoughts.append(_thought(take(part, "thinking", "reasoning", "text", "value", "content"), what))
        elif kind in _CALLS:
            calls += read_calls(part if "name" in part or "function" in part else take(part, kind, "value"), what)
        elif kind in _RESULTS:
            results.append(_result(part[kind] if isinstance(part.get(kind), dict) else part, what))
        elif is_medium(part):
            parts.append(part)
        else:
            raise BadExample(f"{what} has the part {shown(item)}, which is no text, reasoning, tool call or result")
    return parts or None


def _result(fields: Fields, what: str) -> Message:
    fields = {key: value for key, value in fields.items() if key != "type"}
    call_id = take(fields, "tool_use_id", "tool_call_id", "call_id", "toolUseId", "id")
    content = take(fields, "content", "output", "response", "value")
    given = fields | {"role": "tool", "content": "" if content is None else content, "tool_call_id": call_id}
    return _messages(given, what)[0]


def _kind(part: Fields) -> Any:
    """Gemini and Bedrock give a part no type. Its key says what it is."""
    return part.get("type") or next((key for key in ("text", *_CALLS, *_RESULTS) if key in part), None)


def _holds_parts(content: Any) -> bool:
    """As opposed to a list of a tool's own, like search results that have a "text" among their fields."""
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(part, dict) and _is_part(without_nulls(part)) for part in content)
    )


def _is_part(part: Fields) -> bool:
    if "type" not in part:
        return len(part) == 1 and _kind(part) is not None
    is_text = part["type"] in _TEXTS and any(isinstance(part.get(key), str) for key in ("text", "value", "content"))
    is_text &= all(key in ("text", "value", "content") or is_bookkeeping(key) for key in part)
    return is_text or part["type"] in (*_CALLS, *_RESULTS) or is_medium(part)


def _thought(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadExample(f"the reasoning of {what} is {shown(value)}, not a text")
    return value


def _take_weight(fields: Fields, what: str) -> dict[str, int]:
    """Remove the keys about the loss. Gives what stands for them: nothing, or a weight of 0."""
    learns = True
    for key in [key for key in fields if _SPEAKS_OF_LOSS.search(key.lower())]:
        value, word = fields.pop(key), re.sub("[_ -]", "", key.lower())
        if not (_LEARNS.fullmatch(word) or _DOES_NOT_LEARN.fullmatch(word)):
            raise BadExample(
                f"{what} has the key {shown(key)}, which seems to be about the loss, and is not understood. "
                'To leave a message out of the loss, give it "weight": 0'
            )
        if (switch := _SWITCHES.get(str(value).lower())) is None:
            raise BadExample(f"{what} has a {key} other than 0 or 1. A message is either learned or not")
        learns &= switch == bool(_LEARNS.fullmatch(word))
    return {} if learns else {"weight": 0}


def _goes_on(turn: Message, message: Message) -> bool:
    """Whether the two are one turn: calls after a text or after other calls, or anything after bare reasoning."""
    if not turn["role"] == message["role"] == "assistant":
        return False
    if "reasoning_content" in turn and not turn.get("content") and "tool_calls" not in turn:
        return True
    return "tool_calls" in message and not message.get("content")


def _one_turn(first: Message, second: Message, what: str) -> Message:
    if is_learned(first) != is_learned(second):
        raise BadExample(f"{what} is one turn with the message before it, and only one of the two opts out of the loss")
    turn = first | {key: value for key, value in second.items() if value or key not in first}
    if calls := first.get("tool_calls", []) + second.get("tool_calls", []):
        turn["tool_calls"] = calls
    if first.get("reasoning_content") and second.get("reasoning_content"):
        turn["reasoning_content"] = f"{first['reasoning_content']}\n\n{second['reasoning_content']}"
    return turn


# Tool calls and tool schemas, from any common form to OpenAI's, which chat templates read.


def read_calls(value: Any, what: str) -> list[Fields]:
    return [_call(unwrapped(call), what) for call in listed(value, f"the tool call of {what}")]


def _call(given: Any, what: str) -> Fields:
    call = without_nulls(given) if isinstance(given, dict) else {}
    if isinstance(inner := unwrapped(call.get("function")), dict):
        function = without_nulls(inner)
    else:
        function, call = call, {}
        if (call_id := take(function, "call_id", "toolUseId", "id")) is not None:
            call["id"] = call_id
        function.pop("type", None)
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise BadExample(f"a tool call of {what} has no name")
    arguments = take(function, "arguments", "parameters", "args", "input")
    while isinstance(arguments, str) and arguments.lstrip().startswith('"'):  # JSON text of JSON text
        arguments = parsed(arguments, f"the argument of the call in {what}")
    function["arguments"] = {} if arguments in (None, "") else arguments
    return call | {"type": call.get("type", "function"), "function": function}


def read_tools(value: Any) -> Tools:
    tools = []
    for tool in map(unwrapped, listed(value, "its column of tools")):
        if not isinstance(tool, dict):
            raise BadExample(
                f"its tools are {shown(value)}, not a list of JSON schemas. To do without, leave them out with --query"
            )
        declared = tool.get("functionDeclarations") or tool.get("function_declarations")  # Gemini groups them
        tools += (read_tools(declared) or []) if declared else [_tool(without_nulls(tool))]
    return tools or None  # some templates announce tools even for an empty list


def _tool(tool: Fields) -> Fields:
    if isinstance(function := unwrapped(tool.get("function")), dict):
        function = without_nulls(function)
    elif "name" in tool:
        tool, function = {"type": "function"}, {key: value for key, value in tool.items() if key != "type"}
    else:  # one that is built into a model, like {"type": "code_interpreter"}
        return tool
    if "parameters" not in function and "input_schema" in function:
        function["parameters"] = function.pop("input_schema")
    if "parameters" in function:
        function["parameters"] = unwrapped(function["parameters"])
    return tool | {"function": function}
