"""An output can be shared: markers are planted in all that is private, and every file is searched for them."""

import io
import json
import shutil
import zipfile
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.chats import chat_tokenizer
from tests.provenance.showing import run, select, shown
from tests.selection.selecting import jsonl, parquet, write
from tests.sources.mock_hub import hub  # noqa: F401
from tests.sources.web import local_only, web  # noqa: F401
from tokenmill.cli.main import main
from tokenmill.output.provenance.privacy import distinct_ends, without_paths

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")

MARK = "qzxv"
KEPT = [f"the kettle number {number} is on" for number in range(30)]


def readable(content):
    if content.startswith(b"\x28\xb5\x2f\xfd"):
        return pa.CompressedInputStream(pa.BufferReader(content), "zstd").read()
    if content.startswith(b"PAR1"):
        table, stream = pq.read_table(io.BytesIO(content)), io.BytesIO()
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write(table)
        return content + stream.getvalue()
    return content


def leaks(out, *marks):
    store, root = fsspec.url_to_fs(str(out))
    return leaks_among({name: store.cat_file(name) for name in store.find(root)}, marks)


def leaks_among(files, marks):
    assert any(name.endswith("trace.json") for name in files)
    return {
        (name, mark) for name, content in files.items() for mark in marks if str(mark).encode() in readable(content)
    }


def failing(text):
    if "fails" in text:
        raise ValueError(f"{MARK} in an exception about {text}")
    return None if "refused" in text else text


@pytest.fixture
def job(tmp_path):
    """Each way to drop a row takes one with the marker, which is also in every path, a condition and a column."""
    home = tmp_path / f"my {MARK} home"
    rows = [{"text": text, "member": "kept", "pin": MARK} for text in KEPT * 2]
    rows += [{"text": f"{MARK} {how} by a rule", "member": how} for how in ("fails", "refused", MARK, "x" * 200)]
    write(home / "corpus/a.jsonl", jsonl(rows) + f'{{"pin": "{MARK}", broken\n')
    members = pa.array(["kept", MARK]).dictionary_encode()
    parquet(home / "corpus/b.parquet", {"text": ["the gate is shut", f"{MARK} too"], "member": members})
    settings = {"column": "text", "keep": "member", "where": f"member != '{MARK}'", "max_characters": 100}
    settings |= {"transform": failing, "on_error": "skip", "deduplicate": True, "validation": 0.2}
    return home, settings | {"workspace": home / "workspace"}


@pytest.mark.parametrize("flow", ["select", "run", "train"])
@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_an_output_holds_nothing_private(tmp_path, job, flow, place):
    home, settings = job
    out = home / "out" if place == "folder" else f"memory://{tmp_path.name[-12:]}/out"
    settings |= {} if flow == "select" else {"vocab_size": 280}
    if flow == "train":
        del settings["keep"]
    getattr(tokenmill, flow)(home / "corpus", out=out, progress=False, **settings)
    assert leaks(out, MARK, tmp_path, *["number 1", "the gate is"] * (flow == "train")) == set()


def test_the_hub_gets_nothing_private(tmp_path, job, hub):  # noqa: F811
    home, settings = job
    run(home / "corpus", "hf://datasets/lab/tokens", **settings)
    assert leaks_among(hub.latest("lab/tokens"), [MARK, tmp_path]) == set()


def test_a_tokenizer_and_a_query_leave_no_path_or_literal(tmp_path, job):
    home, _ = job
    base = tokenmill.train(iter(KEPT), vocab_size=280, progress=False)
    base.save_pretrained(home / "base")
    query = f"select text from source where member != '{MARK}'"
    source = tokenmill.Source(home / "corpus/b.parquet", query=query)
    tokenmill.tokenize(source, home / "base", home / "tokenized", progress=False)
    tokenmill.extend(source, home / "base", new_tokens=2, out=home / "extended", progress=False)
    tokenmill.prune(source, home / "base", vocab_size=270, out=home / "pruned", progress=False)
    run(source, home / "like", like=type(base).from_pretrained(home / "base"))
    for out in ("tokenized", "extended", "pruned", "like"):
        assert leaks(home / out, MARK, tmp_path) == set()


def test_what_cleaning_drops_stays_out(tmp_path):
    item = f"{MARK} " + " ".join(f"word{letter}" for letter in "abcdefghijklmnopq")
    benchmark = write(tmp_path / MARK / "quiz.jsonl", jsonl([{"question": item}]))
    original = " ".join(f"{first}{second}" for first in "abcdefghijklmnop" for second in "abcdefghijklmnop")
    corpus = parquet(tmp_path / "a.parquet", {"text": [original, item, f"{original} {MARK}"]})
    result = select(corpus, tmp_path / "out", decontaminate=benchmark, near_duplicates=True)
    assert result.dropped == {"contaminated": 1, "near_duplicate": 1}
    assert leaks(tmp_path / "out", MARK, tmp_path) == set()
    assert [row["text"] for row in shown(tmp_path / "out", "--dropped")] == [item, f"{original} {MARK}"]


