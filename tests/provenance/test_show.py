"""What `tokenmill show` prints."""

import json
import re
import shutil
import warnings

import pytest

import tokenmill
from tests.provenance.showing import places, printed, run, select, shown
from tests.selection.selecting import jsonl, write
from tokenmill import Source, TokenmillError
from tokenmill.cli.main import main

TEXTS = ["the cat 🦙 sat\non \x1b[31m[bold]the mat", "x", "the end " * 300]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("show")
    web = write(folder / "web.jsonl", jsonl({"text": text} for text in TEXTS))
    sources = [web, write(folder / "wiki.txt", "a wiki\n"), Source(write(folder / "held.txt", "held\n"), split="test")]
    with warnings.catch_warnings(action="ignore"):
        run(sources, folder / "out", min_characters=2, add_eos=True, workspace=folder / "workspace")
    return folder / "out"


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made, tmp_path / "out")


@pytest.fixture
def colour(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")


def coloured(output):
    """Each stretch that has a background, with that colour."""
    return [(text, int(code)) for code, text in re.findall(r"48;5;(\d+)m(.*?)\x1b\[0m", output)]


def test_rows_are_chosen_by_split_source_and_number(made):
    assert places(shown(made)) == [("web.jsonl", 0, TEXTS[0]), ("web.jsonl", 2, TEXTS[2]), ("wiki.txt", 0, "a wiki")]
    assert places(shown(made, "--split", "test")) == [("held.txt", 0, "held")]
    assert shown(made, "--row", 2) == shown(made, "--source", "wiki") == shown(made, "--row", 1, "--limit", 5)[1:]
    assert shown(made, "--dropped", "duplicate") == shown(made, "--dropped", "--source", "wiki") == []


def test_without_colour_tokens_are_parted_by_a_bar_and_controls_are_escaped(made, capsys):
    assert main(["show", str(made)]) == 0
    output = capsys.readouterr().out
    assert "train row 1 · source web, " in output and "web.jsonl, row 2" in output
    assert "\x1b" not in output and "on \\x1b[31m[bold]the mat" in output
    assert "│🦙│" in output.replace("│ 🦙", "│🦙") and "dropped: too_short 1" in output
    assert "more tokens" in output and "more tokens" not in printed(made, "--row", 1)


def test_in_colour_neighbouring_tokens_differ(made, colour):
    tokens = coloured(printed(made, "--row", 2))
    assert "".join(text for text, _ in tokens) == "a wiki<|endoftext|>"
    assert all(first[1] != second[1] for first, second in zip(tokens, tokens[1:], strict=False))


def test_what_a_chat_teaches_is_marked_and_its_bad_rows_are_traced(made, tmp_path, colour):
    def chat(*turns):
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    rows = [chat(("alien", "?")), {}, chat(("user", "Who?"), ("assistant", "The cat."))]
    options = {"chat": "messages", "chat_template": write(tmp_path / "chat.jinja", TEMPLATE), "on_error": "skip"}
    with warnings.catch_warnings(action="ignore"):
        path = write(tmp_path / "chats.jsonl", jsonl(rows))
        tokenmill.tokenize(path, made / "tokenizer", tmp_path / "out", progress=False, **options)
    (row,) = shown(tmp_path / "out")
    assert (row["row"], [text.strip() for text in row["learned"]]) == (2, ["The cat.<|endoftext|>"])
    green = [text for text, code in coloured(printed(tmp_path / "out")) if code in (114, 157)]
    assert "".join(green) == row["learned"][0]
    (bad,) = shown(tmp_path / "out", "--dropped", "malformed")
    assert bad["row"] == 0 and "alien" in bad["detail"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--row", 3], "has 3 rows, numbered from 0"),
        (["--dropped", "--row", 1], "has 1 row, numbered from 0"),
        (["--split", "valid"], "Its splits: train, test"),
        (["--source", "wob"], "The sources: web, wiki, held"),
        (["--dropped", "short"], r"The reasons in this run: too_short \(1\)"),
        (["--dropped", "--split", "test"], "belongs to no split"),
    ],
)
def test_a_wrong_choice_is_answered_with_the_right_ones(made, options, message):
    with pytest.raises(TokenmillError, match=message):
        printed(made, *options)


def test_a_folder_without_a_trace_shows_its_rows_and_counts(out):
    shutil.rmtree(out / ".provenance")
    info = json.loads((out / "dataset/tokenmill.json").read_text())
    del info["tokenizer_folder"], info["sources"]
    (out / "dataset/tokenmill.json").write_text(json.dumps(info))
    assert shown(out, "--row", 2) == [{"source": None, "file": None, "row": None, "text": "a wiki"}]
    assert "Run the job again" in printed(out)
    with pytest.raises(TokenmillError, match=r"too_short \(1\)\. Run the job again"):
        printed(out, "--dropped", "too_short")


def test_rows_are_not_decoded_with_a_tokenizer_that_replaced_theirs(out, made, capsys):
    with open(out / "tokenizer/tokenizer.json", "a") as file:
        file.write("\n")
    assert re.fullmatch(r"[\d ]+", shown(out, "--row", 2)[0]["text"]) and "--tokenizer" in capsys.readouterr().err
    assert shown(out, "--row", 2, "--tokenizer", made / "tokenizer")[0]["text"] == "a wiki"


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("trace.json", "{", "incomplete or damaged"),
        ("trace.json", '{"format_version": 99}', "later tokenmill"),
        ("*.runs", "nonsense", "incomplete or damaged"),
    ],
)
def test_a_trace_that_cannot_be_read_is_named(out, pattern, content, message):
    min((out / ".provenance/dataset").glob(pattern)).write_text(content)
    with pytest.raises(TokenmillError, match=message):
        shown(out)


def test_shards_that_are_missing_do_not_shift_the_origins(tmp_path):
    result = select([write(tmp_path / f"{name}.txt", name) for name in "ab"], tmp_path / "out")
    result.files[0].unlink()
    with pytest.raises(TokenmillError, match="has 1 row, but its run wrote 2"):
        shown(tmp_path / "out")
