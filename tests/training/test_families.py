"""Whole tokenizers of every family, through `tokenmill.train`."""

import io
import json
import re
from collections import Counter

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

import tokenmill
from tests.training.texts import AWKWARD, ENGLISH, HELD_OUT, TRAINING, ids_of, learned_tokens, spec_of, write_texts
from tokenmill.errors import TokenmillWarning
from tokenmill.tokenizer.loading import load_base, to_transformers
from tokenmill.tokenizer.presets import PRESETS

pytestmark = pytest.mark.filterwarnings("error::tokenmill.errors.TokenmillWarning")
MARKERS = {"llama3": ["<|begin_of_text|>", "a"], "gemma": ["<bos>", "a"], "bert": ["[CLS]", "a", "[SEP]"]}


@pytest.mark.parametrize("like", PRESETS)
def test_a_preset_trains_to_its_size_and_reloads(like, english, tmp_path):
    tokenizer = tokenmill.train(english, like=like, vocab_size=1000, out=tmp_path)
    assert sorted(tokenizer.get_vocab().values()) == list(range(1000))
    assert len(tokenizer) == 1000
    expected = (MARKERS | {"t5": ["▁a", "</s>"]}).get(like, ["a"])
    assert tokenizer.convert_ids_to_tokens(tokenizer("a")["input_ids"]) == expected
    tokenizer.save_pretrained(tmp_path / "again")
    texts = HELD_OUT[::10] + AWKWARD
    for folder in ("tokenizer", "again"):
        reloaded = AutoTokenizer.from_pretrained(tmp_path / folder)
        assert dict(reloaded(texts)) == dict(tokenizer(texts))
        assert reloaded.special_tokens_map == tokenizer.special_tokens_map
        assert reloaded.padding_side == ("left" if like == "gemma" else "right")
    if like not in ("bert", "t5"):
        assert tokenizer.batch_decode(ids_of(tokenizer, texts)) == texts


def test_byte_tokens_are_ordinary_tokens_inside_the_size(english):
    tokenizer = tokenmill.train(english, like="gemma", vocab_size=600)
    assert tokenizer.tokenize("🦙") == ["<0xF0>", "<0x9F>", "<0xA6>", "<0x99>"]
    assert tokenizer.decode(tokenizer("the 🦙 cat")["input_ids"], skip_special_tokens=True) == "the 🦙 cat"
    assert {f"<0x{byte:02X}>" for byte in range(256)} <= tokenizer.get_vocab().keys()
    assert len(tokenizer) == 600


def test_a_rare_character_leaves_its_id_to_a_merge():
    rare = [chr(code) for code in range(0x4E00, 0x4E00 + 500)]
    tokenizer = tokenmill.train(iter(["語語 abcdef"] * 50 + rare), like="gemma", vocab_size=6 + 256 + 15)
    assert tokenizer.tokenize("語語 abcdef") == ["語語", "▁abcdef"]
    assert not tokenizer.get_vocab().keys() & rare


def test_without_a_pre_tokenizer_no_token_reaches_across_words(english):
    tokens = learned_tokens(tokenmill.train(english, like="gemma", vocab_size=2000))
    assert "▁the" in tokens
    assert not [token for token in tokens if re.search(r"[^▁\s]▁|\d", token)]


@pytest.mark.parametrize("like", ["gpt2", "gemma", "t5"])
def test_no_piece_of_a_special_token_is_learned(like):
    with pytest.warns(TokenmillWarning, match="nothing more to learn"):
        tokenizer = tokenmill.train(
            iter(["hi<|endoftext|>yo"] * 9), like=like, vocab_size=400, special_tokens=["<|endoftext|>"]
        )
    assert {token.lstrip("▁") for token in learned_tokens(tokenizer)} - set("hy") == {"hi", "yo"}


def test_text_never_becomes_a_byte_token():
    base = Tokenizer(models.BPE(byte_fallback=True))
    base.pre_tokenizer, base.decoder = pre_tokenizers.WhitespaceSplit(), decoders.ByteFallback()
    with pytest.warns(TokenmillWarning, match="nothing more to learn"):
        tokenizer = tokenmill.train(iter(["<0x41>"] * 9), like=base, vocab_size=300)
    assert tokenizer.decode(ids_of(tokenizer, "<0x41>")) == "<0x41>"


