"""What pruning and extending do to SmolLM2-135M: the length of text, the logits, and the loss.

python -m benchmarks.pruning [--corpora data/corpora]
"""

import copy
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokenmill
from benchmarks.measuring import CORPORA, command_line
from tokenmill.output.report.sections import pruning_notes

MODEL = "HuggingFaceTB/SmolLM2-135M"
CORPUS_BYTES = 5_000_000
PRUNED_SIZE, NEW_TOKENS = 24_000, 8_000
PASSAGES, PASSAGE_TOKENS = 16, 128
WITH_NUMBERS = "In 1969, about 650 million people watched as 2 men spent 21 hours on the Moon, 384,400 km away."


def spread_documents(path: Path, offset: int = 0) -> list[str]:
    """About CORPUS_BYTES, in equal steps through the corpus. Another offset gives other documents."""
    texts = pq.read_table(path, columns=["text"])["text"]
    return texts.take(list(range(offset, len(texts), max(2, texts.nbytes // CORPUS_BYTES)))).to_pylist()


def passages(documents: list[str], old: Any, is_unchanged: Any) -> Iterator[list[int]]:
    """The old ids of the first lines that the new tokenizer cuts as the old one does."""
    lines = (max(document.splitlines(), key=len) for document in documents)
    rows = (old(line)["input_ids"][:PASSAGE_TOKENS] for line in lines)
    found = (ids for ids in rows if len(ids) >= PASSAGE_TOKENS // 4 and is_unchanged(ids))
    return (ids for _, ids in zip(range(PASSAGES), found, strict=False))


@torch.no_grad()
def forward(model: Any, ids: list[int]) -> Any:
    return model(torch.tensor([ids]), labels=torch.tensor([ids]))


def mean_loss(model: Any, rows: list[list[int]]) -> float:
    return sum(forward(model, ids).loss.item() * (len(ids) - 1) for ids in rows) / sum(len(ids) - 1 for ids in rows)


def measure_pruning(model: Any, old: Any, corpus: Path, out: Path) -> None:
    tokenmill.prune(iter(spread_documents(corpus)), MODEL, vocab_size=PRUNED_SIZE, out=out, progress=False)
    for subject, sentence in pruning_notes(json.loads((out / "report.json").read_bytes())):
        print(f"{subject}: {sentence}")
    new_ids = json.loads((out / "tokenizer" / "id_map.json").read_bytes())["old_to_new"]
    kept = [old_id for old_id, new_id in enumerate(new_ids) if new_id is not None]
    pruned = tokenmill.adapt_model(copy.deepcopy(model), out)
    rows = passages(spread_documents(corpus, 1), old, lambda ids: all(new_ids[i] is not None for i in ids))
    largest = max(
        (forward(pruned, [new_ids[i] for i in ids]).logits - forward(model, ids).logits[..., kept]).abs().max().item()
        for ids in rows
    )
    print(f"Parameters: {model.num_parameters():,} to {pruned.num_parameters():,}.")
    print(f"The largest change of a kept token's logit: {largest:.1e}.")


def measure_extending(model: Any, old: Any, corpus: Path, english: Path, out: Path) -> None:
    new = tokenmill.extend(iter(spread_documents(corpus)), MODEL, new_tokens=NEW_TOKENS, out=out, progress=False)
    extended = tokenmill.adapt_model(copy.deepcopy(model), out)
    rows = list(passages(spread_documents(english, 1), old, lambda ids: new(old.decode(ids))["input_ids"] == ids))
    print(
        f"Extended on {corpus.stem}: the loss on {len(rows)} passages without new tokens goes from "
        f"{mean_loss(model, rows):.4f} to {mean_loss(extended, rows):.4f}, and on a sentence with numbers from "
        f"{mean_loss(model, [old(WITH_NUMBERS)['input_ids']]):.4f} to "
        f"{mean_loss(extended, [new(WITH_NUMBERS)['input_ids']]):.4f}."
    )


def main(corpora: Path = CORPORA) -> None:
    warnings.simplefilter("ignore", tokenmill.TokenmillWarning)
    transformers.logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    old, prose = AutoTokenizer.from_pretrained(MODEL), corpora / "prose.parquet"
    with tempfile.TemporaryDirectory() as folder:
        measure_pruning(model, old, prose, Path(folder, "pruned"))
        for name in ("multilingual", "prose"):
            measure_extending(model, old, corpora / f"{name}.parquet", prose, Path(folder, name))


if __name__ == "__main__":
    command_line(main)
