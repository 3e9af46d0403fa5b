import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tokenmill
from tests.training.texts import AWKWARD, FOREIGN, HELD_OUT, ids_of, never_read, spec_of, write_texts
from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.learning.assembling import assemble, number_tokens
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.extension import extend_model
from tokenmill.learning.families import Limits, TrainingResources
from tokenmill.learning.initial_vocabulary import BYTE_TOKENS
from tokenmill.tokenizer.base import Base
from tokenmill.units import GB


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("texts") / "foreign.jsonl", FOREIGN[::2])


def new_tokens_in(out):
    return json.loads((out / "tokenizer" / "new_tokens.json").read_text())


def assert_is_extension(old, new, out, count):
    listing = new_tokens_in(out)
    assert (listing["format_version"], listing["old_size"], len(new)) == (1, len(old), len(old) + count)
    assert old.get_vocab().items() <= new.get_vocab().items()
    assert [token["id"] for token in listing["tokens"]] == list(range(len(old), len(new)))
    for token in listing["tokens"]:
        assert [piece.id for piece in new.backend_tokenizer.model.tokenize(token["token"])] == [token["id"]]
        assert old.decode(token["old_ids"]) == new.decode([token["id"]])
    texts = HELD_OUT[::3] + AWKWARD
    before, after = old(texts)["input_ids"], new(texts)["input_ids"]
    assert all(len(row) <= len(old_row) for row, old_row in zip(after, before, strict=True))
    parts = {token["id"]: token["old_ids"] for token in listing["tokens"]}
    assert [[part for token_id in row for part in parts.get(token_id, [token_id])] for row in after] == before
    assert sum(map(len, ids_of(new, FOREIGN[1::2]))) < 0.85 * sum(map(len, ids_of(old, FOREIGN[1::2])))
    assert AutoTokenizer.from_pretrained(out / "tokenizer")(texts)["input_ids"] == after
    assert (new.special_tokens_map, new.chat_template) == (old.special_tokens_map, old.chat_template)


@pytest.mark.parametrize("like", ["gpt2", "llama3", "gemma"])
def test_old_ids_stay_new_tokens_occur_and_no_text_grows(like, english, foreign, tmp_path):
    old = tokenmill.train(english, like=like, vocab_size=1000)
    old.add_tokens(["<added later>"])
    assert_is_extension(old, tokenmill.extend(foreign, old, new_tokens=500, out=tmp_path), tmp_path, 500)


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:AutoTokenizer splits text")
def test_a_hub_model_gains_languages(foreign, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    new = tokenmill.extend(foreign, name, new_tokens=500, out=tmp_path)
    old = PreTrainedTokenizerFast.from_pretrained(name)  # AutoTokenizer would drop the step that splits digits
    assert_is_extension(old, new, tmp_path, 500)


@pytest.mark.parametrize("like", ["gpt2", "o200k"])
def test_extending_on_the_same_text_gives_the_merges_of_a_larger_training(like, english):
    extended = tokenmill.extend(english, tokenmill.train(english, like=like, vocab_size=500), new_tokens=400)
    assert spec_of(extended) == spec_of(tokenmill.train(english, like=like, vocab_size=900))


def test_a_new_token_does_not_break_an_old_word():
    old = tokenmill.train(iter(["he"] * 9 + ["lo"] * 8 + ["hel"] * 7 + ["hello"]), vocab_size=261)
    new = tokenmill.extend(iter(["ell"] * 9), old, new_tokens=2)
    assert (new.tokenize("ell"), new.tokenize("hello")) == (["ell"], ["hello"])


@pytest.mark.kernel
@settings(max_examples=100)
@given(
    st.lists(st.text("ab", min_size=2, max_size=4), unique=True, max_size=12),
    st.dictionaries(st.text("abcé語", min_size=1, max_size=12), st.integers(1, 9), min_size=1, max_size=8),
    st.lists(st.text("abcé語🦙", max_size=20), max_size=5),
    st.integers(1, 25),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_the_promises_hold_for_any_merges(pieces, words, texts, count, ignore_merges, random):
    """As in a vocabulary converted from SentencePiece, the merges are every way to make a token, in any order."""
    tokens = ["a", "b", *pieces]
    merges = [(left, right) for left in tokens for right in tokens if left + right in tokens]
    random.shuffle(merges)
    old_ids = number_tokens([*BYTE_TOKENS, *tokens])
    old = Tokenizer(models.BPE(old_ids, merges, byte_fallback=True, ignore_merges=ignore_merges))
    base = Base("old", old.to_str())
    table = WordTable.from_counts({word.encode(): times for word, times in words.items()})
    model, _, new_tokens = extend_model(base, table, count, Limits(), TrainingResources(GB, 1), lambda made: None)
    new = Tokenizer.from_str(assemble(base, model))
    assert len(new_tokens) <= count
    assert new.get_vocab() == old_ids | {token["token"]: token["id"] for token in new_tokens}
    for token in new_tokens:
        assert new.encode(token["token"]).ids == [token["id"]]
    for text in [*texts, *words]:
        assert len(new.encode(text)) <= len(old.encode(text))


def test_a_new_special_token_counts_and_is_made_of_its_old_spelling(english, foreign, tmp_path):
    old = tokenmill.train(english, vocab_size=500)
    new = tokenmill.extend(foreign, old, new_tokens=10, special_tokens=["<|tool|>"], out=tmp_path)
    assert (len(new), ids_of(new, "<|tool|>")) == (510, [500])
    assert new_tokens_in(tmp_path)["tokens"][0] == {"id": 500, "token": "<|tool|>", "old_ids": ids_of(old, "<|tool|>")}
    with pytest.raises(TokenmillError, match="Raise --new-tokens"):
        tokenmill.extend(foreign, old, new_tokens=1, special_tokens=["<a>", "<b>"])


def test_too_little_text_is_warned_of(english):
    old = tokenmill.train(english, vocab_size=300)
    with pytest.warns(TokenmillWarning, match="gained 2 tokens, not 50"):
        assert len(tokenmill.extend(iter(["zqx"]), old, new_tokens=50)) == 302


@pytest.mark.parametrize(
    ("name", "what"), [("bert", "WordPiece"), ("t5", "Unigram"), ("words", "WordLevel"), ("suffix", "neither")]
)
def test_other_models_are_refused_before_any_text_is_read(name, what, english, bases):
    old = tokenmill.train(english, like=bases[name], vocab_size=400)
    with pytest.raises(TokenmillError, match=f"Only byte-level or byte-fallback BPE .*{what}.*tokenmill train"):
        tokenmill.extend(never_read(), old, new_tokens=10)


def test_no_new_token_gets_an_id_that_whisper_takes_for_a_timestamp(english):
    old = tokenmill.train(english, vocab_size=300)
    old.add_tokens(["<|notimestamps|>", "<|0.00|>"])
    with pytest.raises(TokenmillError, match="for a timestamp"):
        tokenmill.extend(never_read(), old, new_tokens=10)
    with pytest.raises(TokenmillError, match="for a timestamp"):
        tokenmill.train(never_read(), like=old)
    assert tokenmill.prune(english, old, vocab_size=280).convert_ids_to_tokens(279) == "<|0.00|>"
