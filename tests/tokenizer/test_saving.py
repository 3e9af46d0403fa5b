"""A saved tokenizer gives the same inputs under transformers 4.57, which many trainers still pin."""

import inspect
import json
import os
import pickle
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

import tokenmill
from tests.training.texts import ENGLISH
from tests.versions import older
from tokenmill.tokenizer.loading import load_base, to_transformers


def behaviour(tokenizer):
    texts = ["In 2024, it's  the Café's 🦙 <picture>", " a second <tool> text"]
    chat = tokenizer.chat_template and tokenizer.apply_chat_template([{"content": "Hi"}], tokenize=False)
    return {
        "inputs": [dict(tokenizer(texts)), dict(tokenizer(*texts))],
        "decoded": tokenizer.decode(tokenizer.encode(texts[0] + " , so ."), skip_special_tokens=True),
        "special": sorted(tokenizer.all_special_tokens),
        "others": [len(tokenizer), tokenizer.eos_token, tokenizer.pad_token, tokenizer.padding_side, chat],
    }


def with_its_own_role_and_a_space_first():
    backend = Tokenizer.from_str(load_base("gpt2").json)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer = to_transformers(load_base(backend))
    tokenizer = type(tokenizer)(tokenizer_object=backend, eos_token=tokenizer.eos_token, image_token="<picture>")
    tokenizer.chat_template = "{{ image_token }}{{ messages[0].content }}{{ eos_token }}"
    return tokenizer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """How the tokenizer of each folder behaves. The folders are ours, and those of `save_pretrained`."""
    root, expected = tmp_path_factory.mktemp("saved"), {}
    for number, like in enumerate(["llama3", "gemma", "bert", "t5", with_its_own_role_and_a_space_first()]):
        out, options = root / str(number), {"special_tokens": "<tool>", "workspace": root / "workspace"}
        trained = tokenmill.train(iter(ENGLISH[:40]), like=like, vocab_size=600, out=out, **options)
        pickle.loads(pickle.dumps(trained)).save_pretrained(out / "again")
        expected |= dict.fromkeys([out / "tokenizer", out / "again"], behaviour(trained))
    return expected


def test_the_settings_are_in_the_form_of_transformers_4_and_load_under_5(saved):
    for folder, expected in saved.items():
        loaded = behaviour(AutoTokenizer.from_pretrained(folder))
        if older("transformers", "5.27") and "<picture>" in expected["special"]:
            # Beside a role of the model's own, 5.6 does not list the other special tokens. Ids and texts are the same.
            loaded["special"] = sorted({*loaded["special"], "<tool>"})
        assert loaded == expected
        config = json.loads(text := (folder / "tokenizer_config.json").read_text())
        assert config["tokenizer_class"] == "PreTrainedTokenizerFast" and '"/' not in text
        assert config["model_input_names"] == list(expected["inputs"][0])
        assert isinstance(config.get("extra_special_tokens", {}), dict)


@pytest.mark.system
def test_transformers_4_gives_the_same_inputs(saved):
    script = f"""import json, sys
sys.modules["torch"] = None
import transformers
assert transformers.__version__.startswith("4.57")
{inspect.getsource(behaviour)}
print(json.dumps([behaviour(transformers.AutoTokenizer.from_pretrained(folder)) for folder in sys.argv[1:]]))"""
    environment = os.environ | {"PYTHONPATH": os.path.join(sys.prefix, "trainers/transformers-4")}
    printed = subprocess.check_output([sys.executable, "-c", script, *saved], env=environment)
    assert json.loads(printed) == list(saved.values())
