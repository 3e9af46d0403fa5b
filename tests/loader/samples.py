"""Small datasets whose rows can be told apart."""

import numpy as np
import pyarrow as pa

from tokenmill.dataset.layout import TokenInfo, dataset_files, ids_type
from tokenmill.workspace.keys import hash_file
from tokenmill.workspace.publish import publish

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
