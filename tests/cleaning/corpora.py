"""Made-up documents whose similarity is known, and cleaning them."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import tokenmill

_LETTERS = "abcdefghijklmnopqrstuvwxyz"
HAN = [chr(code) for code in range(0x4E00, 0x5600)]
WORDS = ["".join(random.Random(seed).choices(_LETTERS, k=6)) for seed in range(5000)]


def words(seed, count, vocabulary=WORDS):
    return random.Random(seed).choices(vocabulary, k=count)


def document(seed, ending="end"):
    """It passes every quality rule. Two with one seed and different endings are near copies."""
    drawn = words(seed, 150)
    return f"the {'. '.join(' '.join(drawn[at : at + 30]) for at in range(0, 150, 30))} of {ending}."


def pair(seed, jaccard, vocabulary=WORDS, space=" "):
    """Two texts that have 100 different runs of five words between them, and share `jaccard` of those."""
    shared = round(100 * jaccard)
    own = (100 - shared) // 2
    drawn = words(seed, 104, vocabulary)
    start = drawn[: shared + 4]
    return [space.join(start + end) for end in (drawn[shared + 4 : shared + 4 + own], drawn[shared + 4 + own :])]


def lengths(texts):
    """A scoring function."""
    return [len(text) for text in texts]


def save(path, texts):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"text": texts}), path, row_group_size=50)
    return str(path)


@dataclass
class Cleaned:
    out: Path
    dropped: dict

    def rows(self, split="train"):
        files = sorted((self.out if split == "train" else self.out / split).glob("part-*.parquet"))
        return [row for file in files for row in pq.read_table(file).to_pylist()]

    def texts(self, split="train"):
        return [row["text"] for row in self.rows(split)]

    def drops(self, reason):
        """What the report says of a reason in the first source."""
        return next(of for of in self.report["provenance"]["sources"][0]["dropped"] if of["reason"] == reason)

    def facts(self, name):
        return next(stage["facts"] for stage in self.report["stages"] if stage["name"] == name)

    @property
    def report(self):
        return json.loads((self.out / "report.json").read_text())

    @property
    def stage(self):
        return next(stage for stage in self.report["stages"] if stage["name"] == "clean")

    @property
    def redone(self):
        return sorted(task["label"] for task in self.stage["task_list"])


def clean(folder, *sources, **settings):
    """A list of texts is saved as a file first."""
    paths = [save(folder / f"{at}.parquet", s) if isinstance(s, list) else s for at, s in enumerate(sources)]
    return Cleaned(folder / "out", tokenmill.select(paths, folder / "out", progress=False, **settings).dropped)
