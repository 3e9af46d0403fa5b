"""Folders of models, where transformers loads something other than the files say."""

import json
import sys

import pytest
import sentencepiece
import torch  # noqa: F401  With it loaded, no child process is started.
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

import tokenmill
from tests.training.texts import AWKWARD, ENGLISH, HELD_OUT, ids_of
from tokenmill import TokenmillError, TokenmillWarning
from tokenmill.tokenizer.loading import load_trained
from tokenmill.tokenizer.saving import keep_as_written

NUMBERS = [f"In {year} they sold {year * 37} of them." for year in range(1900, 2030)]


@pytest.fixture
def splits_digits(tmp_path):
    """Like SmolLM2: the file splits digits, and the class that it names does not."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<|endoftext|>"]}
    backend.train_from_iterator(["a  b  "], trainers.BpeTrainer(show_progress=False, **options))
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    return tmp_path


def number_tokens(tokenizer):
    return [token for token in tokenizer.get_vocab() if sum(map(str.isdigit, token)) > 1]


@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
@pytest.mark.parametrize("load", [str, AutoTokenizer.from_pretrained])
def test_training_and_extending_keep_the_steps_of_the_file(splits_digits, load):
    assert not number_tokens(tokenmill.extend(iter(NUMBERS), load(splits_digits), new_tokens=40))
    assert not number_tokens(tokenmill.train(iter(NUMBERS), like=load(splits_digits), vocab_size=300))


def test_an_object_that_its_user_changed_is_taken_as_it_is(splits_digits):
    changed = AutoTokenizer.from_pretrained(splits_digits, add_prefix_space=True)
    assert number_tokens(tokenmill.extend(iter(NUMBERS), changed, new_tokens=40))


def test_tokenizing_follows_autotokenizer_and_says_so(splits_digits):
    with pytest.warns(TokenmillWarning, match="splits text for .* differently"):
        base = load_trained(splits_digits)
    ids = AutoTokenizer.from_pretrained(splits_digits)("a  1")["input_ids"]
    assert Tokenizer.from_str(base.json).encode("a  1").ids == ids
    assert Tokenizer.from_str(base.with_file_steps().json).encode("a  1").ids != ids


@pytest.mark.parametrize("model_type", ["t5", "mbart", "gpt2", "bert", "splinter"])
def test_a_model_without_its_tokenizer_files_is_refused(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    for tokenizer in (tmp_path, AutoTokenizer.from_pretrained(tmp_path)):
        with pytest.raises(TokenmillError, match="no vocabulary.* saved without its tokenizer"):
            load_trained(tokenizer)


def test_a_folder_with_a_sentencepiece_model_loads_or_names_the_cause(tmp_path):
    with (tmp_path / "spiece.model").open("wb") as file:
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(NUMBERS), model_writer=file, vocab_size=40, minloglevel=2, **ids
        )
    with pytest.raises(TokenmillError, match="spiece.model, but no tokenizer_config.json"):
        load_trained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}')
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model")).encode(NUMBERS[0], add_eos=True)
    assert Tokenizer.from_str(load_trained(tmp_path).json).encode(NUMBERS[0]).ids == expected
    (tmp_path / "spiece.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(TokenmillError, match="spiece.model is damaged"):
        load_trained(tmp_path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TokenmillError, match="pip install sentencepiece"):
        patch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
        load_trained(tmp_path)


@pytest.mark.parametrize("like", ["gpt2", "llama3", "gemma"])
def test_beside_any_models_config_the_ids_stay(tmp_path, like):
    trained = tokenmill.train(iter(ENGLISH), like=like, vocab_size=600, out=tmp_path)
    trained.save_pretrained(tmp_path / "saved")
    texts = HELD_OUT[:20] + AWKWARD
    for folder in (tmp_path / "tokenizer", tmp_path / "saved"):
        for model_type in ("qwen2", "qwen3_5", "llama", "phi3"):
            (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
            loaded = AutoTokenizer.from_pretrained(folder)
            assert ids_of(loaded, texts) == ids_of(trained, texts)
            assert (len(loaded), loaded.special_tokens_map) == (600, trained.special_tokens_map)
            assert loaded.decode(loaded.encode(texts[0])) == trained.decode(trained.encode(texts[0]))


def test_a_checkpoint_keeps_the_ids_beside_a_model_that_brings_its_own_class(tmp_path):
    trained = tokenmill.train(iter(NUMBERS), vocab_size=300, out=tmp_path)
    loaded, checkpoint = AutoTokenizer.from_pretrained(tmp_path / "tokenizer"), tmp_path / "checkpoint"
    loaded.save_pretrained(checkpoint)
    (checkpoint / "config.json").write_text('{"model_type": "qwen2"}')
    assert Tokenizer.from_str(load_trained(checkpoint).json).encode(NUMBERS[0]).ids == trained.encode(NUMBERS[0])
    keep_as_written(loaded)
    loaded.save_pretrained(checkpoint)
    assert ids_of(AutoTokenizer.from_pretrained(checkpoint), NUMBERS) == ids_of(trained, NUMBERS)


@pytest.mark.parametrize(
    "model",
    [
        models.BPE({"a": 0, "b": 1}, [], unk_token="[UNK]"),
        models.WordPiece({"a": 0, "b": 1}),
        models.WordLevel({"a": 0, "b": 1}, "[UNK]"),
        models.Unigram([("a", -1.0), ("b", -1.0)], None),
    ],
)
def test_a_missing_unknown_token_is_named_once_it_is_needed(model, tmp_path):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenmill.tokenize(iter(["a b"]), tokenizer, tmp_path)
    with pytest.raises(TokenmillError, match="unknown token is missing"):
        tokenmill.tokenize(iter(["a z"]), tokenizer, tmp_path)
