"""Fills Numba's cache, by training and tokenizing with each family of model, and by cleaning."""

import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import tokenmill
from tests.texts import sample_texts

CLEANING = {"quality": "gopher", "near_duplicates": True}
JOBS = [{"superwords": 0.2} | CLEANING, {"like": "t5"}, {"like": "gpt2"}, {"like": "gemma"}, {"like": "bert"}]


def run(options):
    warnings.simplefilter("ignore", tokenmill.TokenmillWarning)
    with tempfile.TemporaryDirectory() as folder:
        texts = iter([*sample_texts()[:20], "<|endoftext|>"])
        tokenmill.run(texts, f"{folder}/out", vocab_size=1000, workspace=folder, progress=False, **options)


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(run, JOBS))
