"""Small datasets whose rows can be told apart."""

import numpy as np
import pyarrow as pa

from tokenmill.core.workspace.keys import hash_file
from tokenmill.output.publishing.destinations import publish
from tokenmill.tokens.dataset.layout import SourceInfo, TokenInfo, dataset_files, ids_type

EOS, BOS, PAD, MASK, UNK = range(5)
FIRST_ID = 5
VOCAB_SIZE = 2048
LIKE_BERT = {"prefix_ids": [BOS], "suffix_ids": [EOS], "pad_id": PAD, "mask_id": MASK}


def numbered(count, *, median=12, least=2, most=60, seed=0):
    """Documents of log-normal lengths. Document n starts with the id FIRST_ID + n."""
    random = np.random.RandomState(seed)
    lengths = np.clip(random.lognormal(np.log(median), 1, count).astype(int), least, most)
    return [[FIRST_ID + n, *random.randint(FIRST_ID, VOCAB_SIZE, size - 1).tolist()] for n, size in enumerate(lengths)]


def numbers(batch):
    """Which of the `numbered` documents a batch holds."""
    return (batch["input_ids"][:, 0] - FIRST_ID).tolist()


def write_dataset(out, train, validation=None, *, columns=None, dtype="uint16", **info):
    """OUT/dataset, in uneven files and chunks, with empty ones among them. `columns` go with the train split."""
    info = {
        "tokenizer": "org/tiny",
        "vocab_size": VOCAB_SIZE,
        "eos_id": EOS,
        "special_ids": list(range(FIRST_ID)),
    } | info
    (out / "shards").mkdir(parents=True, exist_ok=True)
    splits = {"train": _write_shards(out / "shards/train", train, columns or {}, dtype)}
    if validation is not None:
        splits["validation"] = _write_shards(out / "shards/validation", validation, {}, dtype)
    files = dataset_files(splits, TokenInfo(**info))
    publish(out / "dataset", {"dataset": files})
    return out / "dataset"


def write_sources(out, lengths, shares=None, **options):
    """Sources with documents of these lengths. Every token of document n is n, counted through all sources."""
    every = np.concatenate(list(lengths.values()))
    ids = pa.ListArray.from_arrays(np.append(0, every.cumsum()), np.arange(len(every), dtype=np.int32).repeat(every))
    sources = [
        SourceInfo(name=name, rows=len(own), tokens=int(np.sum(own)), share=shares and shares[name])
        for name, own in lengths.items()
    ]
    return write_dataset(out, ids, dtype="int32", vocab_size=len(every) + 1, sources={"train": sources}, **options)


def log_normal(count, median, sigma=1.0, most=10**6, seed=0):
    return np.random.RandomState(seed).lognormal(np.log(median), sigma, count).astype(int).clip(2, most)


def sequences(batch):
    """The ids of each sequence of a padded or packed causal batch, without the padding."""
    if "attention_mask" in batch:
        return [
            ids[mask == 1]
            for ids, mask in zip(batch["input_ids"].numpy(), batch["attention_mask"].numpy(), strict=True)
        ]
    starts = np.flatnonzero(batch["position_ids"].numpy().ravel() == 0)[1:]
    ids, labels = (np.split(batch[name].numpy().ravel(), starts) for name in ("input_ids", "labels"))
    return [part for part, learned in zip(ids, labels, strict=True) if part.any() or (learned != -100).any()]


def _write_shards(stem, documents, columns, dtype):
    rows = pa.record_batch({"input_ids": pa.array(documents, ids_type(dtype)), **columns})
    third, half = len(rows) // 3, len(rows) // 2
    shards = []
    for number, chunks in enumerate([[rows[:third], rows[:0], rows[third:half]], [], [rows[half:]]]):
        path = stem.with_suffix(f".{number}")
        path.unlink(missing_ok=True)  # it may be linked into an earlier dataset
        with pa.ipc.new_stream(path, rows.schema) as writer:
            for chunk in chunks:
                writer.write_batch(chunk)
        shards.append((path, hash_file(path)))
    return shards


def tiny_model(family="gpt2"):
    import torch
    import transformers

    torch.manual_seed(0)
    shared = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS}
    if family == "gpt2":
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=64, **no_dropout, **shared)
        return transformers.GPT2LMHeadModel(config)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **shared))
    config = transformers.BertConfig(**sizes, **shared, pad_token_id=PAD)
    return (transformers.BertForMaskedLM if family == "bert" else transformers.BertForSequenceClassification)(config)
