"""Every common form of a row gives the same example."""

import json

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.chats import WEATHER, assistant, example_of, learned, parts, rendered, system, user
from tokenmill.corpus.examples.canonical import example_texts, map_texts
from tokenmill.corpus.examples.values import BadExample, LeftOut

ARGUMENTS = {"city": "Oslo", "days": 2}
CALL = {"name": "weather", "arguments": ARGUMENTS}
OPENAI = [
    system("Be brief."),
    user("Rain?"),
    assistant("I will look.", tool_calls=[{"type": "function", "function": CALL}]),
    {"role": "tool", "content": "None today"},
    assistant("No."),
]


def with_call(*messages):
    return {"chat": [*OPENAI[:2], *messages, *OPENAI[3:]]}


def valued(role, **kinds):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in kinds.items()]}


FORMS = {
    "developer": {"chat": [{"role": "developer", "content": "Be brief."}, *OPENAI[1:]]},
    "ipython": {"chat": [*OPENAI[:3], {"role": "ipython", "content": "None today"}, OPENAI[4]]},
    "in a string": {"chat": json.dumps(OPENAI), "tools": json.dumps([WEATHER])},
    "bare tool": {"chat": OPENAI, "tools": [WEATHER["function"]]},
    "system twice": {"chat": OPENAI, "system": "Be brief."},
    "bookkeeping": {"chat": [message | {"id": "m1", "created_at": "noon", "refusal": None} for message in OPENAI]},
    "parameters": with_call(assistant("I will look.", tool_calls=[{"name": "weather", "parameters": ARGUMENTS}])),
    "args": with_call(assistant("I will look.", function_call={"name": "weather", "args": json.dumps(ARGUMENTS)})),
    "encoded twice": with_call(
        assistant("I will look.", tool_calls=[{"function": CALL | {"arguments": json.dumps(json.dumps(ARGUMENTS))}}])
    ),
    "text, then call": with_call(assistant("I will look."), assistant(None, tool_calls=[CALL])),
    "ShareGPT": {
        "system": "Be brief.",
        "chat": [
            {"from": " Human ", "value": "Rain?"},
            {"from": "gpt", "value": "I will look."},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "None today"},
            {"from": "gpt", "value": "No."},
        ],
    },
    "LLaMA-Factory": {
        "chat": [
            valued("system", text="Be brief.") | {"loss_weight": 0.0},
            valued("user", text="Rain?") | {"loss_weight": 0.0},
            valued("assistant", text="I will look.", tool_call=json.dumps(CALL)) | {"loss_weight": 1.0},
            valued("tool", text="None today") | {"loss_weight": 0.0},
            valued("assistant", text="No."),
        ]
    },
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "chat": [
            user([{"type": "text", "content": "Rain?"}]),
            assistant([*parts("I will look."), {"type": "tool_use", "id": "t", "name": "weather", "input": ARGUMENTS}]),
            user([{"type": "tool_result", "tool_use_id": "t", "content": parts("None today")}]),
            assistant(parts("No.")),
        ],
        "tools": [
            {
                "name": "weather",
                "description": "The weather in a city.",
                "input_schema": WEATHER["function"]["parameters"],
            }
        ],
    },
    "Responses": {
        "chat": [
            OPENAI[0],
            user([{"type": "input_text", "text": "Rain?"}]),
            assistant([{"type": "output_text", "text": "I will look.", "annotations": []}]) | {"type": "message"},
            {"type": "function_call", "call_id": "t", "name": "weather", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "t", "output": "None today"},
            OPENAI[4],
        ]
    },
    "Gemini": {
        "system": {"parts": [{"text": "Be brief."}]},
        "chat": [
            {"role": "user", "parts": [{"text": "Rain?"}]},
            {
                "role": "model",
                "parts": [{"text": "I will look."}, {"functionCall": {"name": "weather", "args": ARGUMENTS}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": "None today"}}]},
            {"role": "model", "parts": [{"text": "No."}]},
        ],
        "tools": [{"functionDeclarations": [WEATHER["function"]]}],
    },
}


def texts_of(**row):
    return [column[0].as_py() for column in example_texts(pa.array([json.dumps(example_of(**row))]))]


@pytest.mark.parametrize("form", FORMS)
def test_a_chat_is_the_same_in_every_form(form):
    row = {"tools": [WEATHER]} | FORMS[form]
    assert texts_of(**row) == texts_of(chat=OPENAI)
    assert rendered("qwen2_5", row.pop("chat"), **row) == rendered("qwen2_5", OPENAI, tools=[WEATHER])


def test_alpaca_and_prompts_become_the_same_chat():
    expected = {"chat": [system("s"), user("[1]\n\ni"), assistant("a")]}
    assert example_of(chat="[1]", input="i", output="a", system="s") == expected
    assert example_of(prompt=[user("[1]\n\ni")], completion=assistant("a"), system="s") == expected
    assert example_of(prompt=json.dumps(expected["chat"][:2]), completion="a") == expected
    assert example_of(chat="q", input="", output="a", history=[["h", "b"]]) == {
        "chat": [user("h"), assistant("b"), user("q"), assistant("a")]
    }


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"chat": OPENAI, "tools": [WEATHER]},
            ["Rain?", 'I will look.\nweather {"city": "Oslo", "days": 2}\nNone today\nNo.'],
        ),
        ({"prompt": "q", "completion": "a"}, ["q", "a"]),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, ["q", "a\nb"]),
        ({"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}, ["q", "a\nb"]),
        ({"text": "t", "target": "u"}, ["t", "u"]),
    ],
)
def test_an_example_has_a_text_an_input_and_an_answer(row, expected):
    assert texts_of(**row) == ["\n".join(expected), *expected]


