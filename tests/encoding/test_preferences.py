"""Preference pairs get the ids of TRL's DPOTrainer."""

import json
from functools import partial
from types import SimpleNamespace

import datasets
import pytest

import tokenmill
from tests.chats import WEATHER, assistant, calling, chat_tokenizer, source_of, system, user, write_rows
from tests.texts import sample_texts
from tokenmill import TokenmillError
from tokenmill.tokens.dataset.layout import PREFERENCE_COLUMNS, read_info

pytestmark = pytest.mark.filterwarnings("ignore:The model learns to end its turn")

TRIPLES = [(text[:40], text[40:90], text[40:45] + text[100:150]) for text in sample_texts()[::30] if len(text) > 150]
TRIPLES += [("of th", "e end", "is"), ("The sky is", " blue.", " green.</s>"), ("Say nothing.", "", "No")]


def tokenized(tmp_path, rows, tokenizer, **options):
    source = write_rows(tmp_path / "rows.jsonl", rows)
    result = tokenmill.tokenize(source, tokenizer, tmp_path / "out", chosen="chosen", rejected="rejected", **options)
    return result, datasets.load_from_disk(result.dataset)["train"].to_dict()


def by_trl(tmp_path, rows, tokenizer):
    from trl import DPOConfig, DPOTrainer

    settings = DPOConfig(tmp_path, max_length=None, use_cpu=True)
    # A generator hands TRL each row as it is, where a table would give all rows the same keys.
    trainer, rows = SimpleNamespace(_tokenizer=tokenizer), datasets.IterableDataset.from_generator(partial(iter, rows))
    prepared = list(DPOTrainer._prepare_dataset(trainer, rows, tokenizer, settings, "train"))
    return {column: [row[column] for row in prepared] for column in PREFERENCE_COLUMNS}


def pairs(make):
    return [dict(zip(("chosen", "rejected", "prompt"), make(*triple), strict=False)) for triple in TRIPLES]


def as_messages(q, a, b):
    return [assistant(a)], [assistant(b)], [system("s"), user(q)]


@pytest.mark.parametrize(
    ("template", "make"),
    [
        ("smollm2", lambda q, a, b: (a, b, q)),
        ("smollm2", lambda q, a, b: (q + a + ".", q + b)),
        ("smollm2", lambda q, *answers: [[user(q), assistant("x"), user(q), assistant(each)] for each in answers]),
        *((name, as_messages) for name in ("smollm2", "qwen3", "qwen3_5_think", "gemma3", "gptoss", "phi3")),
    ],
)
def test_the_ids_are_those_of_trl(tmp_path, template, make):
    rows, tokenizer = pairs(make), chat_tokenizer(source_of(template))
    result, ids = tokenized(tmp_path, rows, tokenizer)
    assert ids == by_trl(tmp_path, rows, tokenizer)
    info = read_info(result.dataset)
    assert (info.kind, info.format_version) == ("preference", 2)
    assert result.tokens == sum(len(row) for column in ids.values() for row in column)


@pytest.mark.parametrize(
    "make",
    [
        lambda q, a, b: (assistant(a), {"from": "gpt", "value": b}, [{"from": "human", "value": q}]),
        lambda q, a, b: (a, b, [user(q)]),
        lambda q, a, b: ([assistant(a)], [assistant(b)], q),
        lambda q, a, b: ([user(q), assistant(a)], [user(q), assistant(b)], q),
        lambda q, a, b: (json.dumps([user(q), assistant(a)]), json.dumps([user(q), assistant(b)])),
    ],
)
def test_other_forms_give_the_same_ids(tmp_path, make):
    expected = by_trl(tmp_path, pairs(lambda q, a, b: ([assistant(a)], [assistant(b)], [user(q)])), chat_tokenizer())
    assert tokenized(tmp_path, pairs(make), chat_tokenizer())[1] == expected


def test_rows_from_python_may_mix_texts_and_messages(tmp_path):
    blocks = [{"type": "text", "text": "s"}]
    rows = [{"system": blocks, "prompt": q, "chosen": [assistant(a)], "rejected": assistant(b)} for q, a, b in TRIPLES]
    result = tokenmill.tokenize(rows, chat_tokenizer(), tmp_path / "out", chosen="chosen", rejected="rejected")
    expected = by_trl(tmp_path, pairs(as_messages), chat_tokenizer())
    assert datasets.load_from_disk(result.dataset)["train"].to_dict() == expected


def test_tools_and_variables_reach_the_template(tmp_path):
    row = {"prompt": [user("q")], "chosen": [calling("Oslo")], "rejected": [assistant("No idea.")]}
    rows = [row | {"tools": json.dumps([WEATHER]), "chat_template_kwargs": {"enable_thinking": False}}]
    tokenizer = chat_tokenizer(source_of("qwen3"))
    assert tokenized(tmp_path, rows, tokenizer)[1] == by_trl(tmp_path, rows, tokenizer)
    with pytest.raises(TokenmillError, match=r"row 0.*leaves out or changes the call of weather"):
        tokenized(tmp_path, [row], chat_tokenizer())


def test_a_pair_with_the_same_answers_is_dropped_and_the_report_counts_the_rest(tmp_path):
    answers = [("a", "a"), ("a", "a\n"), ("a", "b " * 99)]  # the template trims
    rows = [{"prompt": [user("q")], "chosen": a, "rejected": b} for a, b in answers]
    result, ids = tokenized(tmp_path, rows, chat_tokenizer(source_of("gemma3")))
    assert (result.documents, result.dropped) == (1, {"same_answers": 2})
    stages = json.loads((tmp_path / "out/report.json").read_text())["stages"]
    figures = next(stage["facts"]["examples"] for stage in stages if stage["name"] == "tokenize")
    prompt, chosen, rejected = (len(column[0]) for column in ids.values())
    assert (figures["lengths"]["longest"], figures["learned_tokens"]) == (prompt + rejected, chosen + rejected)
    assert figures["max_lengths"][0]["learned_tokens_cut"] == prompt + rejected - 64
    assert "prompt and longer answer" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": [assistant("a")], "rejected": [assistant("b")]}, "Name the prompt's column"),
        ({"chosen": [user("q"), assistant("a")], "rejected": [user("r"), assistant("b")]}, "the same prompt"),
        ({"prompt": "p", "chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}, "go on from"),
        ({"prompt": "q", "chosen": assistant("a", weight=0), "rejected": "b"}, "opts out"),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "system": "Rhyme."}, 'column "system".*--chat-template'),
    ],
)
def test_a_pair_that_would_teach_something_else_is_a_bad_row(tmp_path, row, cause):
    with pytest.raises(TokenmillError, match=f"row 0.*{cause}"):
        tokenized(tmp_path, [row], chat_tokenizer())
