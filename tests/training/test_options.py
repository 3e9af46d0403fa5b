"""Sizes and limits, through `tokenmill.train`."""

import gc
import json
from collections import Counter
from unittest import mock

import pytest

import tokenmill
from tests.training.texts import ENGLISH, ids_of, learned_tokens, never_read, spec_of
from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.learning import families

pytestmark = pytest.mark.filterwarnings("error::tokenmill.errors.TokenmillWarning")
KINDS = ["gpt2", "gemma", "bert", "t5", "suffix", "words"]


def saved(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", KINDS)
def test_each_of_several_sizes_equals_a_training_of_its_own(name, english, bases, tmp_path):
    largest = tokenmill.train(english, like=bases[name], vocab_size="1k,400,700", out=tmp_path)
    assert len(largest) == 1024
    assert saved(tmp_path / "tokenizer") == saved(tmp_path / "tokenizer-1024")
    for size in (400, 700):
        alone = tokenmill.train(english, like=bases[name], vocab_size=size)
        assert len(alone) == size
        cut = json.loads((tmp_path / f"tokenizer-{size}" / "tokenizer.json").read_bytes())
        assert cut["model"] == spec_of(alone)["model"]


def test_several_sizes_take_one_training_and_a_rerun_none(english):
    with mock.patch.object(families, "learn_merges", wraps=families.learn_merges) as learn:
        for _ in range(2):
            tokenmill.train(english, vocab_size=[300, 400, 500])
    assert learn.call_count == 1


@pytest.mark.parametrize(("like", "least"), [("gpt2", 257), ("llama3", 261), ("gemma", 263)])
def test_a_size_below_the_bytes_is_refused_before_any_text_is_read(like, least, english):
    with pytest.raises(TokenmillError, match=f"50 is too small .* --vocab-size {least}"):
        tokenmill.train(never_read(), like=like, vocab_size=[50, 1000])
    tokenizer = tokenmill.train(english, like=like, vocab_size=least)
    assert len(tokenizer) == least
    assert tokenizer.decode(ids_of(tokenizer, "a 🦙 b")) == "a 🦙 b"


@pytest.mark.parametrize("like", ["bert", "t5"])
def test_a_size_below_the_texts_characters_is_refused(like, english):
    with pytest.raises(TokenmillError, match="too small for this text.*--limit-alphabet"):
        tokenmill.train(english, like=like, vocab_size=110)
    assert gc.isenabled()


@pytest.mark.parametrize("name", KINDS)
def test_too_little_text_is_warned_of_on_a_rerun_too(name, bases):
    for _ in range(2):
        with pytest.warns(TokenmillWarning, match="tokens, not 5,000") as caught:
            tokenizer = tokenmill.train(iter(["a few words"]), like=bases[name], vocab_size=5000)
        assert f"has {len(tokenizer)} tokens" in str(caught.pop(TokenmillWarning).message)


@pytest.mark.parametrize("name", KINDS)
def test_the_longest_token_is_inclusive(name, english, bases):
    tokenizer = tokenmill.train(english, like=bases[name], vocab_size=600, max_token_length=4)
    assert max(map(len, learned_tokens(tokenizer))) == 4


def test_a_bounded_word_piece_has_only_tokens_that_occur(english):
    with pytest.warns(TokenmillWarning, match="loosen --max-token-length"):
        tokenizer = tokenmill.train(english, like="bert", vocab_size=9000, max_token_length=3)
    text = tokenizer.backend_tokenizer.normalizer.normalize_str(" ".join(ENGLISH))
    tokens = learned_tokens(tokenizer)
    assert len(tokens) > 500
    assert not [token for token in tokens if token not in text]


@pytest.mark.parametrize("name", KINDS)
def test_nothing_rarer_than_the_least_frequency_is_learned(name, bases):
    with pytest.warns(TokenmillWarning, match="loosen --min-frequency"):
        tokenizer = tokenmill.train(iter(["ab"] * 5 + ["xy"] * 4), like=bases[name], vocab_size=400, min_frequency=5)
    tokens = {token.lstrip("▁") for token in learned_tokens(tokenizer)}
    assert tokens - {"a"} == {"ab"}


@pytest.mark.parametrize("name", ["gemma", "bert", "t5", "suffix", "words"])
def test_a_limited_alphabet_has_the_most_frequent_characters(name, bases):
    texts = [" ".join(text.lower().encode("ascii", "ignore").decode().split()) for text in ENGLISH]
    tokenizer = tokenmill.train(iter(texts), like=bases[name], vocab_size=400, limit_alphabet=15)
    counts = Counter("".join(texts).replace(" ", "▁" if name in ("gemma", "t5") else ""))
    assert set("".join(learned_tokens(tokenizer))) == {character for character, _ in counts.most_common(15)}
    assert tokenizer.decode(ids_of(tokenizer, "z")).strip() == ("z" if name == "gemma" else tokenizer.unk_token)


def test_a_limit_on_a_byte_alphabet_is_refused(english):
    with pytest.raises(TokenmillError, match="--limit-alphabet has no effect on gpt2"):
        tokenmill.train(never_read(), vocab_size=400, limit_alphabet=15)
    with pytest.raises(TokenmillError, match="--limit-alphabet has no effect"):
        tokenmill.extend(never_read(), tokenmill.train(english, vocab_size=400), new_tokens=9, limit_alphabet=15)


@pytest.mark.parametrize("name", KINDS)
def test_new_special_tokens_follow_the_bases_own_inside_the_size(name, english, bases):
    special = ["<|tool|>", "<a, b>"]
    tokenizer = tokenmill.train(english, like=bases[name], vocab_size=500, special_tokens=[*special, special[0]])
    last = len(tokenizer.get_added_vocab()) - 1
    assert ids_of(tokenizer, "".join(special)) == [last - 1, last]
    assert tokenizer.all_special_tokens[-2:] == special
    assert len(tokenizer) == 500


def test_an_empty_special_token_is_refused(english):
    with pytest.raises(TokenmillError, match="cannot be empty"):
        tokenmill.train(english, special_tokens=[""])
