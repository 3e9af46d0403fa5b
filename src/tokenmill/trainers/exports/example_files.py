"""Examples as axolotl and LLaMA-Factory store what they have tokenized, and the lines that point each at them."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pyarrow as pa
import yaml

from tokenmill.core.workspace.keys import hash_file, make_key
from tokenmill.tokens.dataset.layout import INFO_NAME, NO_LOSS, dataset_files
from tokenmill.tokens.dataset.stored_split import Documents
from tokenmill.trainers.exports.writer import Target, Writer


class ExampleWriter(Writer):
    """A folder for `load_from_disk`. It has no kept columns, since a collator would hand those to the model."""

    settings_name: ClassVar[str]

    def __init__(self, documents: Documents, target: Target) -> None:
        super().__init__(documents, target)
        self.lengths = {column: documents.list_lengths(column) for column in documents.id_columns}

    def names(self) -> list[str]:
        return [f"{self.split}/state.json"]  # the shard is named by its hash, once it is written

    def write(self, folder: Path) -> None:
        schema = self.batch(self.order[:1]).schema
        with pa.ipc.new_stream(folder / self.split, schema) as stream:
            for examples in self.small_blocks():
                stream.write_batch(self.batch(examples))

    @classmethod
    def files(cls, writers: Sequence[Self], folder: Path) -> dict[str, Path | bytes]:
        hashes = {writer.split: hash_file(folder / writer.split) for writer in writers}
        files = dataset_files({split: [(folder / split, hashes[split])] for split in hashes}, writers[0].info)
        del files[INFO_NAME]  # its sources and shares do not describe these rows
        settings = writers[0].settings(list(hashes), make_key(hashes)[:16])
        longest = max(writer.longest() for writer in writers)
        # The line end comes first because the file is appended to another, which may lack its last one.
        lines = f"\n# The longest example has {longest} tokens.\n{yaml.safe_dump(settings, sort_keys=False)}"
        return files | {cls.settings_name: lines.encode()}

    @abstractmethod
    def settings(self, splits: Sequence[str], version: str) -> dict[str, object]:
        """What the trainer's configuration needs to read these splits. `version` changes with their content."""

    def longest(self) -> int:
        """Of a preference pair, the prompt and the longer answer count."""
        first, *answers = (lengths[self.order] for lengths in self.lengths.values())
        return int((first + np.maximum(*answers) if answers else first).max())

    def batch(self, examples: np.ndarray) -> pa.RecordBatch:
        ids, labels = self.rows("input_ids", examples), self.rows("labels", examples)
        return pa.record_batch(_columns(ids, labels))

    def rows(self, column: str, examples: np.ndarray) -> list[np.ndarray]:
        lengths = self.lengths.get(column, self.documents.lengths)[examples]  # labels are as long as their ids
        return list(map(np.asarray, self.documents.slices(examples, np.zeros_like(lengths), lengths, column)))


class Axolotl(ExampleWriter):
    kinds = ("chat", "completion")
    settings_name = "axolotl.yaml"

    def settings(self, splits: Sequence[str], version: str) -> dict[str, object]:
        def entry(split: str) -> list[dict[str, str]]:
            # axolotl caches a dataset by this entry, not by its content. A revision has no other effect on a folder.
            return [{"path": self.target.folder, "split": split, "revision": version}]

        return {
            "datasets": entry("train"),
            **({"test_datasets": entry("validation")} if "validation" in splits else {}),
            "tokenizer_config": self.target.tokenizer_name,
            "excess_length_strategy": "raise",  # by default, it drops what is over 512 tokens
        }


class LlamaFactory(ExampleWriter):
    kinds = ("chat", "completion", "preference")
    settings_name = "llama-factory.yaml"

    def settings(self, splits: Sequence[str], version: str) -> dict[str, object]:
        """It will not start without the names of datasets, and reads none once it has `tokenized_path`."""
        held_out = {"eval_dataset": "tokenized"} if "validation" in splits else {}
        return {"tokenized_path": self.target.folder, "dataset": "tokenized", **held_out}

    def batch(self, examples: np.ndarray) -> pa.RecordBatch:
        if self.info.kind != "preference":
            return super().batch(examples)
        prompts = self.rows("prompt_ids", examples)
        columns: dict[str, pa.Array] = {}
        for side in ("chosen", "rejected"):
            pairs = list(zip(prompts, self.rows(f"{side}_ids", examples), strict=True))
            ids = [part for pair in pairs for part in pair]
            labels = [part for prompt, answer in pairs for part in (np.full(len(prompt), NO_LOSS), answer)]
            columns |= {f"{side}_{name}": column for name, column in _columns(ids, labels, parts=2).items()}
        return pa.record_batch(columns | dict.fromkeys(("images", "videos", "audios"), pa.nulls(len(examples))))


def _columns(ids: Sequence[np.ndarray], labels: Sequence[np.ndarray], parts: int = 1) -> dict[str, pa.Array]:
    """Each row is made of `parts` arrays that follow each other.

    The types are those that the trainers' own steps make, so that they can join these rows to others.
    """
    offsets = pa.array(np.cumsum([0, *map(len, ids)])[::parts], pa.int32())
    values = {
        "input_ids": np.concatenate(ids).astype(np.int32),
        "attention_mask": np.ones(offsets[-1].as_py(), np.int8),
        "labels": np.concatenate(labels).astype(np.int64),
    }
    return {name: pa.ListArray.from_arrays(offsets, numbers) for name, numbers in values.items()}
