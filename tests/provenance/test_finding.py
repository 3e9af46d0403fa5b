"""`show --find` gives the rows that hold a text, wherever the tokens were cut."""

import random

import pytest

import tokenmill
from tests.provenance.showing import printed, select, shown
from tests.selection.selecting import jsonl, write
from tests.texts import sample_texts
from tokenmill import Source, TokenmillError
from tokenmill.output.provenance.outputs import Output

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")


def tokenized(folder, texts, like="gpt2", **options):
    path = write(folder / "a.jsonl", jsonl({"text": text} for text in texts))
    tokenmill.run(path, folder / "out", like=like, vocab_size=600, progress=False, **options)
    return folder / "out"


def found(out, text, *options):
    return [row["row"] for row in shown(out, f"--find={text}", *options)]


@pytest.mark.kernel
@pytest.mark.parametrize("like", ["gpt2", "gemma"])
def test_any_stretch_of_a_text_is_found_in_just_the_rows_that_hold_it(tmp_path, like):
    texts = [text[:300] for text in sample_texts()[:150] if "▁" not in text] + ["=" * 500 + "né 🙂", "ab", "cd"]
    output, draw = Output(tokenized(tmp_path, texts, like, add_eos=True, shard_size="8kB")), random.Random(0)
    starts = [(text, draw.randrange(len(text))) for text in draw.sample(texts, 30)]
    stretches = [text[start : start + draw.choice([1, 3, 12, 100])] for text, start in starts]
    for text in (*stretches, "=" * 100 + "né 🙂", "abcd", "endoftext", "<eos>"):
        expected = [row for row, own in enumerate(texts) if text in own]
        assert [row.origin.row for row in output.holding(text, "train")] == expected, text


@pytest.mark.parametrize("like", ["bert", "t5"])
def test_a_tokenizer_that_forgets_spaces_still_finds_the_words(tmp_path, like):
    out = tokenized(tmp_path, ["we don't  go\nhome", "a notable gap", "it is not able"] * 3, like)
    assert found(out, "on't  go\nho") == [0, 3, 6]
    assert (found(out, "notable"), found(out, "not able")) == ([1, 4, 7], [2, 5, 8])


def test_all_splits_are_searched_and_each_row_names_its_place(tmp_path):
    texts = [f"line {number}" for number in range(40)]
    out = tokenized(tmp_path, texts, validation=0.5)
    rows = shown(out, "--find", "ne 1")
    assert sorted(row["row"] for row in rows) == [1, *range(10, 20)]
    assert {(row["source"], row["file"], row["split"]) for row in rows} == {
        ("a", str(tmp_path / "a.jsonl"), split) for split in ("train", "validation")
    }
    last = rows[-1]
    assert shown(out, "--split", last["split"], "--row", last["number"])[0]["text"] == last["text"]
    assert found(out, "ne 1", "--row", 2) == [rows[2]["row"]]
    assert "found at character 2: line 17" in printed(out, "--find", "ne 17")


def test_shards_sources_and_dropped_rows_are_searched(tmp_path, capsys, monkeypatch):
    first, second = write(tmp_path / "a.txt", "red fox\nox\nblue fox\n"), write(tmp_path / "b.txt", "hen\nold ox\n")
    select([first, Source(second, name="farm")], tmp_path / "out", min_characters=3)
    out = tmp_path / "out"
    assert (found(out, "ox"), found(out, "ox", "--source", "farm"), found(out, "ox", "--dropped")) == (
        [0, 2, 1],
        [1],
        [1],
    )
    assert found(out, "wolf") == [] and "0 rows in all" in capsys.readouterr().err
    monkeypatch.setenv("TOKENMILL_WORKSPACE", str(tmp_path / "another machine"))
    with pytest.raises(TokenmillError, match="Cannot search the dropped rows"):
        found(out, "ox", "--dropped")


def test_a_preference_pair_is_shown_and_both_its_answers_are_searched(tmp_path):
    tokenizer = tokenmill.train(iter(["the kettle is on"]), vocab_size=270, progress=False)
    pairs = [{"q": "Tea?", "good": " Yes, please.", "bad": bad} for bad in (" Yes, please.", " Go away.", " No.")]
    path, out = write(tmp_path / "a.jsonl", jsonl(pairs)), tmp_path / "out"
    tokenmill.tokenize(path, tokenizer, out, prompt="q", chosen="good", rejected="bad", progress=False)
    row = shown(out)[0]
    assert (row["row"], row["text"]) == (1, "Tea?")
    assert (row["chosen"], row["rejected"]) == (" Yes, please.<|endoftext|>", " Go away.<|endoftext|>")
    assert "chosen:\n Yes, please." in printed(out) and "rejected:\n Go away." in printed(out)
    assert (found(out, "Tea"), found(out, "please"), found(out, "o aw")) == ([1, 2], [1, 2], [1])
    assert [(row["row"], row["reason"]) for row in shown(out, "--dropped")] == [(0, "same_answers")]
