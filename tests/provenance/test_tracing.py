"""Every row, kept or dropped, leads back to the row of the file that it came from."""

import csv
import gzip
import io
import json
import random
import shutil
import time
import zipfile
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from tests.provenance.showing import places, printed, run, select, shown
from tests.selection.selecting import jsonl, parquet, write
from tokenmill import Source, TokenmillError
from tokenmill.corpus.selection import shard_building
from tokenmill.corpus.selection.drops import DropLog
from tokenmill.corpus.selection.origins import Subset
from tokenmill.output.provenance.lookup import SplitOrigins


def as_csv(texts):
    content = io.StringIO()
    csv.writer(content).writerows([("id", "text"), *enumerate(texts)])
    return content.getvalue()


def as_jsonl(texts):
    return jsonl({"text": text} for text in texts)


WRITERS = {
    "parquet": lambda path, texts: parquet(path, {"text": texts}, row_group_size=7),
    "jsonl": lambda path, texts: write(path, as_jsonl(texts)),
    "jsonl.gz": lambda path, texts: write(path, gzip.compress(as_jsonl(texts).encode())),
    "json": lambda path, texts: write(path, json.dumps([{"text": text} for text in texts], indent=1)),
    "csv": lambda path, texts: write(path, as_csv(texts)),
    "txt": lambda path, texts: write(path, "".join(text + "\n" for text in texts)),
}


