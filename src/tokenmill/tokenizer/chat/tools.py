"""Tool calls and tool schemas, from any common form to OpenAI's, which chat templates read."""

from typing import Any

from tokenmill.tokenizer.chat.values import (
    BadExample,
    Tools,
    listed,
    parsed,
    shown,
    take,
    unwrapped,
    without_nulls,
)


def read_calls(value: Any, what: str) -> list[dict[str, Any]]:
    return [_call(unwrapped(call), what) for call in listed(value, f"the tool call of {what}")]


def _call(given: Any, what: str) -> dict[str, Any]:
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


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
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
