import random
import re
import tracemalloc

import pytest

from tokenmill.errors import TokenmillError
from tokenmill.learning.counting.table import WordTable
from tokenmill.learning.families import Limits, TrainingResources, train_models
from tokenmill.tokenizer.loading import load_base
from tokenmill.units import GB, MB

ALPHABETS = {"protein": "ACDEFGHIKLMNPQRSTVWY", "DNA": "ACGT", "CJK": "".join(map(chr, range(0x4E00, 0x4E00 + 800)))}


def train(base, table, memory):
    return list(train_models(base, table, [2000], Limits(), TrainingResources(memory, 2), lambda made: None))


def least_memory(base, table):
    memory = MB
    while True:
        try:
            train(base, table, memory)
            return memory
        except TokenmillError as refusal:
            memory += int(re.search(r"--memory by (\d+)MB", str(refusal))[1]) * MB


@pytest.mark.parametrize(("like", "script"), [("gemma", "protein"), ("gpt2", "DNA"), ("gemma", "CJK"), ("t5", "DNA")])
def test_long_unique_words_train_within_the_least_memory_that_is_accepted(like, script):
    choices = random.Random(0).choices
    table = WordTable.from_counts({"".join(choices(ALPHABETS[script], k=250)).encode(): 2 for _ in range(3000)})
    base = load_base(like)
    memory = least_memory(base, table)
    tracemalloc.start()
    try:
        models = train(base, table, memory)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + sum(array.nbytes for array in table) <= memory < 50 * MB
    assert models == train(base, table, GB)
