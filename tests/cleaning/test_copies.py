"""Exact and near copies, across sources and splits."""

import json
import math
import random
from itertools import chain

import pytest

from tests.cleaning.corpora import HAN, clean, document, pair, save
from tokenmill import Source, TokenmillError
from tokenmill.cli.main import main
from tokenmill.corpus.cleaning.matching import bands_for
from tokenmill.corpus.splits import copies, hashes, near_copies


def share_found(folder, jaccard, count, threshold=True, **script):
    texts = list(chain.from_iterable(pair(seed, jaccard, **script) for seed in range(count)))
    cleaned = clean(folder, texts, near_duplicates=threshold)
    assert set(texts[::2]) <= set(cleaned.texts())
    return cleaned.dropped.get("near_duplicate", 0) / count


def test_close_pairs_are_found_and_distant_ones_stay(tmp_path):
    assert share_found(tmp_path, 0.9, 2000) >= 0.995
    assert share_found(tmp_path, 0.33, 10_000) <= 0.001


@pytest.mark.parametrize(
    ("threshold", "jaccard"), [(True, 0.5), (True, 0.6), (True, 0.7), (True, 0.8), (0.9, 0.9), (0.3, 0.3)]
)
def test_the_share_found_follows_the_curve_of_the_bands(tmp_path, threshold, jaccard):
    bands = bands_for(threshold)
    expected = 1 - (1 - jaccard**bands.width) ** bands.number
    spread = math.sqrt(expected * (1 - expected) / 2000)
    assert share_found(tmp_path, jaccard, 2000, threshold) == pytest.approx(expected, abs=4 * spread)


def test_a_script_without_spaces_is_compared_by_its_characters(tmp_path):
    assert share_found(tmp_path, 0.9, 500, vocabulary=HAN, space="") >= 0.99
    assert share_found(tmp_path, 0.33, 500, vocabulary=HAN, space="") == 0


def test_case_accents_and_punctuation_make_no_difference_and_short_texts_stay(tmp_path):
    texts = ["Café costs 3.50 in Köln today", "cafe, costs ٣,٥٠ in KOLN: today!", "only four words here"]
    assert clean(tmp_path, [*texts, texts[2]], near_duplicates=True).texts() == [texts[0], texts[2], texts[2]]


def test_tables_and_sums_with_other_numbers_are_no_near_copies(tmp_path):
    draw = random.Random(1)

    def table(below, rows):
        return "day,low,high,rain,wind\n" + "\n".join(
            ",".join(str(draw.randrange(below)) for _ in range(5)) for _ in range(rows)
        )

    tables = [table(below, rows) for below, rows in [(1000, 30), (2, 200), (5, 2000)] for _ in range(10)]
    sums = [f"What is {a} + {b}? It is {a + b}." for a in range(10, 30) for b in range(10, 30)]
    edited = [f"{text}\n1,0,1,1,0" for text in tables]
    assert clean(tmp_path, tables + sums + edited, near_duplicates=True).texts() == tables + sums


@pytest.mark.kernel
def test_shards_workers_and_memory_change_nothing(tmp_path, monkeypatch):
    texts = [pair(seed, jaccard)[1] for jaccard in (0.7, 0.76, 0.8, 0.8) for seed in range(150)]
    settings = {"near_duplicates": True, "deduplicate": True, "validation": 0.2}
    whole = clean(tmp_path, texts, **settings)
    expected = whole.texts(), whole.texts("validation"), whole.dropped
    assert whole.dropped["duplicate"] >= 150 and whole.dropped["near_duplicate"] > 100
    for module, name, value in [
        (near_copies, "_KEYS_AT_ONCE", 64),
        (near_copies, "_WINDOW_DOCUMENTS", 33),
        (near_copies, "_SLOT_BYTES", 10**6),
        (copies, "_BYTES_PER_DOCUMENT", 10**9),
        (hashes, "_SORT_BYTES_PER_DOCUMENT", 10**6),
    ]:
        monkeypatch.setattr(module, name, value)
    cut = clean(tmp_path, texts[:222], texts[222:], shard_size="40kB", workers=2, memory="1GB", **settings)
    assert (cut.texts(), cut.texts("validation"), cut.dropped) == expected


