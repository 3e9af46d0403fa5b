"""The compiled encoder gives the ids of `tokenizers`."""

import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, processors, trainers

from benchmarks.suites import HUB_TOKENIZERS
from tests.pipelines import PIPELINES, UNSPLIT_PIPELINES, tokenizer_with
from tests.texts import awkward_texts, sample_texts, shuffled_awkward_texts
from tokenmill.core.kernels.strings import strings_of_texts
from tokenmill.job import Job
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.loading import load_trained
from tokenmill.tokenizer.words import chunker
from tokenmill.tokens.encoding.document_shards import ShardEncoder
from tokenmill.tokens.encoding.markers import plan_layout
from tokenmill.units import GB

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
MODELS = {
    "bpe": lambda: (models.BPE(), trainers.BpeTrainer),
    "bpe, whole words": lambda: (models.BPE(ignore_merges=True), trainers.BpeTrainer),
    "bpe, unknown": lambda: (models.BPE(unk_token="<unk>", fuse_unk=True), trainers.BpeTrainer),
    "bpe, bytes": lambda: (models.BPE(unk_token="<unk>", byte_fallback=True), trainers.BpeTrainer),
    "wordpiece": lambda: (models.WordPiece(unk_token="<unk>", max_input_chars_per_word=12), trainers.WordPieceTrainer),
    "wordlevel": lambda: (models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer),
    "unigram": lambda: (models.Unigram(), trainers.UnigramTrainer),
}


@cache
def trained(pipeline, model="bpe", **settings):
    untrained, trainer = MODELS[model]()
    tokenizer = tokenizer_with(pipeline, untrained)
    special = ["<unk>", *BYTES] if model == "bpe, bytes" else ["<unk>"]
    settings |= {"unk_token": "<unk>"} if model == "unigram" else {}
    texts = [text[:300] for text in sample_texts()[::25]] + shuffled_awkward_texts(200, seed=1)
    tokenizer.train_from_iterator(
        texts, trainer(vocab_size=1300, special_tokens=special, show_progress=False, **settings)
    )
    spec = json.loads(tokenizer.to_str())
    return json.dumps(spec | {"added_tokens": spec["added_tokens"][:1]})


class Pair:
    def __init__(self, text, tier=None, **job):
        self.tokenizer = Tokenizer.from_str(text)
        self.tokenizer.encode_special_tokens = job.get("split_special_tokens", False)
        base = Base("test", self.tokenizer.to_str())
        encoder = ShardEncoder(base, plan_layout(base, Job(**job))[0])
        assert tier in (None, encoder.splitting.tier)
        self.encode = encoder.fast() or encoder.slow

    def check(self, texts, memory=GB):
        ids, offsets, _ = self.encode(strings_of_texts(texts), memory)
        for text, (start, end), encoding in zip(
            texts, pairwise(offsets), self.tokenizer.encode_batch_fast(texts), strict=True
        ):
            assert ids[start:end].tolist() == encoding.ids, repr(text)


@cache
def pair_of(pipeline, model):
    return Pair(trained(pipeline, model))


@pytest.mark.parametrize("pipeline", PIPELINES | UNSPLIT_PIPELINES)
def test_each_pipeline(pipeline):
    pair = Pair(trained(pipeline), tier=(PIPELINES | UNSPLIT_PIPELINES)[pipeline][0])
    pair.check(sample_texts()[::20] + shuffled_awkward_texts(2000, "<unk>"))


FAMILIES = [
    ("gpt2", "bpe"),
    ("llama3", "bpe, whole words"),
    ("gemma", "bpe, bytes"),
    ("llama2", "bpe, unknown"),
    ("metaspace", "bpe, bytes"),
    ("bert", "wordpiece"),
    ("gpt2", "wordpiece"),
    ("whitespace split", "wordlevel"),
    ("t5", "unigram"),
    ("gpt2", "unigram"),
]


@pytest.mark.parametrize(("pipeline", "model"), FAMILIES)
def test_each_model(pipeline, model):
    Pair(trained(pipeline, model), tier=1).check(sample_texts()[::5] + shuffled_awkward_texts(2000, "<unk>"))


@pytest.mark.kernel
@pytest.mark.parametrize(("pipeline", "model"), FAMILIES)
@settings(max_examples=30)
@given(texts=awkward_texts("<unk>", "a" * 40, "thethe" * 9))
def test_any_text(pipeline, model, texts):
    pair_of(pipeline, model).check(texts)