def deal(folder, seed, files, most_rows):
    """Files of all formats with empty, short and repeated texts. Returns each file's texts."""
    draw = random.Random(seed)
    folder.mkdir()
    corpus = {}
    for number in range(files):
        suffix = list(WRITERS)[(number + seed) % len(WRITERS)]
        choices = (
            ["", "é", f"copy {draw.randrange(5)}", *[f"file {number} row {row}"] * 3] for row in range(most_rows)
        )
        texts = [f"first of {number}", *map(draw.choice, choices)][: draw.randint(most_rows // 2, most_rows)]
        corpus[f"{number:03}.{suffix}"] = texts
        WRITERS[suffix](folder / f"{number:03}.{suffix}", texts)
    return corpus


def everything(out, splits=("train",)):
    return [row for split in splits for row in shown(out, "--split", split)], shown(out, "--dropped")


def assert_complete(corpus, rows):
    assert sorted(places(rows)) == [(name, *row) for name, texts in corpus.items() for row in enumerate(texts)]


@pytest.mark.parametrize(
    ("files", "rows", "options"),
    [
        (6, 200, {}),
        (6, 200, {"shard_size": 1000, "deduplicate": True, "validation": 0.3}),
        (6, 200, {"shard_size": 1000, "min_characters": 2, "where": "text NOT LIKE '%7'", "deduplicate": True}),
        (80, 6, {"deduplicate": True}),
        (80, 6, {"max_characters": 12}),
    ],
)
def test_each_row_is_kept_or_dropped_once_with_its_own_text(tmp_path, files, rows, options):
    corpus = deal(tmp_path / "corpus", rows + len(options), files, rows)
    result = select(tmp_path / "corpus", tmp_path / "out", **options)
    kept, dropped = everything(tmp_path / "out", ["train", "validation"][: 1 + ("validation" in options)])
    assert_complete(corpus, kept + dropped)
    assert Counter(row["reason"] for row in dropped) == result.dropped
    first_places = {row["text"]: {key: row[key] for key in ("source", "file", "row")} for row in kept}
    copies = [row for row in dropped if row["reason"] == "duplicate"]
    assert bool(copies) == ("deduplicate" in options)
    assert all(row["duplicate_of"] == first_places[row["text"]] for row in copies)


def test_a_dataset_is_traced_after_it_is_moved_and_all_else_is_gone(tmp_path, workspace):
    corpus = deal(tmp_path / "corpus", 1, 6, 60)
    run(tmp_path / "corpus", tmp_path / "out", deduplicate=True, validation=0.2, add_eos=True, shard_size=600)
    moved = shutil.move(tmp_path / "out", tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "corpus")
    shutil.rmtree(workspace)
    kept, dropped = everything(moved, ["train", "validation"])
    assert all(corpus[name][row] == text for name, row, text in places(kept))
    assert sorted(place[:2] for place in places(kept + dropped)) == [
        (name, row) for name, texts in corpus.items() for row in range(len(texts))
    ]
    assert shown(moved / "dataset", "--row", 17) == [kept[17]]
    assert list(kept[0]) == ["source", "file", "row", "text"]


@pytest.fixture
def few_stored_texts(monkeypatch):
    monkeypatch.setattr(shard_building, "text_room", lambda size: 0)


def test_texts_that_are_not_stored_are_read_from_their_files(tmp_path, few_stored_texts):
    corpus = deal(tmp_path / "corpus", 2, 6, 120)
    select(tmp_path / "corpus", tmp_path / "out", where="text NOT LIKE '%1%'", deduplicate=True, shard_size=1500)
    assert_complete(corpus, [row for rows in everything(tmp_path / "out") for row in rows])


def test_a_long_dropped_text_is_shown_whole(tmp_path):
    select(write(tmp_path / "a.txt", ("é" * 20000 + "\n") * 2), tmp_path / "out", deduplicate=True)
    assert places(shown(tmp_path / "out", "--dropped")) == [("a.txt", 1, "é" * 20000)]


def test_a_changed_file_is_not_read_for_a_text(tmp_path, few_stored_texts):
    path = write(tmp_path / "a.txt", "".join(f"row {row}\n" for row in range(9)))
    select(path, tmp_path / "out", where="text = 'row 0'")
    write(path, "other\n" * 9)
    rows = shown(tmp_path / "out", "--dropped", "where")
    assert [row["text"] for row in rows] == ["row 1", "row 2", "row 3", *[None] * 5]
    assert "has changed since the run" in rows[-1]["note"]


def test_a_querys_items_and_malformed_rows_are_read_again(tmp_path, few_stored_texts):
    lines = [json.dumps({"parts": [f"{row}a", "long enough", f"{row}b"]}) + f"\nbroken {row}\n" for row in range(6)]
    path = write(tmp_path / "a.jsonl", "".join(lines))
    select(path, tmp_path / "out", query="select unnest(parts) as text from source", min_characters=3, on_error="skip")
    expected = [("a.jsonl", 2 * row, f"{row}{part}") for row in range(6) for part in "ab"]
    expected += [("a.jsonl", 2 * row + 1, f"broken {row}") for row in range(6)]
    assert sorted(places(shown(tmp_path / "out", "--dropped"))) == sorted(expected)


def test_malformed_rows_keep_their_numbers_in_every_range(tmp_path):
    lines = [f"broken {row}" if row % 7 == 3 else json.dumps({"text": f"row {row}"}) for row in range(200)]
    select(write(tmp_path / "a.jsonl", "\n".join(lines)), tmp_path / "out", on_error="skip", shard_size=700)
    kept, dropped = everything(tmp_path / "out")
    assert [row["text"] for row in kept] == [f"row {row['row']}" for row in kept]
    assert [(row["row"], row["text"]) for row in dropped] == [(row, f"broken {row}") for row in range(3, 200, 7)]
    assert "not valid JSON" in dropped[0]["detail"]


def test_a_file_in_an_archive_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("x/a.jsonl", as_jsonl(["a0", "a1"]))
        archive.writestr("x/b.jsonl", as_jsonl(["", "b1"]))
    select(tmp_path / "all.zip", tmp_path / "out")
    rows = shown(tmp_path / "out")
    assert places(rows) == [("a.jsonl", 0, "a0"), ("a.jsonl", 1, "a1"), ("b.jsonl", 1, "b1")]
    assert rows[2]["file"] == f"{tmp_path}/all.zip/x/b.jsonl"


def test_a_renamed_file_has_its_new_name_though_its_step_is_cached(tmp_path):
    path = write(tmp_path / "old.txt", "one\n")
    select(path, tmp_path / "out")
    select(path.rename(tmp_path / "new.txt"), tmp_path / "out")
    assert places(shown(tmp_path / "out")) == [("new.txt", 0, "one")]


def test_blank_rows_of_a_file_that_is_read_in_place_are_found(tmp_path):
    select(parquet(tmp_path / "a.parquet", {"text": [None, "one", "", "three"]}), tmp_path / "out")
    kept, dropped = everything(tmp_path / "out")
    assert [row["row"] for row in kept] == [1, 3]
    assert [(row["row"], row["reason"], row["text"]) for row in dropped] == [(0, "null", None), (2, "empty", "")]


def test_a_near_copy_stands_beside_its_original_and_each_rule_has_its_rows(tmp_path):
    draw = random.Random(0)
    original = "the and " + " ".join("".join(draw.choices("abcdefgh", k=5)) for _ in range(400))
    web = write(tmp_path / "web.jsonl", as_jsonl(["too short", original]))
    mirror = write(tmp_path / "mirror.jsonl", as_jsonl([original[::-1] + " the and", original + " again"]))
    select([Source(web, quality="gopher"), mirror], tmp_path / "out", near_duplicates=True)
    (copy,) = shown(tmp_path / "out", "--dropped", "near_duplicate")
    assert (copy["source"], copy["row"], copy["text"]) == ("mirror", 1, original + " again")
    assert (copy["duplicate_of"], copy["original_text"]) == ({"source": "web", "file": str(web), "row": 1}, original)
    assert "its original, kept as train row 0" in printed(tmp_path / "out", "--dropped", "near-duplicate")
    assert places(shown(tmp_path / "out", "--dropped", "top_2_gram")) == [("web.jsonl", 0, "too short")]
    (cluster,) = json.loads((tmp_path / "out/report.json").read_text())["provenance"]["clusters"]
    assert (cluster["row"], cluster["copies"], cluster["text"][:50]) == (1, 1, original[:50])


def test_the_report_has_counts_and_examples_for_each_source_and_reason(tmp_path):
    first = write(tmp_path / "first.txt", "kept <b>\n" + "<i>\n" * 5)
    second = write(tmp_path / "second.txt", "kept too\nkept <b>\n")
    select([first, second], tmp_path / "out", min_characters=4, deduplicate=True)
    one, two = json.loads((tmp_path / "out/report.json").read_text())["provenance"]["sources"]
    assert (one["name"], one["kept"], places(one["examples"])) == (
        "first",
        {"train": 1},
        [("first.txt", 0, "kept <b>")],
    )
    ((short,), (copy,)) = one["dropped"], two["dropped"]
    assert (short["reason"], short["rows"], [row["row"] for row in short["examples"]]) == ("too_short", 5, [1, 2, 3])
    assert copy["examples"][0]["duplicate_of"] == {"source": "first", "file": "first.txt", "row": 0}
    page = (tmp_path / "out/report.html").read_text()
    assert "kept &lt;b&gt;" in page and "kept <b>" not in page and "&lt;i&gt;" not in page


def test_a_selected_folder_is_still_a_source_and_a_parquet_dataset(tmp_path):
    select(write(tmp_path / "a.txt", "one\nx\ntwo\n"), tmp_path / "out", min_characters=2)
    again = select(tmp_path / "out", tmp_path / "again")
    assert pq.read_table(again.files[0]).to_pydict() == {"text": ["one", "two"]}


def test_sources_may_keep_different_columns(tmp_path):
    first = parquet(tmp_path / "a.parquet", {"text": ["a"], "id": [1]})
    second = write(tmp_path / "b.jsonl", jsonl([{"text": "b", "lang": "en"}]))
    result = select([Source(first, keep="id"), Source(second, keep="lang")], tmp_path / "out")
    rows = [row for file in result.files for row in pq.read_table(file).to_pylist()]
    assert rows == [{"text": "a", "id": 1, "lang": None}, {"text": "b", "id": None, "lang": "en"}]


def test_training_alone_traces_what_it_dropped(tmp_path):
    path = write(tmp_path / "a.txt", "some words\nx\n")
    with pytest.warns(tokenmill.TokenmillWarning):
        tokenmill.train(path, out=tmp_path / "out", vocab_size=300, min_characters=2, progress=False)
    assert places(shown(tmp_path / "out", "--dropped")) == [("a.txt", 1, "x")]
    with pytest.raises(TokenmillError, match="holds a tokenizer, and no rows"):
        shown(tmp_path / "out")


def test_dropped_rows_come_in_the_order_of_their_files_whatever_the_shards(tmp_path):
    kinds = ['{"text": "no"}', '{"text": "the same long line"}', "broken", '{"text": "line %d"}']
    for name in "ab":
        write(tmp_path / f"corpus/{name}.jsonl", "\n".join(kinds[n % 4].replace("%d", f"{name}{n}") for n in range(80)))
    expected = [(f"{name}.jsonl", n) for name in "ab" for n in range(80) if n % 4 != 3 and (name, n) != ("a", 1)]
    for size in ("128MB", 400):
        with pytest.warns(tokenmill.TokenmillWarning):
            settings = {"min_characters": 3, "deduplicate": True, "on_error": "skip", "shard_size": size}
            select(tmp_path / "corpus", tmp_path / "out", **settings)
        assert [place[:2] for place in places(shown(tmp_path / "out", "--dropped"))] == expected
        assert places(shown(tmp_path / "out", "--dropped", "--row", 70))[0][:2] == expected[70]


def test_the_origins_of_rows_in_any_order_are_those_that_show_gives(tmp_path):
    deal(tmp_path / "corpus", 3, 6, 600)
    run(tmp_path / "corpus", tmp_path / "out", deduplicate=True, validation=0.1, min_characters=2, shard_size=4000)
    rows = [(row["source"], row["file"], row["row"]) for row in shown(tmp_path / "out")]
    numbers = np.random.default_rng(0).integers(len(rows), size=500)
    assert SplitOrigins(tmp_path / "out/dataset", "train", len(rows)).of(numbers) == [rows[at] for at in numbers]
    with pytest.raises(TokenmillError, match="their origins are unknown"):
        SplitOrigins(tmp_path / "out/dataset", "train", len(rows) + 1)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 600)), max_size=6))