def test_a_large_cluster_keeps_its_first_and_is_reported(tmp_path):
    texts = [
        document(1),
        *(f"the same old notice{'!' * (number % 9)} again" for number in range(150_000)),
        document(1, "x"),
    ]
    cleaned = clean(tmp_path, texts, near_duplicates=True)
    assert cleaned.texts() == texts[:2]
    assert [cluster["copies"] for cluster in cleaned.report["provenance"]["clusters"]] == [149_999, 1]


@pytest.mark.parametrize("settings", [{"near_duplicates": True}, {"near_duplicates": True, "deduplicate": True}])
def test_a_given_validation_document_beats_its_copies_in_train(tmp_path, settings):
    held_out = [document(1), document(2), "a short one"]
    given = Source(save(tmp_path / "held.parquet", held_out), split="validation")
    cleaned = clean(tmp_path, [document(1, "x"), document(2), document(3), "a short one"], given, **settings)
    assert (cleaned.texts(), cleaned.texts("validation")) == ([document(3)], held_out)


def test_no_near_copy_of_a_drawn_validation_document_stays_in_a_source_that_keeps_its_copies(tmp_path):
    first = Source(save(tmp_path / "a.parquet", [document(seed) for seed in range(60)]), near_duplicates=True)
    cleaned = clean(tmp_path, first, [document(seed, "x") for seed in range(60)], validation=0.3)
    train, validation = ({text[:100] for text in cleaned.texts(split)} for split in ("train", "validation"))
    assert train.isdisjoint(validation) and len(train | validation) == 60 and len(cleaned.texts()) == 2 * len(train)


def test_sources_with_different_validation_shares_leak_no_copy(tmp_path):
    texts = [document(seed) for seed in range(40)]
    cleaned = clean(tmp_path, texts, Source(save(tmp_path / "b.parquet", texts), validation=0.5))
    assert set(cleaned.texts()).isdisjoint(cleaned.texts("validation"))
    assert cleaned.dropped == {"duplicate": len(cleaned.texts("validation"))}
    assert "clean" not in [stage["name"] for stage in cleaned.report["stages"]]


def test_a_train_split_that_is_all_held_out_is_refused(tmp_path):
    given = Source(save(tmp_path / "held.parquet", [document(1)]), split="validation")
    with pytest.raises(TokenmillError, match=r"No document is left in the train split \(duplicate: 1\)"):
        clean(tmp_path, [document(1)], given, deduplicate=True)


@pytest.mark.parametrize("setting", ["deduplicate", "near_duplicates"])
def test_only_a_source_that_asks_loses_its_copies(tmp_path, setting):
    old = [document(1), document(1)]
    new = Source(save(tmp_path / "new.parquet", [document(1), document(2), document(2)]), **{setting: True})
    assert clean(tmp_path, old, new).texts() == [*old, document(2)]


@pytest.mark.parametrize("setting", ["deduplicate", "near_duplicates"])
def test_a_document_is_not_lost_as_the_copy_of_a_dropped_one(tmp_path, setting):
    short = "a text that is too short for the rules"
    strict = Source(save(tmp_path / "strict.parquet", [short, document(1)]), quality="gopher")
    cleaned = clean(tmp_path, strict, [short, short], **{setting: True})
    assert cleaned.texts() == [document(1), short] and sum(cleaned.dropped.values()) == 2


def test_each_copy_names_an_original_that_stays(tmp_path, capsys):
    first = [document(1), None, document(2), document(1)]
    second = [document(2, "x"), document(2, "x"), document(1), document(1)]
    cleaned = clean(tmp_path, first, second, deduplicate=True, near_duplicates=True)
    found = {}
    for reason in ("duplicate", "near_duplicate"):
        main(["show", str(cleaned.out), "--dropped", reason, "--json"])
        rows = map(json.loads, capsys.readouterr().out.splitlines())
        found[reason] = [(row["row"], row["duplicate_of"]["row"]) for row in rows]
    assert found == {"duplicate": [(3, 0), (1, 2), (2, 0), (3, 0)], "near_duplicate": [(0, 2)]}


def test_a_drawn_validation_document_yields_to_its_copy_in_a_given_test_split(tmp_path):
    texts = [document(seed) for seed in range(60)]
    given = Source(save(tmp_path / "held.parquet", texts[:30]), split="test")
    cleaned = clean(tmp_path, texts, given, validation=0.5)
    assert cleaned.texts("test") == texts[:30]
    assert sorted(cleaned.texts() + cleaned.texts("validation")) == sorted(texts[30:])