def test_word_level_keeps_the_most_frequent_words(english, bases):
    tokenizer = tokenmill.train(english, like=bases["words"], vocab_size=300)
    counts = Counter(word for text in ENGLISH for word in text.split())
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    assert tokenizer.convert_ids_to_tokens(range(300)) == ["<unk>", *ranked[:299]]
    assert tokenizer.tokenize("the 🦙") == ["the", "<unk>"]


def test_unigram_can_fall_back_to_bytes(english, bases):
    tokenizer = tokenmill.train(english, like=bases["unigram-bytes"], vocab_size=700)
    assert len(tokenizer) == 700
    assert tokenizer.tokenize("the 🦙") == ["the", "<0xF0>", "<0x9F>", "<0xA6>", "<0x99>"]


def test_unigram_can_be_byte_level(english):
    base = Tokenizer(models.Unigram())
    base.pre_tokenizer, base.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = tokenmill.train(english, like=base, vocab_size=700)
    assert len(tokenizer) == 700
    assert tokenizer.batch_decode(ids_of(tokenizer, AWKWARD)) == AWKWARD


@pytest.mark.parametrize(("name", "limit"), [("bert", None), ("t5", None), ("suffix", None), ("gemma", 40)])
def test_the_bytes_are_the_same_however_the_work_is_divided(name, limit, english, bases, tmp_path):
    files = set()
    for number, means in enumerate([{"workers": 1, "memory": "800MB"}, {"workers": 3, "shard_size": "20KB"}]):
        out, workspace = tmp_path / f"out-{number}", tmp_path / f"workspace-{number}"
        options = {"limit_alphabet": limit, "out": out, "workspace": workspace} | means
        tokenmill.train(english, like=bases[name], vocab_size=900, **options)
        files.add((out / "tokenizer" / "tokenizer.json").read_bytes())
    assert len(files) == 1


def test_a_pattern_that_cuts_marks_is_warned_of():
    punjabi = ["ਪੰਜਾਬੀ"] * 9
    with pytest.warns(TokenmillWarning, match="cuts combining marks.*--like multilingual"):
        assert len(ids_of(tokenmill.train(iter(punjabi), like="gpt2", vocab_size=265), "ਪੰਜਾਬੀ")) >= 6
    assert len(ids_of(tokenmill.train(iter(punjabi), like="multilingual", vocab_size=270), "ਪੰਜਾਬੀ")) == 1


def test_the_report_names_the_model_and_its_size(english, tmp_path):
    tokenmill.train(english, like="bert", vocab_size=500, out=tmp_path)
    [stage] = [s for s in json.loads((tmp_path / "report.json").read_text())["stages"] if s["name"] == "train"]
    assert (stage["facts"]["model"], stage["facts"]["vocab_sizes"]) == ("WordPiece", [500])


@pytest.fixture(scope="module")
def training_file(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("texts") / "training.jsonl", TRAINING)


def held_out_tokens(tokenizer):
    return sum(map(len, ids_of(tokenizer, HELD_OUT)))


@pytest.mark.parametrize("like", ["bert", "t5"])
def test_held_out_text_is_no_longer_than_with_tokenizers(like, training_file):
    theirs = to_transformers(load_base(like)).train_new_from_iterator([TRAINING], 3000, show_progress=False)
    ours = tokenmill.train(training_file, like=like, vocab_size=3000)
    assert len(ours) == len(theirs)
    assert spec_of(ours)["model"]["type"] == spec_of(theirs)["model"]["type"]
    assert held_out_tokens(ours) <= 1.01 * held_out_tokens(theirs)


def test_held_out_text_is_no_longer_than_with_sentencepiece(training_file):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING),
        model_writer=model,
        model_type="bpe",
        vocab_size=3000,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        max_sentence_length=1 << 20,
        num_threads=1,
        minloglevel=2,
    )
    theirs = sum(map(len, sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(HELD_OUT)))
    assert held_out_tokens(tokenmill.train(training_file, like="gemma", vocab_size=3000)) <= 1.01 * theirs
