import json
import random
from collections import Counter

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

import tokenmill
from tests.texts import SAMPLE, awkward_texts, sample_texts, shuffled_awkward_texts
from tests.training.reference_merges import reference_merges
from tokenmill.core.kernels.strings import strings_of_texts
from tokenmill.job import make_job
from tokenmill.learning.superwords import sample
from tokenmill.tokenizer.loading import load_trained
from tokenmill.tokens.encoding.document_shards import ShardEncoder
from tokenmill.tokens.encoding.markers import plan_layout
from tokenmill.tokens.encoding.superword_encoder import SuperwordEncoder
from tokenmill.units import GB

pytestmark = pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
BOS = "<|begin_of_text|>"
NUMBERS = ("1234567", "½123", "١٢٣٤", " of the", BOS)


def model_of(tokenizer):
    return json.loads(tokenizer.backend_tokenizer.to_str())["model"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    texts = iter(sample_texts() + shuffled_awkward_texts(2000, *NUMBERS))
    return tokenmill.train(
        texts, like="llama3", vocab_size=4000, superwords=0.4, workspace=tmp_path_factory.mktemp("w")
    )


@pytest.fixture(scope="module")
def encoder(trained):
    backend = Tokenizer.from_str(trained.backend_tokenizer.to_str())
    backend.add_tokens([AddedToken("hello", rstrip=True)])
    base = load_trained(backend)
    return ShardEncoder(base, plan_layout(base, make_job({}))[0])


def check_equal_ids(encoder, texts):
    documents, fast = strings_of_texts(texts), encoder.fast()
    assert isinstance(fast, SuperwordEncoder)
    found, expected = fast(documents, GB), encoder.slow(documents, GB)
    assert np.array_equal(found.ids, expected.ids) and np.array_equal(found.offsets, expected.offsets)
    assert found.special_tokens == expected.special_tokens


@pytest.mark.kernel
@settings(max_examples=60)
@given(awkward_texts(*NUMBERS))
def test_the_compiled_encoder_equals_tokenizers(encoder, texts):
    check_equal_ids(encoder, texts)


def test_it_does_so_on_real_text_too(encoder):
    check_equal_ids(encoder, sample_texts() + shuffled_awkward_texts(5000, *NUMBERS, seed=1) + [BOS, "7"])


def test_any_text_round_trips(trained):
    texts = sample_texts()[::20] + shuffled_awkward_texts(1000, *NUMBERS, seed=2)
    assert trained.batch_decode(trained(texts, add_special_tokens=False)["input_ids"]) == texts


@pytest.mark.parametrize("limits", [{}, {"max_token_length": 9}, {"min_frequency": 4}])
def test_the_second_phase_equals_the_reference(limits):
    texts = [text[:500] for text in sample_texts()[::60]] + ["in 12345 of<|endoftext|> the cases"] * 5
    ordinary = tokenmill.train(iter(texts), vocab_size=420, superwords=1 / 6, **limits)
    model, cut = model_of(ordinary), ordinary.backend_tokenizer.pre_tokenizer.pre_tokenize_str
    tokens, ids = sorted(model["vocab"], key=model["vocab"].get), model["vocab"]
    merges = [(ids[left], ids[right]) for left, right in model["merges"]]
    words = Counter(word for text in texts for part in text.split("<|endoftext|>") for word, _ in cut(part))
    first = 350 - 257
    expected = reference_merges(words, tokens=tokens[:350], vocab_size=420, merges=merges[:first], **limits)
    assert (tokens, merges[first:]) == (expected.tokens, expected.merges)
    spans = ["Ġ" in token.lstrip("ĠĊĉ") for token in tokens]
    assert any(spans[350:]) and not any(spans[:350])


def test_the_result_opens_needs_fewer_tokens_and_is_tokenized_fast(tmp_path):
    tokenmill.run(SAMPLE, tmp_path, vocab_size=12000, superwords=0.3)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    ids = tokenizer(sample_texts())["input_ids"]
    assert len(tokenizer) == 12000 and list(datasets.load_from_disk(tmp_path / "dataset")["train"]["input_ids"]) == ids
    plain = tokenmill.train(SAMPLE, vocab_size=12000)(sample_texts())["input_ids"]
    assert sum(map(len, ids)) < 0.95 * sum(map(len, plain))
    stages = {stage["name"]: stage for stage in json.loads((tmp_path / "report.json").read_text())["stages"]}
    assert (stages["tokenize"]["facts"]["tier"], stages["tokenize"]["facts"]["redone_shards"]) == (1, 0)


def test_a_new_share_reads_no_text_again(tmp_path):
    for share in (0.2, 0.3):
        tokenmill.train(SAMPLE, vocab_size=1000, superwords=share, out=tmp_path)
    redone = {s["name"]: s["tasks"] - s["cached"] for s in json.loads((tmp_path / "report.json").read_text())["stages"]}
    assert (redone["count"], redone["merge"], redone["train"]) == (0, 0, 1)


def test_shards_workers_and_memory_change_nothing_but_the_seed_does(monkeypatch, tmp_path):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 300_000)
    means = [{"workers": 1}, {"workers": 2, "shard_size": "70KB", "memory": "1GB"}, {"seed": 1}]
    first, second, reseeded = (
        model_of(tokenmill.train(SAMPLE, vocab_size=2000, superwords=0.3, workspace=tmp_path / str(number), **given))
        for number, given in enumerate(means)
    )
    assert first == second != reseeded


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"like": "bert"}, "its model is WordPiece"),
        ({"like": "gemma"}, "does not work on bytes"),
        ({"vocab_size": 300}, "leaves 210 of 300"),
        ({"superwords": 1}, "superwords cannot be 1"),
    ],
)
def test_what_cannot_have_superwords_is_refused(options, message):
    with pytest.raises(tokenmill.TokenmillError, match=message):
        tokenmill.train(SAMPLE, **{"superwords": 0.3} | options)


def phrase_pages(letters, count):
    draw = random.Random(letters)
    words = ["".join(draw.choices(letters, k=5)) for _ in range(100)]
    phrases = [" ".join(draw.choices(words, k=2)) for _ in range(300)]
    return [" ".join(draw.choices(phrases, k=20)) for _ in range(count)]


def test_a_small_source_counts_by_its_share_and_leaves_the_others_whole(tmp_path):
    large, small = phrase_pages("abcdefghijk", 1100), phrase_pages("nopqrstuvwx", 1)
    sources = [tmp_path / "large.txt", tmp_path / "small.txt"]
    for path, pages in zip(sources, (large[100:], small), strict=True):
        path.write_text("\n".join(pages))
    plain, mixed = (
        tokenmill.train(sources, vocab_size=1100, superwords=0.4, **mix) for mix in ({}, {"shares": [0.9, 0.1]})
    )
    assert len(mixed.encode(" ".join(large[:100]))) < 1.2 * len(plain.encode(" ".join(large[:100])))
    assert len(mixed.encode(small[0])) < 20 < len(plain.encode(small[0]))


def test_the_others_share_the_room_that_a_small_source_leaves(monkeypatch, run, tmp_path):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 300_000)
    (tmp_path / "small.txt").write_text("a few words")
    tokenmill.train([SAMPLE, tmp_path / "small.txt"], vocab_size=400, superwords=0.1, shares=[0.5, 0.5])
    parts = run.workspace.root.glob(f"train/*/{sample.SAMPLE_NAME}")
    assert 150_000 < sum(len(texts.data) for part in parts for texts in sample.read_sample(part)) < 450_000
