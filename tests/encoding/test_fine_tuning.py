"""The datasets train a model through the stock trainers, and the manual's examples run."""

import datasets
import transformers

import tokenmill
from tests.chats import assistant, chat_tokenizer, user, write_rows

_TRAINING = {"max_steps": 12, "learning_rate": 0.01, "logging_steps": 1, "save_strategy": "no", "use_cpu": True}
_WORDS = [("red", "rot"), ("green", "grün"), ("blue", "blau"), ("the yellow", "das gelbe")]


def tokenized(tmp_path, rows, **options):
    result = tokenmill.tokenize(
        write_rows(tmp_path / "rows.jsonl", rows), chat_tokenizer(), tmp_path / "out", **options
    )
    transformers.set_seed(0)
    return datasets.load_from_disk(result.dataset)["train"]


def assert_the_loss_falls(trainer):
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]


def test_chats_train_through_trl(tmp_path):
    from trl import SFTConfig, SFTTrainer

    dataset = tokenized(tmp_path, [{"messages": [user(en), assistant(de)]} for en, de in _WORDS], chat="messages")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(chat_tokenizer()), **sizes))
    settings = SFTConfig(tmp_path / "model", bf16=False, gradient_checkpointing=False, **_TRAINING)
    trainer = SFTTrainer(model, settings, train_dataset=dataset, processing_class=chat_tokenizer())
    batch = next(iter(trainer.get_train_dataloader()))
    learned = {chat_tokenizer().decode(labels[labels != -100]) for labels in batch["labels"]}
    assert learned == {f"{de}<|im_end|>" for _, de in _WORDS}
    assert_the_loss_falls(trainer)


def test_labelled_pairs_train_through_the_trainer(tmp_path):
    rows = [{"a": en, "b": gold, "gold": gold} for en, _ in _WORDS for gold in ("yes", "no")]
    dataset = tokenized(tmp_path, rows, column="a", pair="b", label="gold")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(chat_tokenizer()), initializer_range=0.2, **sizes)
    model = transformers.BertForSequenceClassification(config)
    settings = transformers.TrainingArguments(tmp_path / "model", **_TRAINING)
    assert_the_loss_falls(
        transformers.Trainer(model, settings, train_dataset=dataset, processing_class=chat_tokenizer())
    )


def test_translations_train_through_the_trainer(tmp_path):
    rows = [{"translation": {"en": en, "de": de}} for en, de in _WORDS]
    dataset = tokenized(
        tmp_path, rows, column="translation.en", target="translation.de", prefix="to de: ", add_eos=True
    )
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(chat_tokenizer()), decoder_start_token_id=2, pad_token_id=2, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    collator = transformers.DataCollatorForSeq2Seq(chat_tokenizer(), model)
    settings = transformers.TrainingArguments(tmp_path / "model", **_TRAINING)
    assert_the_loss_falls(transformers.Trainer(model, settings, collator, train_dataset=dataset))
