import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys
from collections import Counter

from tests.training.texts import TRAINING
from tokenmill.tokenizer.loading import load_base
from tokenmill.learning.families import Limits, TrainingResources, train_models
from tokenmill.learning.trainer import warm_up
from tokenmill.learning.counting.table import WordTable


def loaded():
    modules = [module for name, module in sys.modules.items() if name.startswith("tokenmill.learning")]
    return {name: len(getattr(value, "signatures", ())) for module in modules for name, value in vars(module).items()}


table = WordTable.from_counts(Counter(word.encode() for text in TRAINING for word in text.split()))
for base in map(load_base, ["gpt2", "gemma", "bert", "t5"]):
    warm_up(base)
    before = loaded()
    list(train_models(base, table, [4000], Limits(), TrainingResources(10**9, 1), lambda made: None))
    assert before["merge_pairs"] and loaded() == before, loaded().items() - before.items()
"""


def test_training_loads_no_kernel_after_warming_up():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, cwd=Path(__file__).parents[2])
