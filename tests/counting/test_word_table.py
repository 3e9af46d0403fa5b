"""The count and merge stages: the same table whatever the means, weights, and reduction."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenmill
from tests.pipelines import tokenizer_with
from tests.stages import perform, plan_of
from tests.texts import SAMPLE, sample_texts
from tokenmill.core.kernels.strings import strings_of_texts
from tokenmill.core.workspace.budget import Budget
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import StepContext
from tokenmill.core.workspace.store import Workspace
from tokenmill.learning.counting.merging import TableLimit
from tokenmill.learning.counting.summing import CountSummer
from tokenmill.learning.counting.table import SHARD_SCHEMA, TABLE_NAME, count_writer, read_counts, read_table
from tokenmill.tokenizer.loading import load_base
from tokenmill.units import GB, MB


def merged(run, sources, like="gpt2", **settings):
    plan = plan_of(run, list(sources), load_base(like), **settings)
    return perform(run, plan, "download", "select", "count", "merge").stages[-1].record


def table_of(run, sources, like="gpt2", **settings):
    return read_table(merged(run, sources, like, **settings).path(TABLE_NAME)).to_counts()


def saved(path, texts, rows_per_group=None):
    pq.write_table(pa.table({"text": texts}), path, row_group_size=rows_per_group)
    return path


def proteins(count):
    chooser = random.Random(0)
    return ["".join(chooser.choices("ACDEFGHIKLMNPQRSTVWY", k=chooser.randint(100, 700))) for _ in range(count)]


@pytest.mark.parametrize("pipeline", ["bert", "whitespace, stripped", "metaspace, NFKC", "scripts"])
def test_the_table_holds_the_words_of_the_tokenizer_in_order(run, pipeline):
    tokenizer = tokenizer_with(pipeline)
    normalize = tokenizer.normalizer.normalize_str if tokenizer.normalizer else str
    words = (word for text in sample_texts() for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(normalize(text)))
    table = table_of(run, [SAMPLE], tokenizer, shard_size="300KB")
    assert table == Counter(map(str.encode, words))
    assert list(table) == sorted(table)
    assert run.log.stages["count"].facts["tier"] == {"bert": 1, "scripts": 3}.get(pipeline, 2)


def test_counting_that_outgrows_its_memory_spills_and_drops_nothing(tmp_path):
    words = ["".join(chr(97 + int(digit)) for digit in str(number)) for number in range(700_000)]
    source = saved(
        tmp_path / "words.parquet", [" " + " ".join(words[i : i + 100]) for i in range(0, len(words), 100)] * 2
    )
    run = Run(Workspace.open(tmp_path / "workspace"), Budget(GB, 400 * MB, workers=4, cores=4))
    table = read_table(merged(run, [source]).path(TABLE_NAME))
    assert sum(record.timing.spilled_bytes for record in run.log.stages["count"].records) > 0
    assert len(table.counts) == len(words) and set(table.counts) == {2}


def added_up(context, batches, memory=GB):
    found = list(CountSummer(context, memory)(batches))
    words = [word for some, _ in found for word in some.to_arrow().to_pylist()]
    return list(zip(words, np.concatenate([counts for _, counts in found]).tolist(), strict=True))


def test_sums_have_64_bits(tmp_path):
    batch = strings_of_texts(["ab", "cd"]), np.array([2**40, 5])
    assert added_up(StepContext(tmp_path), [batch] * 3) == [(b"ab", 3 * 2**40), (b"cd", 15)]


def test_a_shard_can_hold_a_count_of_over_32_bits(tmp_path):
    with count_writer(tmp_path / "counts", SHARD_SCHEMA) as writer:
        writer.write(strings_of_texts(["ab", "cd", "ef"]), np.array([2**33 + 7, 2**32 - 1, 2**32]))
    sums = added_up(StepContext(tmp_path), read_counts(tmp_path / "counts"))
    assert sums == [(b"ab", 2**33 + 7), (b"cd", 2**32 - 1), (b"ef", 2**32)]


@pytest.mark.parametrize("memory", [0, 20_000, MB])
def test_sums_that_spill_are_merged_in_as_many_rounds_as_the_memory_takes(tmp_path, monkeypatch, memory):
    monkeypatch.setattr("tokenmill.learning.counting.table._BATCH_BYTES", 300)
    chooser = random.Random(0)
    words = [*(str(number) * (1 + number % 7) for number in range(150)), "7" * 2000]
    parts = [chooser.choices(words, k=chooser.randint(1, 60)) for _ in range(40)]
    context = StepContext(tmp_path)
    sums = added_up(context, [(strings_of_texts(part), np.ones(len(part), np.int64)) for part in parts], memory)
    assert sums == sorted(Counter(word.encode() for part in parts for word in part).items())
    assert context.timing.spilled_bytes and not list(tmp_path.iterdir())


def test_weights_multiply_the_counts_and_read_no_text_again(run, tmp_path):
    sources = [
        saved(tmp_path / "a.parquet", ["cat", "cat", "both"]),
        saved(tmp_path / "b.parquet", ["dog", "both"] * 2),
    ]
    assert table_of(run, sources) == {b"both": 3, b"cat": 2, b"dog": 2}
    assert table_of(run, sources, weights=[1, 3]) == {b"both": 7, b"cat": 2, b"dog": 6}
    assert table_of(run, sources, weights=[0.2, 0.3]) == {b"both": 4, b"cat": 2, b"dog": 3}
    assert table_of(run, sources, weights=[0, 5]) == {b"both": 2, b"dog": 2}
    assert [record.cached for record in run.log.stages["count"].records] == [False] * 2 + [True] * 6


@pytest.mark.parametrize(
    ("weights", "message"), [([1], "has 1 for 2 sources"), ([0, 0], "above 0"), ([1, 1e9], "100,000 times")]
)
def test_weights_that_cannot_be_applied_are_refused(weights, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        tokenmill.train([SAMPLE, SAMPLE], weights=weights)


def test_a_reduced_table_keeps_frequent_words_and_makes_up_for_rare_ones(run):
    whole = table_of(run, [SAMPLE])
    reduced = table_of(run, [SAMPLE], max_table_size="100KB")
    assert 90_000 < sum(map(len, reduced)) <= 100_000
    threshold = min(reduced.values())
    assert {word: count for word, count in whole.items() if count > threshold}.items() <= reduced.items()
    assert sum(reduced.values()) == pytest.approx(sum(whole.values()), rel=0.01)
    rare = sum(len(word) * count for word, count in whole.items() if count < threshold)
    share = run.log.stages["merge"].facts["reduced_share"]
    assert share == pytest.approx(rare / sum(len(word) * count for word, count in whole.items()), abs=0.005)
    assert any(f"{share:.1%} of the text" in warning for warning in run.log.warnings)


def test_unspaced_text_is_cut_and_sampled_the_same_for_any_shards(run, tmp_path):
    texts = [*proteins(3000), "中" * 5000]
    source = saved(tmp_path / "proteins.parquet", texts, 100)
    tables = [table_of(run, [source], "gemma", max_table_size="300KB", shard_size=size) for size in ("200KB", "1GB")]
    assert tables[0] == tables[1]
    assert max(map(len, tables[0])) == 256 and tables[0]["中".encode() * 85] == 5000 // 85
    text_bytes = sum(len(word) * count for word, count in tables[0].items())
    assert text_bytes == pytest.approx(len("".join(texts).encode()), rel=0.1)


def test_a_corpus_without_words_is_refused():
    with pytest.raises(tokenmill.TokenmillError, match="no words to train on"):
        tokenmill.train(iter(["<|endoftext|>"]))


@pytest.mark.parametrize(("pipeline", "named"), [("scripts", r"big\.parquet.*document 2 "), ("albert", "begins 'xxx")])
def test_a_text_that_tokenizers_cannot_take_in_the_budget_is_refused_by_name(tmp_path, pipeline, named):
    source = saved(tmp_path / "big.parquet", ["small", "x" * 3_000_000])
    with pytest.raises(tokenmill.TokenmillError, match=f"{named}.*Raise --memory"):
        tokenmill.train(source, like=tokenizer_with(pipeline), memory="1GB")


@pytest.mark.parametrize("like", ["gpt2", "t5"])
def test_counts_that_are_added_up_in_parts_give_the_same_table(run, monkeypatch, like):
    whole = table_of(run, [SAMPLE], like)
    monkeypatch.setattr("tokenmill.tasks.merge._FILES_PER_STEP", 3)
    monkeypatch.setattr("tokenmill.tasks.merge._SPLIT_BYTES", 10_000)
    monkeypatch.setattr("tokenmill.learning.counting.table._BATCH_BYTES", 5000)
    assert table_of(run, [SAMPLE], like, shard_size="150KB") == whole
    labels = [record.label for record in run.log.stages["merge"].records]
    assert any(label.startswith("add words, group 2") for label in labels)
    assert any(label.startswith("split part 2") for label in labels) == (like == "t5")


def test_counts_that_outgrow_the_table_in_memory_give_the_same_file(run, monkeypatch):
    in_memory = merged(run, [SAMPLE]).files[TABLE_NAME].hash
    monkeypatch.setattr("tokenmill.learning.counting.summing.ChunkTable.outgrows", lambda table, *_: table.size > 5000)
    spilled = merged(run, [SAMPLE], shard_size="500KB")
    assert spilled.timing.spilled_bytes and spilled.files[TABLE_NAME].hash == in_memory


@pytest.mark.parametrize(
    ("given", "is_unigram", "words", "size", "most"),
    [
        (None, False, 6_400_000, 150 * MB, 150 * MB),
        (None, False, 400_000, 150 * MB, 96 * MB),
        (None, False, 20_000_000, 250 * MB, 96 * MB),
        (None, True, 6_400_000, 150 * MB, 96 * MB),
        (50 * MB, False, 6_400_000, 150 * MB, 50 * MB),
    ],
)
def test_by_default_a_large_table_of_ordinary_words_stays_whole(given, is_unigram, words, size, most):
    assert TableLimit(given, is_unigram).most_bytes(words, size) == most
