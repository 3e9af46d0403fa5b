"""What a trained tokenizer keeps of its base."""

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, GemmaTokenizer, GPT2Tokenizer, LlamaTokenizer, PreTrainedTokenizerFast

import tokenmill
from tests.training.texts import AWKWARD, HELD_OUT, ids_of, spec_of

TEXTS = HELD_OUT[::20] + AWKWARD
CHAT = [{"role": "user", "content": "Hello"}]


def train_and_reload(source, like, out, size=800):
    """The returned tokenizer and the saved one, which must be alike."""
    trained = tokenmill.train(source, like=like, vocab_size=size, out=out)
    reloaded = AutoTokenizer.from_pretrained(out / "tokenizer")
    assert dict(reloaded(TEXTS)) == dict(trained(TEXTS))
    for tokenizer in (trained, reloaded):
        assert sorted(tokenizer.get_vocab().values()) == list(range(size))
    return trained, reloaded


def markers(tokenizer):
    encoding = tokenizer("the", "of", return_special_tokens_mask=True)
    pairs = zip(encoding["input_ids"], encoding["special_tokens_mask"], strict=True)
    return [tokenizer.convert_ids_to_tokens(token_id) for token_id, is_marker in pairs if is_marker]


def added_tokens(tokenizer):
    return [token | {"id": None} for token in spec_of(tokenizer)["added_tokens"]]


@pytest.mark.parametrize(
    ("processor", "expected"),
    [
        (processors.TemplateProcessing("<s> $A", "<s> $A </s> $B", [("<s>", 900), ("</s>", 901)]), ["<s>", "</s>"]),
        (processors.BertProcessing(("</s>", 901), ("<s>", 900)), ["<s>", "</s>", "</s>"]),
        (processors.RobertaProcessing(("</s>", 901), ("<s>", 900)), ["<s>", "</s>", "</s>", "</s>"]),
    ],
)
def test_a_post_processor_gets_the_new_ids_at_any_depth(processor, expected, english, tmp_path):
    base = Tokenizer(models.BPE({f"old{number}": number for number in range(900)}, []))
    base.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    base.add_special_tokens(["<s>", "</s>"])
    base.post_processor = processors.Sequence([processors.ByteLevel(), processors.Sequence([processor])])
    for tokenizer in train_and_reload(english, base, tmp_path):
        assert markers(tokenizer) == expected


def test_a_changed_pipeline_survives_saving(english, tmp_path):
    base = GPT2Tokenizer()
    base.backend_tokenizer.normalizer = normalizers.Lowercase()
    base.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    for tokenizer in train_and_reload(english, base, tmp_path):
        assert tokenizer.tokenize("THE 100") == ["the", "Ġ", "1", "0", "0"]
        assert spec_of(tokenizer)["pre_tokenizer"] == spec_of(base)["pre_tokenizer"]


def test_what_was_set_on_the_object_is_kept_inside_the_size(english, tmp_path):
    base = GPT2Tokenizer()
    base.add_tokens(["foo bar", AddedToken("<x>", lstrip=True, single_word=True)])
    base.pad_token = "<pad>"
    base.chat_template = "{{ messages[0].content }}{{ eos_token }}"
    base.padding_side, base.truncation_side, base.model_max_length = "left", "left", 77
    before = spec_of(base)
    for tokenizer in train_and_reload(english, base, tmp_path):
        assert (tokenizer.padding_side, tokenizer.truncation_side, tokenizer.model_max_length) == ("left", "left", 77)
        assert tokenizer.apply_chat_template(CHAT, tokenize=False) == "Hello<|endoftext|>"
        assert added_tokens(tokenizer)[:3] == added_tokens(base)
        assert ids_of(tokenizer, "foo bar <x><pad>") == [1, 2, tokenizer.pad_token_id]
        assert tokenizer.decode([1, 3], skip_special_tokens=True) == "foo bar"
    assert spec_of(base) == before


@pytest.mark.parametrize("model_class", [LlamaTokenizer, GemmaTokenizer])
def test_the_classes_without_words_lose_no_text(model_class, english, tmp_path):
    base = model_class(add_bos_token=True)
    for tokenizer in train_and_reload(english, base, tmp_path):
        ids = tokenizer("the 🦙 cat")["input_ids"]
        assert ids[0] == tokenizer.bos_token_id
        assert tokenizer.decode(ids, skip_special_tokens=True) == "the 🦙 cat"
        assert tokenizer.tokenize("of the")[-1] == "▁the"


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        "google-bert/bert-base-cased",
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_a_hub_base_keeps_all_but_its_vocabulary(name, english, tmp_path):
    base = AutoTokenizer.from_pretrained(name)
    spec = spec_of(base)
    if "SmolLM2" in name:  # AutoTokenizer drops the step that splits digits, and training must not
        spec["pre_tokenizer"] = spec_of(PreTrainedTokenizerFast.from_pretrained(name))["pre_tokenizer"]
    for tokenizer in train_and_reload(english, base, tmp_path):
        for step in ("normalizer", "pre_tokenizer", "decoder"):
            assert spec_of(tokenizer)[step] == spec[step]
        for setting in ("special_tokens_map", "chat_template", "model_max_length", "padding_side", "model_input_names"):
            assert getattr(tokenizer, setting) == getattr(base, setting)
        assert set(tokenizer.all_special_tokens) == set(base.all_special_tokens)
        assert added_tokens(tokenizer) == [token | {"id": None} for token in spec["added_tokens"]]
        assert markers(tokenizer) == markers(base)
        assert tokenizer.decode(ids_of(tokenizer, "The system")) == "The system"