@pytest.mark.kernel
@settings(max_examples=60)
@given(
    words=st.lists(st.text("ab", min_size=1, max_size=90), min_size=1, max_size=8),
    picks=st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=16),
    order=st.randoms(use_true_random=False),
)
def test_bpe_with_merges_in_any_order(words, picks, order):
    tokens, merges = ["a", "b"], []
    for left, right in picks:
        merges.append((tokens[left % len(tokens)], tokens[right % len(tokens)]))
        tokens = list(dict.fromkeys([*tokens, "".join(merges[-1])]))
    order.shuffle(merges)
    model = models.BPE({token: number for number, token in enumerate(tokens)}, merges)
    Pair(tokenizer_with("gpt2", model).to_str(), tier=1).check(words)


TOKENS = ["<a>", "<a>b", "he", "hello", "a b", "\n", "  ", "é", "中", "▁", "_"]
added_tokens = st.builds(
    AddedToken,
    st.sampled_from(TOKENS),
    **dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], st.booleans()),
)


@pytest.mark.kernel
@pytest.mark.parametrize(
    "pipeline", ["gpt2, prefix space", "mistral", "llama2", "bert", "digits", "gpt2, NFKC", "digits, prefix space"]
)
@settings(max_examples=40)
@given(tokens=st.lists(added_tokens, min_size=1, max_size=4), as_text=st.booleans(), seed=st.integers(0, 99))
def test_added_tokens_of_every_flag(pipeline, tokens, as_text, seed):
    tokenizer = Tokenizer.from_str(trained(pipeline))
    # `tokenizers` itself panics where a token that strips is whitespace, or lies in whitespace that was stripped.
    if any(token.content.isspace() for token in tokens) and any(token.lstrip for token in tokens):
        tokens = [token for token in tokens if not token.content.isspace()]
    tokens = [token for token in tokens if not (token.content.isspace() and token.normalized and pipeline == "bert")]
    tokenizer.add_tokens(tokens)
    more = [token.content for token in tokens] * 3 + [" "] * 4
    Pair(tokenizer.to_str(), split_special_tokens=as_text).check(shuffled_awkward_texts(150, *more, seed=seed))


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
def test_small_blocks_a_full_cache_and_markers(dtype, monkeypatch):
    tokenizer = Tokenizer.from_str(trained("gpt2"))
    tokenizer.post_processor = processors.TemplateProcessing("a b $A b", special_tokens=[("a", 7), ("b", 9)])
    monkeypatch.setattr(chunker, "BLOCK_CHUNKS", 100)
    pair = Pair(tokenizer.to_str(), tier=1, dtype=dtype)
    pair.check(["<unk>", "<unk><unk>", *sample_texts()[::150], "中" * 1000, "<unk>"], memory=2_000_000)
    assert pair.encode.cache_resets > 0


def changed_model(text, **changes):
    spec = json.loads(text)
    return json.dumps(spec | {"model": spec["model"] | changes})


def test_what_the_compiled_models_cannot_do_goes_to_tokenizers():
    texts = sample_texts()[::40] + shuffled_awkward_texts(500)
    Pair(trained("bert", end_of_word_suffix="</w>"), tier=2).check(texts)
    Pair(trained("gemma", "bpe, whole words"), tier=3).check(texts)
    Pair(trained("gemma", "unigram"), tier=3).check(texts)
    Pair(changed_model(trained("gpt2"), dropout=1.0), tier=3).check(texts)
    unigram = json.loads(trained("t5", "unigram"))["model"]["vocab"] + [[token, 0.0] for token in BYTES]
    Pair(changed_model(trained("t5", "unigram"), vocab=unigram, byte_fallback=True), tier=1).check(texts)
    twice = Tokenizer.from_str(trained("gpt2"))
    twice.post_processor = processors.TemplateProcessing("$A a $A", special_tokens=[("a", 7)])
    Pair(twice.to_str(), tier=3).check(texts)


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
@pytest.mark.parametrize("name", HUB_TOKENIZERS)
def test_tokenizers_from_the_hub(name):
    base = load_trained(name)
    Pair(base.json, tier=1).check(sample_texts()[::3] + shuffled_awkward_texts(5000, *base.added_tokens[-3:]))
