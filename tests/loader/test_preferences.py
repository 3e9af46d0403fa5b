"""Preference pairs, in batches and in TRL's trainers."""

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from trl.trainer.dpo_trainer import DataCollatorForPreference

import tokenmill
from tests.chats import write_rows
from tests.loader.samples import tiny_model
from tokenmill import TokenmillError, TokenmillWarning, data_loader


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    tokenizer = tokenmill.train(iter(["is the mill open? yes it is. go away"]), vocab_size=270)
    for name, words in (("short", 1), ("long", 6)):
        rows = [
            {"prompt": f"is mill {n} open?", "chosen": " yes it is", "rejected": " go away" * (words + n % 3)}
            for n in range(60)
        ]
        write_rows(folder / f"{name}.jsonl", rows)
    files, columns = [folder / "short.jsonl", folder / "long.jsonl"], ("prompt", "chosen", "rejected")
    tokenmill.tokenize(files, tokenizer, folder / "out", validation=0.1, **{name: name for name in columns})
    return folder / "out"


@pytest.mark.parametrize("cut", [{}, {"max_length": 20, "truncate": True}, {"pad_to_multiple_of": 8}])
@pytest.mark.parametrize("own", [False, True])
def test_a_batch_equals_that_of_trls_collator(out, cut, own):
    rows = datasets.load_from_disk(out / "dataset")["train"]
    collate = DataCollatorForPreference(0, cut.get("max_length"), pad_to_multiple_of=cut.get("pad_to_multiple_of"))
    loader = data_loader(rows.map(dict) if own else out, batch_size=7, shuffle=False, **cut)
    for batch, start in zip(loader, range(0, len(rows), 7), strict=True):
        torch.testing.assert_close(batch, collate(rows.to_list()[start : start + 7]))


def test_a_mix_counts_the_tokens_of_both_rows_and_max_tokens_holds_them(out):
    loader, tokens = data_loader(out, max_tokens=400, mix={"short": 0.7, "long": 0.3}), {"short": 0, "long": 0}
    for step, batch in enumerate(loader):
        assert batch["input_ids"].numel() <= 400
        for origin, count in zip(loader.origins(step), batch["attention_mask"].sum(1).view(2, -1).sum(0), strict=True):
            tokens[origin["source"]] += int(count)
    assert tokens["short"] / sum(tokens.values()) == pytest.approx(0.7, abs=0.005)


def test_what_does_not_suit_pairs_is_refused(out):
    longest = int(data_loader(out, batch_size=200, mix="short=1").batch(0)["input_ids"].shape[1])
    with pytest.warns(TokenmillWarning, match="leaves out"), pytest.raises(TokenmillError, match='examples of "long"'):
        data_loader(out, batch_size=2, max_length=longest, mix="short=0.5,long=0.5")
    with pytest.raises(TokenmillError, match="Leave out pack"):
        data_loader(out, batch_size=2, max_length=64, pack=True)
    with pytest.raises(TokenmillError, match="fills two rows"):
        data_loader(out, max_tokens=64, max_length=64)


class DPOTrainer(tokenmill.TrainerMixin, trl.DPOTrainer):
    pass


def dpo_trainer(out, folder, pairs=None, **options):
    options |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
    return DPOTrainer(
        tiny_model("llama"),
        tiny_model("llama"),
        trl.DPOConfig(folder, max_steps=8, learning_rate=0.01, **options),
        train_dataset=pairs or data_loader(out, batch_size=8),
        eval_dataset=data_loader(out, split="validation", batch_size=8),
        processing_class=transformers.AutoTokenizer.from_pretrained(out / "tokenizer"),
    )


def test_dpo_raises_the_margin_on_held_out_pairs_without_tokenizing(out, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.Dataset, "map", None)
    trainer = dpo_trainer(out, tmp_path)
    margins = []
    for work in (list, trainer.train):
        work()
        trainer.evaluate()
        margins.append(trainer.state.log_history[-1]["eval_rewards/margins"])
    assert margins[0] == pytest.approx(0, abs=1e-4) and margins[1] > 0.2
    assert np.isfinite(trainer.evaluate(data_loader(out, split="validation", batch_size=3))["eval_loss"])
    with pytest.raises(TokenmillError, match="precompute_ref_log_probs=False"):
        dpo_trainer(out, tmp_path, precompute_ref_log_probs=True)


def test_dpo_takes_the_stored_dataset_too(out, tmp_path):
    trainer = dpo_trainer(out, tmp_path, datasets.load_from_disk(out / "dataset")["train"])
    assert trainer.train().training_loss < np.log(2)
