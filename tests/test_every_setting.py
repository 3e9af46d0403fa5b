"""Changing any one setting gives, in a used workspace, what it gives in a fresh one."""

import json
from contextlib import chdir
from pathlib import Path

import fasttext
import pyarrow as pa
import pytest

import tokenmill
from tests.texts import sample_texts
from tokenmill.job import Job

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")

TEMPLATE = (
    "{{ greeting }}{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>"
)
TEMPLATE += "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
CARD = (
    "---\nconfigs:\n- {config_name: a, data_files: a.txt, default: true}\n- {config_name: b, data_files: b.txt}\n---\n"
)
TWO = {"sources": ["rows.jsonl", "set/a.txt"]}
GIVEN = {"tokenizer": "old/tokenizer", "vocab_size": None}
CHAT = GIVEN | {"chat": "chat", "chat_template": "chat.jinja"}
COMPLETION = GIVEN | {"prompt": "text", "completion": "other"}
PREFERENCE = GIVEN | {"prompt": "text", "chosen": "other", "rejected": "url"}
TARGET = GIVEN | {"column": "text", "target": "other"}
SCORED = {"score": "code.py:length", "code_version": "1"}

# For each setting: the job before the change, and the new value.
CHANGES = {
    "sources": ({}, "set/a.txt"),
    "shares": (TWO | {"shares": [0.5, 0.5]}, [0.02, 0.98]),
    "hub_config": ({"sources": "set"}, "b"),
    "hub_split": ({"sources": "splits"}, "test"),
    "chat": (CHAT, "other_chat"),
    "tools": (CHAT, "own_tools"),
    "prompt": (COMPLETION, "url"),
    "completion": (COMPLETION, "url"),
    "chosen": (PREFERENCE, "text"),
    "rejected": (PREFERENCE, "text"),
    "pair": (GIVEN | {"column": "text", "pair": "other"}, "url"),
    "target": (TARGET, "url"),
    "prefix": (TARGET | {"prefix": "say: "}, "tell: "),
    "label": (GIVEN | {"column": "text", "label": "n"}, "odd"),
    "column": ({}, "other"),
    "keep": ({"keep": "n"}, "odd"),
    "where": ({"where": "n > 3"}, "n > 9"),
    "query": ({"query": "select text from source"}, "select upper(text) as text from source"),
    "transform": ({"transform": "code.py:upper", "code_version": "1"}, "code.py:lower"),
    "code_version": ({"transform": "code.py:upper", "code_version": "1"}, "2"),
    "format": ({}, "text"),
    "encoding": ({"sources": "old.txt", "encoding": "cp1250"}, "cp1252"),
    "delimiter": ({"sources": "a.csv", "delimiter": ",", "column_names": "text,b"}, ";"),
    "column_names": ({"sources": "a.csv", "delimiter": ",", "column_names": "text,b"}, "b,text"),
    "document": ({"sources": "set/a.txt"}, "file"),
    "min_characters": ({"min_characters": 2}, 500),
    "max_characters": ({"max_characters": 5000}, 500),
    "deduplicate": ({}, True),
    "validation": ({"validation": 0.2}, 0.5),
    "sample": ({"sample": 0.9}, 0.3),
    "seed": ({"validation": 0.3}, 1),
    "on_error": ({"sources": "broken.jsonl", "on_error": "skip"}, "stop"),
    "shard_size": ({}, 4000),
    "block_domains": ({"block_domains": "one.domains"}, "two.domains"),
    "near_duplicates": ({"near_duplicates": 0.99}, 0.6),
    "quality": ({"quality": "gopher"}, "c4"),
    "quality_thresholds": ({"quality": "gopher"}, {"max_doc_words": 120}),
    "stop_words": ({"quality": "gopher"}, "the,you"),
    "language": ({"language": "en"}, "de,fr"),
    "decontaminate": ({"decontaminate": "set/a.txt"}, "set/b.txt"),
    "score": (SCORED | {"top_score": 0.5}, "code.py:shortness"),
    "score_label": ({"score": "model.bin", "score_label": "even", "keep": "score"}, "odd"),
    "min_score": (SCORED | {"min_score": 10}, 500),
    "top_score": (SCORED | {"top_score": 0.8}, 0.3),
    "mask": ({"mask": "email"}, "ip"),
    "like": ({}, "llama3"),
    "vocab_size": ({}, 500),
    "special_tokens": ({}, "<mine>"),
    "min_frequency": ({}, 200),
    "max_token_length": ({}, 2),
    "limit_alphabet": ({"like": "bert", "vocab_size": 2000, "limit_alphabet": 60}, 30),
    "weights": (TWO, [1, 50]),
    "max_table_size": ({}, 4000),
    "superwords": ({"superwords": 0.1}, 0.3),
    "new_tokens": (GIVEN | {"new_tokens": 5}, 9),
    "tokenizer": (GIVEN, "marking/tokenizer"),
    "add_special_tokens": (GIVEN | {"tokenizer": "marking/tokenizer"}, False),
    "add_eos": (GIVEN, True),
    "split_special_tokens": (GIVEN, True),
    "dtype": (GIVEN, "int64"),
    "loss": (CHAT, "all"),
    "chat_template": (CHAT, "other.jinja"),
    "chat_template_kwargs": (CHAT | {"chat_template_kwargs": {"greeting": "Hi"}}, {"greeting": "Hello"}),
    "workers": ({}, 1),
    "memory": ({}, "1GB"),
    "verify": ({}, True),
}
SAME_RESULT = {"code_version", "shard_size", "workers", "memory", "verify"}
# These say where a job runs or writes. tests/sources/test_hub.py changes the revision.
ELSEWHERE = {"out", "workspace", "hub_revision", *Job.marked(lambda marks: marks.is_for_cluster)}