def test_a_label_is_an_answer_but_no_text():
    assert texts_of(text="t", pair="p", label="good") == ["t\np", "t\np", "good"]


def test_answers_that_begin_alike_do_not_change_the_input():
    assert texts_of(chosen="Q: x\nA: I do", rejected="Q: x\nA: I did")[1] == "Q: x"


def test_changing_the_texts_leaves_the_structure():
    call = {"id": "c", "function": {"name": "f", "arguments": {"name": "ann"}}}
    example = example_of(chat=[system("s"), user(parts("q")), assistant("a", tool_calls=[call])], label="x")
    changed = json.loads(map_texts(pa.array([json.dumps(example)]), pc.utf8_upper)[0].as_py())
    call["function"]["arguments"]["name"] = "ANN"
    assert changed == example_of(chat=[system("S"), user(parts("Q")), assistant("A", tool_calls=[call])], label="x")


@pytest.mark.parametrize(
    "flag",
    [
        *({key: 0} for key in ("weight", "loss_weight", "loss_mask", "loss_scale", "step_loss_mask", "lossWeight")),
        *({key: False} for key in ("train", "training", "trainable", "loss", "learn", "is_trainable", "compute_loss")),
        *({key: True} for key in ("masked", "no_loss", "ignore_loss")),
        {"loss_weight": 0.0},
        {"train": "false"},
        {"weight": 1, "train": False},
    ],
)
def test_a_message_or_a_part_opts_out_of_the_loss(flag):
    chat = [user("q"), assistant("A", **flag), user("r"), assistant("B")]
    assert learned("smollm2", chat) == ["B<|im_end|>"]
    partly = assistant([parts("A A ")[0], parts("A")[0] | flag, *parts(" A")])
    for name in ("smollm2", "qwen2_5_vl"):
        assert learned(name, [user("A"), partly]) == ["A A ", " A<|im_end|>"]
    assert "secret" not in "".join(learned("smollm2", [user("secret") | flag, assistant("B")], "all"))


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (assistant("a", mask=True), 'key "mask", which seems to be about the loss'),
        (assistant("a", train_detail=[{"begin_offset": 0}]), "seems to be about the loss"),
        (assistant([parts("a")[0] | {"sample_weights": 1}]), "a part of message 2 .* about the loss"),
        (assistant("a", loss_mask=[0, 1]), "loss_mask other than 0 or 1"),
        (assistant([{"type": "tool_use", "name": "f", "train": False}]), "only a text or a whole message"),
        (assistant([{"type": "document", "source": {"data": "x"}}]), "no text, reasoning, tool call or result"),
        (assistant([{"type": "text", "body": "x"}]), "no text, reasoning, tool call or result"),
        (assistant([parts("a")[0] | {"note": "x"}]), 'unknown key "note"'),
        (assistant("", tool_calls='{"name": "f", "args": ' + "[" * 220 + "]" * 220 + "}"), "nested too deeply"),
        (user("q") | {"tool_calls": [CALL]}, "its role is user"),
        (assistant("", tool_calls=[{"arguments": {}}]), "has no name"),
    ],
)
def test_what_is_not_understood_makes_a_bad_row(message, cause):
    with pytest.raises(BadExample, match=cause):
        example_of(chat=[user("q"), message])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"chat": None}, "null"),
        ({"prompt": "q", "completion": None}, "null"),
        ({"prompt": "q", "completion": ""}, "nothing_to_learn"),
        ({"text": "t", "target": ""}, "empty"),
        ({"prompt": "q", "chosen": "a", "rejected": None}, "null"),
        ({"prompt": "q", "chosen": [assistant("a")], "rejected": {"from": "gpt", "value": "a"}}, "same_answers"),
    ],
)
def test_a_row_of_no_use_is_counted(row, reason):
    with pytest.raises(LeftOut, match=reason):
        example_of(**row)
