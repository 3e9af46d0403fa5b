import json
import pickle
import subprocess
import sys

import pytest
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers

from tests.versions import older
from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.tokenizer.loading import load_base, load_trained, to_transformers, tokenizer_files
from tokenmill.tokenizer.presets import PRESETS

TEXT = "In 2024, it's  the Café's 🦙\n ਪੰਜਾਬੀ <mask> [MASK] </s> end "


def small_backend():
    backend = Tokenizer(models.WordLevel({"[UNK]": 0, "a": 1, "b": 2}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(["[UNK]", "</s>", "<fill>"])
    return backend


def save(base, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in tokenizer_files(base).items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_whole_and_untrained(name):
    base = load_base(name)
    assert Tokenizer.from_str(base.json).to_str() == base.json
    assert all(token["special"] and not token["normalized"] for token in base.spec["added_tokens"])
    assert sorted(to_transformers(base).all_special_tokens) == sorted(base.added_tokens)
    assert pickle.loads(pickle.dumps(base)).key == base.key
    with pytest.raises(TokenmillError, match="has no vocabulary"):
        load_trained(base)


def test_a_presets_name_cannot_tokenize():
    with pytest.raises(TokenmillError, match="tokenmill train --like gemma"):
        load_trained("gemma")


def test_only_a_path_means_a_folder_with_a_presets_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = load_base(small_backend())
    save(saved, tmp_path / "bert")
    assert load_base("bert").spec["model"]["type"] == "WordPiece"
    assert load_base("./bert").key == load_trained("bert").key == saved.key


def test_padding_and_truncation_become_settings_and_the_object_stays():
    backend = small_backend()
    backend.enable_padding(direction="left", pad_token="<fill>", pad_id=4)
    backend.enable_truncation(7)
    base = load_base(backend)
    assert base.json == small_backend().to_str()
    assert base.config == {
        "eos_token": "</s>",
        "unk_token": "[UNK]",
        "pad_token": "<fill>",
        "padding_side": "left",
        "model_max_length": 7,
    }
    assert backend.truncation["max_length"] == 7


def test_a_call_with_padding_does_not_change_the_key():
    tokenizer = to_transformers(load_base(small_backend()))
    tokenizer.pad_token = "<fill>"
    before = load_base(tokenizer).key
    tokenizer(["a b", "a"], padding=True, truncation=True, max_length=1)
    assert load_base(tokenizer).key == before


def test_the_ready_made_classes_of_tokenizers_work():
    assert load_base(ByteLevelBPETokenizer()).byte_level


def test_every_way_to_name_a_saved_tokenizer_gives_the_same(tmp_path):
    tokenizer = to_transformers(load_base(small_backend()))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<fill>"]})
    tokenizer.chat_template = "{{ messages[0].content }}é"
    tokenizer.model_max_length = 77
    base = load_base(tokenizer)
    folder = save(base, tmp_path / "out" / "tokenizer")
    tokenizer.save_pretrained(tmp_path / "theirs")
    for like in (folder, str(folder), folder.parent, folder / "tokenizer.json", tmp_path / "theirs"):
        loaded = load_trained(like)
        assert (loaded.json, loaded.config) == (base.json, base.config)


def test_named_templates_and_roles_survive_saving(tmp_path):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    templates = {"default": "{{ 1 }}", "tools": "{{ 2 }}"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=small_backend(), image_token="<fill>", chat_template=templates)
    base = load_base(tokenizer)
    reloaded = AutoTokenizer.from_pretrained(save(base, tmp_path))
    assert (reloaded.image_token, reloaded.chat_template) == ("<fill>", templates)
    assert load_base(tmp_path).key == base.key


def test_a_file_means_itself_and_a_folder_what_transformers_loads(tmp_path):
    small_backend().save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<new>", "bos_token": "<fill>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    file = load_base(tmp_path / "tokenizer.json")
    assert file.json == small_backend().to_str()
    assert (file.config["bos_token"], file.config.get("pad_token")) == ("<fill>", None)
    assert "<new>" in load_base(tmp_path).added_tokens


def test_loading_leaves_heavy_libraries_out(tmp_path):
    ours = save(load_base(small_backend()), tmp_path / "ours")
    theirs = save(load_base(small_backend()), tmp_path / "theirs")
    (theirs / "special_tokens_map.json").write_text('{"pad_token": "<new>"}')
    script = f"""
import sys
from tokenmill.tokenizer.loading import *
for like in "gpt2", {str(ours)!r}, {str(ours / "tokenizer.json")!r}:
    tokenizer_files(load_base(like))
base = load_base({str(theirs)!r})
assert "transformers" not in sys.modules
assert to_transformers(base).pad_token_id == 5
assert "torch" not in sys.modules or {older("transformers", "5.27")}  # earlier ones may import it themselves
"""
    subprocess.run([sys.executable, "-c", script], check=True)


BAD_MERGE = {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [["a", "b"]]}}


@pytest.mark.parametrize("content", [b"", b"{}", b'{"model": {"ty', b"\x0a\xff\x00", json.dumps(BAD_MERGE).encode()])
def test_a_bad_file_is_named(tmp_path, content):
    (tmp_path / "tokenizer.json").write_bytes(content)
    for like in (tmp_path, tmp_path / "tokenizer.json"):
        with pytest.raises(TokenmillError, match=r"Cannot read .*tokenizer\.json"):
            load_base(like)


def test_bad_settings_are_named(tmp_path):
    save(load_base(small_backend()), tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{oops")
    with pytest.raises(TokenmillError, match="tokenizer_config.json"):
        load_base(tmp_path)


@pytest.mark.parametrize("like", ["", "missing.json", "./missing", "a/b/c", "two words"])
def test_a_missing_path_lists_the_choices(like):
    with pytest.raises(TokenmillError, match=r"There is no tokenizer at .* a preset \(gpt2, llama3"):
        load_base(like)


def test_other_things_are_refused(tmp_path):
    with pytest.raises(TokenmillError, match="holds no tokenizer.json"):
        load_base(tmp_path)
    with pytest.raises(TokenmillError, match="dict is not a tokenizer"):
        load_base({})
    backend = small_backend()
    backend.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(object())
    with pytest.raises(TokenmillError, match="stock components"):
        load_base(backend)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-bert/bert-base-cased", "google-t5/t5-small"])
def test_a_hub_tokenizer_is_the_same_under_the_generic_class(name, tmp_path, recwarn):
    from transformers import AutoTokenizer

    original = AutoTokenizer.from_pretrained(name)
    base = load_trained(name)
    assert not [warning for warning in recwarn if warning.category is TokenmillWarning]
    saved = AutoTokenizer.from_pretrained(save(base, tmp_path))
    assert dict(saved(TEXT, "a pair")) == dict(original(TEXT, "a pair"))
    assert saved.special_tokens_map == original.special_tokens_map
    assert saved.model_max_length == original.model_max_length


@pytest.mark.hub
def test_gpt2_is_the_hubs_model_where_a_vocabulary_is_needed():
    import torch  # noqa: F401  With it loaded, no child process is started.

    trained, preset = load_trained("gpt2"), load_base("gpt2")
    assert len(trained.spec["model"]["vocab"]) == 50257
    assert trained.spec["pre_tokenizer"] == preset.spec["pre_tokenizer"]
