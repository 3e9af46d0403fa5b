"""Exports for axolotl, LLaMA-Factory and OLMo-core. The system tests run those programs, from `.ci/install`."""

import json
import os
import random
import re
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import yaml
from datasets import load_from_disk

import tokenmill
from tests.chats import assistant, chat_tokenizer, user, write_rows
from tests.loader.samples import BOS, EOS, PAD, numbered, sequences, write_dataset
from tokenmill import Source, TokenmillError, TokenmillWarning

SCRIPTS = Path(__file__).parent / "trainers"
MANUAL = (Path(__file__).parents[2] / "docs/trainers.md").read_text("utf-8")
WORDS = "the mill turns by the river and grinds what it is given".split()  # noqa: SIM905


def say(seed, words=6):
    choose = random.Random(seed)
    return f"{seed} " + " ".join(choose.choices(WORDS, k=choose.randint(1, words)))


def chats(name, count):
    turns = lambda n: [user(say(f"{name}{n}?")), assistant(say(f"{name}{n}."))]  # noqa: E731
    return [{"id": f"{name}{n}", "messages": turns(n) + turns(-n) * (n % 2)} for n in range(1, count + 1)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Outputs with all that a trainer could trip over: kept text, shares, held-out rows and a long example."""
    folder = tmp_path_factory.mktemp("trainers")

    def tokenize(out, sources, **options):
        tokenmill.tokenize(sources, chat_tokenizer(), folder / out, workspace=folder / "w", progress=False, **options)

    long = {"id": "long", "messages": [user("why " * 600), assistant("Because.")]}
    tokenize("sft", [*chats("a", 15), long], chat="messages", keep="id", validation=0.25)
    few, many = (write_rows(folder / f"{name}.jsonl", chats(name, n)) for name, n in (("few", 6), ("many", 24)))
    tokenize("mix", [Source(few, share=0.5), Source(many, share=0.5)], chat="messages")
    rows = [{"q": say(n), "a": f" {say(-n)}"} for n in range(1, 9)]
    tokenize("completions", rows, prompt="q", completion="a")
    answers = [{side: [assistant(say(f"{side}{n}"))] for side in ("chosen", "rejected")} for n in range(10)]
    pairs = [{"id": str(n), "prompt": [user(say(n))], **answer} for n, answer in enumerate(answers)]
    tokenize("dpo", pairs, chosen="chosen", rejected="rejected", keep="id", validation=0.25)
    return folder


def stored(out, split="train"):
    """The ids and labels of each sequence that the model is to see."""
    rows = load_from_disk(out / "dataset")[split]
    if "labels" in rows.column_names:
        return [[row["input_ids"], row["labels"]] for row in rows]
    sides = [(row["prompt_ids"], row[side]) for row in rows for side in ("chosen_ids", "rejected_ids")]
    return [[prompt + answer, [-100] * len(prompt) + answer] for prompt, answer in sides]


def drawn(out, **options):
    labels = {tuple(ids): labels for ids, labels in stored(out)}
    batches = tokenmill.data_loader(out / "dataset", batch_size=1, **options)
    return [[ids.tolist(), labels[tuple(ids)]] for batch in batches for ids in sequences(batch)]


def exported(folder, split="train"):
    rows = load_from_disk(folder)[split]
    sides = [""] if "labels" in rows.column_names else ["chosen_", "rejected_"]
    assert all(row[f"{s}attention_mask"] == [1] * len(row[f"{s}input_ids"]) for row in rows for s in sides)
    return [[row[f"{side}input_ids"], row[f"{side}labels"]] for row in rows for side in sides]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("sft", "axolotl"), ("sft", "llama-factory"), ("dpo", "llama-factory"), ("completions", "axolotl")],
)
def test_examples_keep_their_ids_labels_and_splits(made, tmp_path, monkeypatch, name, kind):
    monkeypatch.setattr("tokenmill.trainers.exports.writer._BLOCK_DOCUMENTS", 5)
    monkeypatch.setattr("tokenmill.trainers.exports.writer._BLOCK_TOKENS", 100)
    tokenmill.export(made / name, tmp_path, format=kind)
    splits = list(load_from_disk(made / name / "dataset"))
    assert list(load_from_disk(tmp_path)) == splits and "id" not in load_from_disk(tmp_path)["train"].column_names
    assert all(exported(tmp_path, split) == stored(made / name, split) for split in splits)
    longest = max(len(ids) for split in splits for ids, _ in stored(made / name, split))
    assert f"has {longest} tokens" in (tmp_path / f"{kind}.yaml").read_text()


def test_a_mix_of_examples_is_drawn_as_the_loader_draws_it(made, tmp_path):
    tokenmill.export(made / "mix", tmp_path, format="axolotl", seed=3)
    assert sorted(exported(tmp_path)) == sorted(drawn(made / "mix", seed=3)) != sorted(stored(made / "mix"))
    phases = [{"tokens": 400, "mix": {name: 1}} for name in ("few", "many")]
    with pytest.warns(TokenmillWarning, match="phase1, then phase2"):
        tokenmill.export(made / "mix", tmp_path, format="axolotl", phases=phases)
    assert exported(tmp_path) == exported(tmp_path, "phase1") + exported(tmp_path, "phase2")
    assert all("few" in chat_tokenizer().decode(ids) for ids, _ in exported(tmp_path, "phase1"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dpo", {"format": "axolotl"}, "holds preference pairs.*Export it for llama-factory"),
        ("sft", {"format": "olmo-core"}, "no place for their labels.*Export it for axolotl or llama-factory"),
        ("sft", {"format": "axolotl", "add_eos": True}, "Examples end as they were tokenized"),
        ("text", {"format": "llama-factory"}, "holds plain documents.*Export it for megatron"),
        ("text", {"format": "olmo-core", "add_eos": False}, "cannot be left out"),
    ],
)
def test_what_a_trainer_would_get_wrong_is_refused(made, tmp_path, name, options, message):
    dataset = write_dataset(tmp_path, numbered(5)) if name == "text" else made / name
    with pytest.raises(TokenmillError, match=message):
        tokenmill.export(dataset, tmp_path / "export", **options)
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("place", [".", "dataset"])
def test_an_export_of_examples_leaves_the_dataset_as_it_is(made, place):
    before = load_from_disk(made / "completions/dataset")["train"].to_list()
    with pytest.raises(TokenmillError) if place == "dataset" else nullcontext():
        tokenmill.export(made / "completions", made / "completions" / place, format="axolotl")
    assert load_from_disk(made / "completions/dataset")["train"].to_list() == before


def test_trl_packs_our_chats_as_they_are(made, tmp_path):
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(str(tmp_path / "checkpoints"), packing=True, max_length=256, bf16=False, use_cpu=True)
    rows = load_from_disk(made / "mix/dataset", keep_in_memory=True)["train"]
    found = []
    for row in SFTTrainer(save_model(tmp_path / "model"), settings, train_dataset=rows).train_dataset:
        ids, labels = (np.split(row[name], np.cumsum(row["seq_lengths"])[:-1]) for name in ("input_ids", "labels"))
        found += [[own.tolist(), learned.tolist()] for own, learned in zip(ids, labels, strict=True)]
    assert sorted(found) == sorted(stored(made / "mix"))


def test_no_settings_stay_that_would_lead_a_trainer_to_other_rows(made, tmp_path):
    tokenmill.export(made / "sft", tmp_path, format="axolotl")
    files = tokenmill.export(made / "mix", tmp_path, format="llama-factory")
    assert {*tmp_path.glob("*.*"), *tmp_path.glob("[tv]*/*")} - {tmp_path / ".tokenmill"} == set(files)


def test_another_order_gives_olmo_core_another_file_in_place_of_the_last(tmp_path):
    dataset, seen = write_dataset(tmp_path, numbered(30)), set()
    for seed in (1, 2, 1):
        tokenmill.export(dataset, tmp_path / "olmo", format="olmo-core", seed=seed)
        (file,) = tmp_path.glob("olmo/train/*.npy")
        seen.add((file.name, file.read_bytes()))
    assert len(seen) == len(dict(seen)) == 2


def run_trainer(name, folder, *arguments, python=sys.executable):
    settings = {
        "PYTHONPATH": str(Path(sys.prefix, "trainers", name)),
        "TMPDIR": str(folder),
        "HF_HOME": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
        "AXOLOTL_DO_NOT_TRACK": "1",
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
    }
    command = [python, SCRIPTS / f"run_{name.replace('-', '_')}.py", *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def save_model(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(chat_tokenizer()), **sizes)).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return str(folder)


def configure(path, dataset, kind, out, **own):
    """The user's settings, with the export's appended."""
    tokenmill.export(dataset, out, format=kind)
    path.write_text(yaml.safe_dump(own).rstrip() + (out / f"{kind}.yaml").read_text())
    return path


def learned(configuration, split="train"):
    """The sequences that the model was given, without their padding, on which there must be no loss."""
    found = []
    for batch in json.loads(configuration.with_suffix(".json").read_text()):
        if batch["split"] == split:
            for ids, labels, mask in np.array([batch[n] for n in ("input_ids", "labels", "attention_mask")]).swapaxes(
                0, 1
            ):
                assert (labels[mask == 0] == -100).all()
                found.append([ids[mask == 1].tolist(), labels[mask == 1].tolist()])
    return sorted(found)


@pytest.mark.system
def test_axolotl_trains_on_just_our_examples(made, tmp_path):
    own = {
        "base_model": save_model(tmp_path / "model"),
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "learning_rate": 1e-3,
        "dataloader_drop_last": False,
        "dataset_num_proc": 1,
        "eval_strategy": "epoch",
        "bf16": False,
        "fp16": False,
    }
    sft = configure(tmp_path / "sft.yaml", made / "sft", "axolotl", tmp_path / "a", **own, sequence_len=4096)
    short = configure(tmp_path / "short.yaml", made / "sft", "axolotl", tmp_path / "a", **own)
    plain = tmp_path / "plain.yaml"
    plain.write_text(yaml.safe_dump(own | {"sequence_len": 4096, "datasets": [{"path": str(made / "sft/dataset")}]}))
    printed = run_trainer("axolotl", tmp_path, sft, short, plain)
    assert learned(plain) == sorted(stored(made / "sft"))
    assert learned(sft) == sorted(stored(made / "sft"))
    assert learned(sft, "validation") == sorted(stored(made / "sft", "validation") * 2)  # before and after the epoch
    assert re.search("Refused: .*512", printed) and learned(short) == []

    # The same folder and settings, with other rows: axolotl's cache must not answer.
    del own["eval_strategy"]
    second = configure(tmp_path / "second.yaml", made / "mix", "axolotl", tmp_path / "a", **own, sequence_len=4096)
    run_trainer("axolotl", tmp_path, second)
    assert learned(second) == sorted(drawn(made / "mix"))


@pytest.mark.system
def test_llama_factory_trains_on_just_our_examples_and_pairs(made, tmp_path):
    own = {
        "model_name_or_path": save_model(tmp_path / "model"),
        "do_train": True,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 2,
    }

    def settings(name, **more):
        path, out = tmp_path / f"{name}.yaml", tmp_path / name
        return configure(path, made / name, "llama-factory", out, **own, output_dir=f"{name}-model", **more)

    sft, mix = settings("sft", stage="sft", eval_strategy="epoch"), settings("mix", stage="sft")
    dpo = settings("dpo", stage="dpo", pref_loss="simpo")  # this loss has no second model, to see each batch again
    plain, data = tmp_path / "plain.yaml", {"tokenized_path": str(made / "completions/dataset"), "dataset": "any"}
    plain.write_text(yaml.safe_dump(own | data | {"stage": "sft", "output_dir": "plain-model"}))
    # It caps transformers and datasets at our lowest versions.
    run_trainer("llama-factory", tmp_path, sft, mix, dpo, plain, python=Path(sys.prefix, "lowest/bin/python"))
    assert learned(plain) == sorted(stored(made / "completions"))
    assert learned(sft) == sorted(stored(made / "sft")) and learned(mix) == sorted(drawn(made / "mix"))
    assert learned(sft, "validation") == sorted(stored(made / "sft", "validation") * 2)  # it evaluates at the end too
    assert learned(dpo) == sorted(stored(made / "dpo"))
    for batch in json.loads(dpo.with_suffix(".json").read_text()):
        texts = chat_tokenizer().batch_decode(batch["input_ids"])
        assert ["chosen" in text for text in texts] == [n < len(texts) / 2 for n in range(len(texts))]


@pytest.mark.system
def test_olmo_core_reads_just_our_documents(tmp_path):
    tokenizers = {
        "like gpt2": {"bos_id": EOS},
        "like llama": {"bos_id": BOS, "prefix_ids": [BOS], "vocab_size": 2**16 + 1, "dtype": "int32"},
        "with both markers": {"prefix_ids": [BOS], "suffix_ids": [EOS], "pad_id": PAD, "vocab_size": 2**16},
        "bytes": {"vocab_size": 256},
    }
    expected = {}
    for name, info in tokenizers.items():
        highest, prefix = info.get("vocab_size", 2048) - 1, info.get("prefix_ids", [])
        splits = [
            [[*prefix, *np.minimum(ids, highest).tolist(), highest] for ids in numbered(n, seed=n)] for n in (200, 9)
        ]
        stored_splits = ([ids + info.get("suffix_ids", []) for ids in split] for split in splits)
        dataset = write_dataset(tmp_path / name, *stored_splits, **info)
        tokenmill.export(dataset, tmp_path / name / "out/olmo", format="olmo-core")
        expected[name] = [[[*ids, EOS] for ids in split] for split in splits]
    lines = re.search(r"(?s)```python not run: needs OLMo-core\n(.*?)```", MANUAL)[1]
    run_trainer("olmo-core", tmp_path, lines, *tokenizers)
    for name, (train, validation) in expected.items():
        read, tokens = json.loads((tmp_path / name / "read.json").read_text()), np.concatenate(train)
        assert sorted(read["rows"]) == sorted(tokens[: len(tokens) // 1024 * 1024].reshape(-1, 1024).tolist()) != []
        assert sorted(read["train"]) == sorted(read["by the index"]) == sorted(train), name
        assert sorted(read["validation"]) == sorted(validation), name
