"""`tokenmill.tokenize`, and the known pitfalls of tokenizing."""

import json

import datasets
import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import tokenmill
from tests.pipelines import tokenizer_with
from tests.texts import SAMPLE, sample_texts
from tokenmill.tokens.encoding.id_cache import IdCache

TEXTS = ["one two three", "two<eos>three", "one<eos>"]


def small(pipeline="whitespace split", template="<bos> $A", words=("one", "two", "three")):
    tokens = ["<unk>", "<bos>", "<eos>", *words]
    backend = tokenizer_with(pipeline, models.WordLevel({token: n for n, token in enumerate(tokens)}, "<unk>"))
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<bos>", 1), ("<eos>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<unk>")


@pytest.fixture
def tokenize(tmp_path):
    def tokenize(tokenizer, source=TEXTS, **options):
        tokenmill.tokenize(iter(source) if isinstance(source, list) else source, tokenizer, tmp_path, **options)
        stages = json.loads((tmp_path / "report.json").read_text())["stages"]
        tokenize.stage = next(stage for stage in stages if stage["name"] == "tokenize")
        tokenize.dataset = datasets.load_from_disk(tmp_path / "dataset")
        return list(tokenize.dataset["train"]["input_ids"])

    return tokenize


def test_ids_over_65535_do_not_wrap(tokenize):
    tokenizer = small(words=[f"w{number}" for number in range(65533)])
    assert tokenize(tokenizer, ["w65532"]) == [[1, 65535]]
    assert tokenize.dataset["train"].data.schema[0].type == pa.large_list(pa.uint16())
    tokenizer.add_tokens(["new"])
    assert tokenize(tokenizer, ["w65532 new"]) == [[1, 65535, 65536]]
    with pytest.raises(tokenmill.TokenmillError, match="65,536.*--dtype int32"):
        tokenize(tokenizer, dtype="uint16")


def test_saved_truncation_and_padding_are_cleared(tokenize, tmp_path_factory):
    backend, path = small().backend_tokenizer, tmp_path_factory.mktemp("saved") / "tokenizer.json"
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    backend.save(str(path))
    assert tokenize(path) == [[1, 3, 4, 5], [1, 4, 2, 5], [1, 3, 2]]


def test_the_key_follows_the_tokenizer_and_not_its_name_or_its_last_call(tokenize):
    tokenizer = small()
    first = tokenize(tokenizer)
    tokenizer(TEXTS, padding=True, truncation=True, max_length=3)
    assert tokenize(tokenizer) == first
    assert tokenize.stage["cached"] == tokenize.stage["tasks"]
    fingerprint = tokenize.dataset["train"]._fingerprint
    assert tokenize(small(words=("three", "two", "one")))[0] == [1, 5, 4, 3]
    assert tokenize.dataset["train"]._fingerprint != fingerprint


@pytest.mark.parametrize("pipeline", ["whitespace split", "scripts"])
def test_asking_for_eos_gives_one_of_each_marker(tokenize, pipeline):
    assert tokenize(small(pipeline), ["one", "one<eos>"], add_eos=True) == [[1, 3, 2], [1, 3, 2]]
    assert tokenize(small(pipeline, "<bos> $A <eos>"), ["one"], add_eos=True) == [[1, 3, 2]]
    assert tokenize(small(pipeline, "<bos> $A <eos>"), ["one"], add_eos=True, add_special_tokens=False) == [[3, 2]]


def test_eos_is_refused_where_there_is_none(tokenize):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "one": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    with pytest.raises(tokenmill.TokenmillError, match="has no EOS"):
        tokenize(tokenizer, add_eos=True)


@pytest.mark.parametrize("pipeline", ["whitespace split", "scripts"])
def test_a_literal_special_token_is_counted_or_kept_as_text(tokenize, pipeline):
    tokenizer = small(pipeline)
    assert tokenize(tokenizer) == tokenizer(TEXTS)["input_ids"]
    assert tokenize.stage["facts"]["special_tokens_in_text"] == 2
    as_text = tokenizer(TEXTS, split_special_tokens=True)["input_ids"]
    assert tokenize(small(pipeline), split_special_tokens=True) == as_text
    assert tokenize.stage["facts"]["special_tokens_in_text"] == 0


def test_kept_columns_and_the_validation_split_stay_with_their_rows(tokenize):
    tokenizer = tokenmill.train(SAMPLE, vocab_size=1000)
    tokenize(tokenizer, SAMPLE, keep="id,source", validation=0.1, shard_size="200KB")
    expected = tokenizer(sample_texts())["input_ids"]
    assert sorted(number for split in tokenize.dataset.values() for number in split["id"]) == list(range(len(expected)))
    for split in tokenize.dataset.values():
        assert split.column_names == ["input_ids", "id", "source"]
        assert list(split["id"]) == sorted(split["id"])
        assert list(split["input_ids"]) == [expected[number] for number in split["id"]]


def test_a_validation_split_without_documents_is_left_out(tokenize):
    with pytest.warns(tokenmill.TokenmillWarning, match="Raise --validation"):
        assert len(tokenize(small(), validation=1e-9)) == len(TEXTS)
    assert list(tokenize.dataset) == ["train"]


def test_a_shard_that_fails_its_check_is_redone_by_tokenizers(tokenize, monkeypatch):
    store = IdCache.store
    monkeypatch.setattr(IdCache, "store", lambda cache, numbers, ids, offsets: store(cache, numbers, ids + 1, offsets))
    with pytest.warns(tokenmill.TokenmillWarning, match="differ on a sample"):
        assert tokenize(small()) == small()(TEXTS)["input_ids"]
    assert (tokenize.stage["facts"]["redone_shards"], tokenize.stage["rows"]) == (1, len(TEXTS))
