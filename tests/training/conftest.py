import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.training.texts import ENGLISH, write_texts


@pytest.fixture(scope="session")
def english(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("texts") / "english.jsonl", ENGLISH)


@pytest.fixture(scope="session")
def bases():
    """A base of each kind of model, by a short name."""

    def backend(model):
        tokenizer = Tokenizer(model)
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.add_special_tokens(["<unk>"])
        return tokenizer

    unigram = backend(models.Unigram([("<unk>", 0.0)], 0, byte_fallback=True))
    return {name: name for name in ("gpt2", "gemma", "bert", "t5")} | {
        "suffix": backend(models.BPE(unk_token="<unk>", end_of_word_suffix="</w>")),
        "words": backend(models.WordLevel(unk_token="<unk>")),
        "unigram-bytes": unigram,
    }
