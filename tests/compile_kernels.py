"""Fills Numba's cache, by training and tokenizing with each family of model, and by cleaning."""

import tempfile
import warnings

import tokenmill
from tests.texts import sample_texts

if __name__ == "__main__":
    warnings.simplefilter("ignore", tokenmill.TokenmillWarning)
    with tempfile.TemporaryDirectory() as folder:
        for like in ("gpt2", "gemma", "bert", "t5"):
            texts = iter([*sample_texts()[:20], "<|endoftext|>"])
            tokenmill.run(texts, f"{folder}/out", like=like, vocab_size=1000, workspace=folder, progress=False)
        rules = {"quality": "gopher", "near_duplicates": True}
        tokenmill.run(
            iter(sample_texts()[:20]), f"{folder}/out", vocab_size=1000, superwords=0.2, workspace=folder, **rules
        )