def test_a_subset_finds_its_members_as_numpy_does(stretches):
    flags = np.array([flag for flag, length in stretches for _ in range(length)], bool)
    subset, members = Subset(flags), np.flatnonzero(flags)
    numbers = np.arange(len(members))[::-3]
    assert len(subset) == len(members) and subset[numbers].tolist() == members[numbers].tolist()
    assert [subset.number_of(row) for row in members[numbers]] == numbers.tolist()
    assert all(subset.number_of(row) is None for row in np.flatnonzero(~flags)[::50])


def test_a_row_counts_once_for_the_first_reason_and_has_that_reasons_value():
    log = DropLog()
    log.add(2, {"empty": np.array([1])})
    log.add(3, {"score": np.array([True, False, False]), "language": np.array([0, 2, 2])}, {"score": np.ones(3) / 4})
    log.add(1)
    drops = log.finish()
    assert (drops.counts, drops.kept) == ({"empty": 1, "score": 1, "language": 1}, 3)
    assert drops.read_verdicts().tolist() == [0, 1, 2, 0, 3, 0]
    assert np.array_equal(drops.read_values(), [np.nan, 0.25, np.nan], equal_nan=True)


def test_the_time_of_writing_the_output_is_in_the_report(tmp_path, monkeypatch):
    pipe_file = MemoryFileSystem.pipe_file

    def slowly(store, path, *arguments, **options):
        time.sleep(0.3 * path.endswith("trace.json"))
        return pipe_file(store, path, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", slowly)
    select(write(tmp_path / "a.txt", "one\n"), "memory://timed/out")
    report = json.loads(MemoryFileSystem().cat_file("/timed/out/report.json"))
    assert [stage["name"] for stage in report["stages"]] == ["download", "select", "publish"]
    assert report["wall_seconds"] >= report["stages"][-1]["wall_seconds"] >= 0.3


def test_what_is_left_out_of_a_repository_counts_as_dropped_rows(tmp_path):
    for name, content in {"a.py": "print(1)\n", "b.py": "\n" * 9, "logo.png": b"\x89PNG\0", ".git/HEAD": "x"}.items():
        write(tmp_path / "repo" / name, content)
    result = select(tmp_path / "repo", tmp_path / "out", query="select text from source where file != 'b.py'")
    assert (result.rows, result.dropped) == (4, {"git": 1, "binary": 1, "query": 1})
    assert places(shown(tmp_path / "out", "--dropped")) == [
        (".git", 0, None),
        ("b.py", 0, "\n" * 9),
        ("logo.png", 0, None),
    ]