def row(number, text):
    def chat(answer):
        return [{"role": "user", "content": text[:30]}, {"role": "assistant", "content": answer}]

    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    chats = {"chat": chat("Yes."), "other_chat": chat("No."), "own_tools": json.dumps(tools)}
    return {"text": text, "other": text[:20], "url": f"http://site{number % 3}.example/", "n": number} | chats


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    texts = [" ".join(text.split()) for text in sample_texts()[::12]]
    texts += [
        texts[0],
        texts[1] + " And here come eight more words of our own.",
        "Write to ada@example.org at 8.8.4.4 <|endoftext|> today.",
    ]
    files = {
        "rows.jsonl": "".join(json.dumps(row(n, text) | {"odd": n % 2}) + "\n" for n, text in enumerate(texts)),
        "broken.jsonl": '{"text": "one"}\n{"text": "two"}\n{"text\n',
        "a.csv": "one,two;three\nfour,five;six\n",
        "set/README.md": CARD,
        "set/a.txt": "\n".join(texts[:5]),
        "set/b.txt": "\n".join(texts[5:9]),
        "splits/train.txt": texts[0],
        "splits/test.txt": texts[1],
        "one.domains": "site1.example",
        "two.domains": "site2.example",
        "chat.jinja": TEMPLATE,
        "other.jinja": "Talk: " + TEMPLATE,
        "labelled": "".join(f"__label__{'odd' if n % 2 else 'even'} {text}\n" for n, text in enumerate(texts)),
        "code.py": "upper, lower = str.upper, str.lower\nlength = lambda texts: [len(text) for text in texts]\n"
        "shortness = lambda texts: [-len(text) for text in texts]\n",
    }
    with chdir(tmp_path_factory.mktemp("settings")):
        for name, content in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(content, "utf-8")
        Path("old.txt").write_bytes("Příliš žluťoučký kůň\n".replace("ť", "t").encode("cp1250"))
        fasttext.train_supervised("labelled", dim=4, thread=1, verbose=0).save_model("model.bin")
        for out, like in (("old", "gpt2"), ("marking", "llama3")):
            tokenmill.train("rows.jsonl", like=like, vocab_size=600, out=out, workspace="used", progress=False)
        return Path.cwd()


def outcome(settings, workspace, out):
    """The tokenizer's files and the rows of each split, or the refusal."""
    given = {"sources": "rows.jsonl", "vocab_size": 600} | settings
    try:
        tokenmill.run(given.pop("sources"), out, workspace=workspace, progress=False, **given)
    except tokenmill.TokenmillError as error:
        return str(error)
    found = {file.name: file.read_bytes() for file in (out / "tokenizer").iterdir()}
    for split in (path for path in (out / "dataset").iterdir() if path.is_dir()):
        rows = pa.concat_tables(pa.ipc.open_stream(file).read_all() for file in sorted(split.glob("*.arrow")))
        found[split.name] = (rows.schema.types, rows.to_pydict())
    return found


def test_every_setting_has_a_change():
    assert CHANGES.keys() | ELSEWHERE == Job.model_fields.keys()


@pytest.mark.parametrize("name", CHANGES)
def test_a_used_workspace_gives_what_a_fresh_one_gives(folder, tmp_path, monkeypatch, name):
    monkeypatch.chdir(folder)
    job, value = CHANGES[name]
    before = outcome(job, "used", tmp_path / "before")
    used = outcome(job | {name: value}, "used", tmp_path / "used")
    fresh = outcome(job | {name: value}, tmp_path / "workspace", tmp_path / "fresh")
    assert isinstance(before, dict), before
    assert isinstance(used, dict) or name == "on_error", used
    assert used == fresh
    assert (used == before) == (name in SAME_RESULT)
