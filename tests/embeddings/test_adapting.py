import copy
import json
import shutil

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import tokenmill
from tests.training.texts import ENGLISH, FOREIGN
from tokenmill import TokenmillError, TokenmillWarning, adapt_model

SIZE = 1002
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
BART = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
MODELS = {
    "tied": (AutoModelForCausalLM, "llama", TINY | {"tie_word_embeddings": True}),
    "untied": (AutoModelForCausalLM, "llama", TINY | {"tie_word_embeddings": False}),
    "head with a bias": (AutoModelForCausalLM, "phi", TINY),
    "spare rows": (AutoModelForCausalLM, "qwen2", TINY | {"vocab_size": 1088, "num_key_value_heads": 2}),
    "as many positions": (AutoModelForCausalLM, "gpt2", {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": SIZE}),
    "untied bert": (AutoModelForMaskedLM, "bert", TINY | {"tie_word_embeddings": False}),
    "nllb": (AutoModelForSeq2SeqLM, "m2m_100", BART | {"d_model": 16, "vocab_size": SIZE + 2, "pad_token_id": 0}),
    "bert": (AutoModelForMaskedLM, "bert", TINY),
    "bart": (AutoModelForSeq2SeqLM, "bart", BART | {"d_model": 16, "forced_eos_token_id": 0}),
    "t5": (AutoModelForSeq2SeqLM, "t5", {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer whose last two ids are special, and the results of pruning and of extending it."""
    folder = tmp_path_factory.mktemp("tokenizers")
    options = {"workspace": folder / "workspace"}
    old = tokenmill.train(iter(ENGLISH + FOREIGN[::8]), vocab_size=SIZE - 2, **options)
    old.add_special_tokens({"eos_token": "<end>", "pad_token": "<pad>"})
    old.save_pretrained(folder / "old")
    tokenmill.prune(iter(ENGLISH), old, vocab_size=600, out=folder / "pruned", **options)
    tokenmill.extend(iter(FOREIGN), old, new_tokens=50, special_tokens="<tool>", out=folder / "extended", **options)
    return folder


def model_of(name, **changes):
    loader, model_type, settings = MODELS[name]
    torch.manual_seed(0)
    ids = {"vocab_size": SIZE, "bos_token_id": 0, "eos_token_id": SIZE - 2, "pad_token_id": SIZE - 1}
    model = loader.from_config(AutoConfig.for_model(model_type, **ids | settings | changes)).eval()
    for name, tensor in model.state_dict().items():
        if "bias" in name:
            tensor.normal_()
    return model


def logits(model, ids):
    inputs = {"input_ids": torch.tensor([ids])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        return model(**inputs).logits[0]


def is_tied(model):
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def reloaded(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize("name", MODELS)
def test_after_pruning_the_logits_of_the_kept_tokens_are_the_same(folder, name, tmp_path):
    old = model_of(name)
    new = adapt_model(copy.deepcopy(old), folder / "pruned")
    new_ids = json.loads((folder / "pruned/tokenizer/id_map.json").read_text())["old_to_new"]
    kept = [old_id for old_id, new_id in enumerate(new_ids) if new_id is not None]
    for model in (new, reloaded(new, tmp_path)):
        torch.testing.assert_close(logits(model, list(range(0, 600, 7))), logits(old, kept[::7])[:, kept])
        assert (model.config.vocab_size, model.config.eos_token_id) == (600, 598)
        assert model.config.pad_token_id == (old.config.pad_token_id and 599)
        assert model.get_input_embeddings().padding_idx == (old.get_input_embeddings().padding_idx and 599)
        assert is_tied(model) == is_tied(old)


@pytest.mark.parametrize("name", MODELS)
def test_after_extending_a_new_token_starts_from_the_mean_of_its_parts(folder, name, tmp_path):
    old = model_of(name)
    new = reloaded(adapt_model(copy.deepcopy(old), folder / "extended/tokenizer"), tmp_path)
    ids = list(range(0, SIZE, 11))
    before, after = logits(old, ids), logits(new, ids)
    assert after.shape[1] == new.config.vocab_size == max(SIZE + 50, old.config.vocab_size)
    torch.testing.assert_close(after[:, :SIZE], before[:, :SIZE])
    torch.testing.assert_close(after[:, SIZE + 50 :], before[:, SIZE + 50 :])
    for token in json.loads((folder / "extended/tokenizer/new_tokens.json").read_text())["tokens"]:
        expected = 0.7 * before[:, token["old_ids"]].mean(dim=1) + 0.3 * before[:, :SIZE].mean(dim=1)
        torch.testing.assert_close(after[:, token["id"]], expected)
        if not is_tied(new):
            embeddings = new.get_input_embeddings().weight
            torch.testing.assert_close(embeddings[token["id"]], embeddings[token["old_ids"]].mean(dim=0))


def without_a_row_for_the_last_token(name):
    """The tokenizer's last token has no row in text-only Gemma 3, and none in the head of Llama 3.2 Vision."""
    torch.manual_seed(0)
    text = TINY | {"vocab_size": SIZE - 1, "num_key_value_heads": 1, "bos_token_id": 0, "pad_token_id": 0}
    text["eos_token_id"] = SIZE - 2
    if name == "gemma3":
        return transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(head_dim=8, **text)).eval()
    sight = {"hidden_size": 16, "intermediate_size": 16, "attention_heads": 2, "vision_output_dim": 32}
    sight |= {"num_hidden_layers": 1, "num_global_layers": 1, "intermediate_layers_indices": [0], "image_size": 14}
    config = transformers.MllamaConfig(
        text_config=text | {"cross_attention_layers": []}, vision_config=sight, image_token_index=SIZE - 1
    )
    return transformers.MllamaForConditionalGeneration(config).eval()


@pytest.mark.parametrize("name", ["gemma3", "mllama"])
@pytest.mark.parametrize(("out", "size", "last"), [("pruned", 600, 599), ("extended", SIZE + 50, SIZE - 1)])
def test_an_added_token_without_a_row_gets_one(folder, name, out, size, last, tmp_path):
    old = without_a_row_for_the_last_token(name)
    new = adapt_model(copy.deepcopy(old), folder / out)
    for model in (new, reloaded(new, tmp_path)):
        after = logits(model, [5, 9, last - 1])
        torch.testing.assert_close(after[:, :257], logits(old, [5, 9, SIZE - 2])[:, :257])
        assert after.shape[1] == size
        assert model(input_ids=(ids := torch.tensor([[5, size - 1]])), labels=ids).loss.isfinite()
        if name == "mllama":
            picture = model.get_input_embeddings().weight[model.config.image_token_index]
            assert torch.equal(picture, old.get_input_embeddings().weight[SIZE - 1])


def with_a_quantized_head():
    model = model_of("untied")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.to(torch.int8), requires_grad=False)
    return model


def generating_a_spare_id():
    model = model_of("spare rows")
    model.generation_config.eos_token_id = SIZE + 3
    return model


@pytest.mark.parametrize(
    ("make", "message"), [(with_a_quantized_head, "lm_head.weight is quantized"), (generating_a_spare_id, "id 1,005")]
)
def test_a_late_refusal_changes_nothing(folder, make, message):
    model, untouched = make(), make()
    with pytest.raises(TokenmillError, match=message):
        adapt_model(model, folder / "extended")
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert (model.config, model.generation_config) == (untouched.config, untouched.generation_config)


def test_a_saved_model_is_not_adapted_twice_into_its_spare_rows(folder, tmp_path):
    adapt_model(model_of("spare rows"), folder / "extended").save_pretrained(tmp_path)
    shutil.copy(folder / "extended/tokenizer/tokenizer.json", tmp_path)
    with pytest.raises(TokenmillError, match="adapted to the new one already"):
        adapt_model(tmp_path, folder / "extended")


def test_the_ids_for_generation_follow_their_tokens(folder):
    new_ids = json.loads((folder / "pruned/tokenizer/id_map.json").read_text())["old_to_new"]
    gone, model = new_ids.index(None), model_of("tied")
    model.generation_config.update(
        eos_token_id=[SIZE - 2, 0], suppress_tokens=[gone, SIZE - 1], bad_words_ids=[[5, gone], [5, SIZE - 1]]
    )
    model.generation_config.forced_bos_token_id = gone
    with pytest.warns(TokenmillWarning, match="forced_bos_token_id named a token that was pruned"):
        config = adapt_model(model, folder / "pruned").generation_config
    assert (config.eos_token_id, config.suppress_tokens, config.bad_words_ids) == ([598, 0], [599], [[5, 599]])
    assert (config.pad_token_id, config.forced_bos_token_id) == (599, None)
    assert model.generate(torch.tensor([[7]]), max_new_tokens=2).shape == (1, 3)


def test_a_model_is_loaded_from_its_folder_and_checked_against_the_tokenizer_there(folder, tmp_path):
    model_of("untied").to(torch.bfloat16).save_pretrained(tmp_path)
    shutil.copy(folder / "old/tokenizer.json", tmp_path)
    model = adapt_model(tmp_path, folder / "pruned")
    assert (type(model), model.dtype) == (transformers.LlamaForCausalLM, torch.bfloat16)
    tokenmill.extend(iter(FOREIGN), folder / "pruned", new_tokens=30, out=tmp_path / "both")
    assert adapt_model(model, tmp_path / "both").lm_head.weight.shape == (630, 16)

    tokenmill.train(iter(FOREIGN), vocab_size=SIZE).save_pretrained(tmp_path)
    with pytest.raises(TokenmillError, match="does not match the tokenizer that was pruned .* its id 257 is"):
        adapt_model(tmp_path, folder / "pruned")


@pytest.mark.parametrize("out", ["pruned", "extended"])
def test_a_model_that_does_not_match_is_refused_and_left_alone(folder, out):
    for rows in (SIZE - 3, SIZE + 129, 2048):
        model = model_of("tied", vocab_size=rows, pad_token_id=0)
        with pytest.raises(TokenmillError, match=f"it has {rows:,} embeddings, and that tokenizer had 1,002 tokens"):
            adapt_model(model, folder / out)
        assert len(model.lm_head.weight) == rows
    for name in ("tied", "spare rows"):
        with pytest.raises(TokenmillError, match="adapted to the new one already"):
            adapt_model(adapt_model(model_of(name), folder / out), folder / out)


def test_what_is_no_record_of_a_change_is_refused(folder, tmp_path):
    with pytest.raises(TokenmillError, match="holds no id_map.json and no new_tokens.json"):
        adapt_model(model_of("tied"), folder / "old")
    with pytest.raises(TokenmillError, match="needs the folder"):
        adapt_model(model_of("tied"), transformers.AutoTokenizer.from_pretrained(folder / "old"))
    with pytest.raises(TokenmillError, match="Linear is not a transformers model"):
        adapt_model(torch.nn.Linear(1, 1), folder / "pruned")
    shutil.copytree(folder / "pruned/tokenizer", tmp_path / "copy")
    for content, message in [("{", "damaged"), ('{"format_version": 9}', "newer tokenmill")]:
        (tmp_path / "copy/id_map.json").write_text(content)
        with pytest.raises(TokenmillError, match=message):
            adapt_model(model_of("tied"), tmp_path / "copy")