def test_the_machine_that_ran_the_job_has_the_examples(job, capsys, monkeypatch):
    home, settings = job
    select(home / "corpus", home / "out", **settings)
    shutil.rmtree(home / "corpus")
    rows = {row["reason"]: row for row in shown(home / "out", "--dropped")}
    assert rows["transform"]["text"] == f"{MARK} refused by a rule" and MARK in rows["transform_error"]["detail"]
    assert (rows["too_long"]["value"], rows["too_long"]["limit"]) == (215, "max_characters=100")
    assert rows["where"]["file"] == str(home / "corpus/b.parquet")
    assert main(["report", str(home / "out"), "--no-open"]) == 0
    printed = capsys.readouterr().out
    page = Path(printed.rpartition("The page is ")[2].strip()).read_text()
    assert all(f"{MARK} {words}" in text for words in ("refused", "in an exception") for text in (printed, page))

    monkeypatch.setenv("TOKENMILL_WORKSPACE", str(home / "another machine"))
    elsewhere = shown(home / "out", "--dropped", "where")
    assert [(row["file"], row["row"], row["text"]) for row in elsewhere] == [
        ("a.jsonl", 62, None),
        ("b.parquet", 1, None),
    ]
    assert "on the machine that ran it" in elsewhere[0]["note"]
    assert main(["report", str(home / "out"), "--no-open"]) == 0
    assert "by a rule" not in capsys.readouterr().out


def test_the_sources_give_the_texts_when_the_workspace_is_gone(job):
    home, settings = job
    del settings["transform"]
    select(home / "corpus", home / "out", **settings)
    before = [(row["row"], row["text"]) for row in shown(home / "out", "--dropped")]
    shutil.rmtree(home / "workspace")
    assert [(row["row"], row["text"]) for row in shown(home / "out", "--dropped")] == before


def test_a_rerun_removes_what_an_earlier_release_stored(tmp_path, monkeypatch):
    zipfile.ZipFile(Path(__file__).parents[1] / "release/stored_5521775.zip").extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert list(Path("cleaned").rglob("*.texts"))
    select(write(Path("new.txt"), "one\n"), "cleaned")
    kept = Path("cleaned/.provenance/shards").iterdir()
    assert sorted(path.name for path in kept if path.suffix != ".runs") == ["inputs.json", "trace.json"]


def test_a_setting_that_is_not_known_to_be_harmless_is_named_without_its_value(tmp_path):
    select(write(tmp_path / "a.txt", "one\n"), tmp_path / "out", where="text != 'two'", min_characters=2)
    settings = json.loads((tmp_path / "out/report.json").read_text())["settings"]
    assert (settings["where"], settings["min_characters"]) == ("(not shared)", 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("count /a/b/c.txt #2", "count c.txt #2"),
        ("/a/b/ and ~/c/*.txt, ('../../d/e')", "b/ and *.txt, ('e')"),
        ("file:///a/b.txt or C:\\a\\b.txt", "b.txt or b.txt"),
        ("/a/b.txt reads 5 MB/s of s3://c/d and e/f / g", "b.txt reads 5 MB/s of s3://c/d and e/f / g"),
    ],
)
def test_an_absolute_path_becomes_its_last_name(text, expected):
    assert without_paths(text) == expected


def test_a_folder_with_a_space_in_its_name_is_cut_too(tmp_path):
    (tmp_path / "my data").mkdir()
    assert without_paths(f"{tmp_path}/my data/a.txt or file://{tmp_path}/my data/b c/") == "a.txt or b c/"


def test_tokenizers_keep_as_much_of_their_paths_as_tells_them_apart():
    names = ["/a/one/tokenizer", "/b/c/two/tokenizer/", "/a/own", "org/model"]
    assert distinct_ends(names) == ["one/tokenizer", "two/tokenizer", "own", "org/model"]


def test_a_bad_chat_leaves_neither_its_text_nor_its_cause(tmp_path):
    good = [{"role": "user", "content": "Tea?"}, {"role": "assistant", "content": "Yes."}]
    bad = [[{"role": MARK, "content": MARK}, *good], [{"role": "user", "content": MARK}], MARK]
    path = write(tmp_path / "a.jsonl", jsonl({"messages": chat} for chat in (good, *bad)))
    result = tokenmill.tokenize(path, chat_tokenizer(), tmp_path / "out", chat="messages", on_error="skip")
    assert result.documents == 1 and leaks(tmp_path / "out", MARK, tmp_path) == set()
    assert [MARK in row["text"] for row in shown(tmp_path / "out", "--dropped")] == [True] * 3
