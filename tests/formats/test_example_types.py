import json

import pytest
from datasets import Dataset

from tests.selection.selecting import jsonl, select, write
from tests.versions import needs
from tokenmill.corpus.formats.arrays import python_values


def chat(arguments, question="Go."):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "Done."},
    ]


def tool(**properties):
    return {
        "type": "function",
        "function": {"name": "find", "parameters": {"type": "object", "properties": properties}},
    }


ROWS = [
    {"messages": chat({"id": 7, "near": None}), "tools": [tool(id={"type": "integer"})], "score": 1},
    {"messages": chat({"size": 1, "id": "top"}, [{"type": "text", "text": "Look."}]), "tools": [tool()], "score": 2},
    {"messages": chat({"size": 1.0, "id": [{}]}), "chat_template_kwargs": {"enable_thinking": False}, "score": 0.5},
    {"messages": chat('{"id": 7}', '["a text"]'), "chat_template_kwargs": {"effort": "low"}, "score": 1},
    {"messages": chat({}), "score": 1},
]


@pytest.fixture(params=["a.jsonl", pytest.param("a.parquet", marks=needs("datasets", "4.7", "it has no Json type"))])
def path(request, tmp_path):
    path = tmp_path / request.param
    if path.suffix == ".jsonl":
        return write(path, jsonl(ROWS))
    columns = {name: [row.get(name) for row in ROWS] for name in ("messages", "tools", "chat_template_kwargs", "score")}
    Dataset.from_dict(columns, on_mixed_types="use_json").to_parquet(path)
    return path


@pytest.mark.parametrize(
    "query",
    [
        "select * from source where score > 0 and messages[1].content <> 'Stop.'",
        "select list_filter(messages, lambda m: m.role <> 'system') as messages, * exclude messages from source",
    ],
)
def test_a_query_leaves_a_chat_as_it_was(path, query):
    assert select(path, chat="messages", query=query).texts() == select(path, chat="messages").texts()


def test_a_kept_chat_is_as_it_was(tmp_path):
    kept = select(write(tmp_path / "a.jsonl", jsonl(ROWS)), chat="messages", keep="messages").table()["messages"]
    assert json.dumps(python_values(kept)) == json.dumps([row["messages"] for row in ROWS])
