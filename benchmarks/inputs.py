"""The corpora, and each in the form that suits each tool. All is made once, outside the clock."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.tools import END_OF_TEXT, cores
from tokenmill.units import GB, MB, format_bytes

GROWN_COPIES = {"grown-1.2": 1, "grown-12": 10, "grown-50": 42}
_TINY_DOCUMENTS = 60
_SAMPLED_ONE_IN = 10
_PART_BYTES = 32 * MB
_SMALL_FILES = 100_000
_PROTEIN_SHARE = 300 / 1190  # of the code corpus, so that a small `code` gives small inputs throughout
_LOWER_CASE = slice(ord("a"), ord("z") + 1)
_AMINO_ACIDS = np.frombuffer(b"ACDEFGHIKLMNPQRSTVWY", np.uint8)


class Unavailable(Exception):
    """An input cannot be made here."""


@dataclass(frozen=True)
class Corpora:
    """`tiny-NAME` is the first few documents of NAME. `sample-NAME` is a tenth of it, and `held-out-NAME` another."""

    folder: Path

    def get(self, corpus: str, form: str = "parquet") -> Path:
        if form != "parquet":
            return self._made(f"{corpus}.{form}", lambda target: FORMS[form](self.get(corpus), target))
        if corpus.startswith("tiny-"):
            return self._made(f"{corpus}.parquet", partial(self._tiny, corpus.removeprefix("tiny-")))
        for prefix, first in (("sample-", 0), ("held-out-", _SAMPLED_ONE_IN // 2)):
            if corpus.startswith(prefix):
                return self._made(f"{corpus}.parquet", partial(self._sample, corpus.removeprefix(prefix), first))
        if corpus in GROWN_COPIES:
            return self._made(corpus, partial(self._grown, GROWN_COPIES[corpus]))
        if corpus == "protein":
            return self._made("protein.parquet", self._protein)
        if not (path := self.folder / f"{corpus}.parquet").exists():
            raise Unavailable(f"no {path.name}; run benchmarks/make_corpus.py")
        return path

    def tokenizer(self, corpus: str, preset: str | None) -> Path:
        """The Hub's GPT-2, or a preset trained on the corpus: one tokenizer.json for all tools."""
        if preset is None:
            script = "import transformers as t; t.AutoTokenizer.from_pretrained('openai-community/gpt2')"
        else:
            script = f"import tokenmill; tokenmill.train(sys.argv[2], like={preset!r}, workspace=sys.argv[1] + '/work')"

        def save(target: Path) -> None:
            command = [sys.executable, "-c", f"import sys; {script}.save_pretrained(sys.argv[1])"]
            if subprocess.run([*command, target, self.get(corpus)]).returncode:
                raise Unavailable("the tokenizer could not be made")
            shutil.rmtree(target / "work", ignore_errors=True)

        return self._made(f"{corpus}.{preset}" if preset else "gpt2", save) / "tokenizer.json"

    def python_with(self, requirement: str) -> Path:
        """The interpreter of an environment for a peer that cannot be installed beside tokenmill."""

        def install(target: Path) -> None:
            subprocess.run([sys.executable, "-m", "venv", target], check=True)
            pip = [target / "bin/python", "-m", "pip", "install", "--quiet"]
            if subprocess.run([*pip, requirement, f"numpy=={np.__version__}", f"pyarrow=={pa.__version__}"]).returncode:
                raise Unavailable(f"{requirement} could not be installed")

        return self._made(requirement, install) / "bin/python"

    def text_bytes(self, corpus: str, form: str = "parquet") -> int:
        if corpus in GROWN_COPIES:
            return GROWN_COPIES[corpus] * self.text_bytes("code")

        def count(target: Path) -> None:
            source = self.get(corpus)
            batches = _head(source, form) if form in _SELECT_FORMS else _batches(source)
            target.write_text(str(sum(pc.sum(pc.binary_length(batch["text"])).as_py() for batch in batches)))

        return int(self._made(f"{corpus}.{form}.size", count).read_text())

    def check_disk(self, size: float) -> None:
        if (free := shutil.disk_usage(self.folder).free) < size:
            raise Unavailable(f"needs {format_bytes(size)} of disk, {format_bytes(free)} free")

    def _made(self, name: str, make: Callable[[Path], None]) -> Path:
        path = self.folder / "prepared" / name
        if not path.exists():
            print(f"preparing {name}", flush=True)
            unfinished = path.with_name(f"unfinished-{os.getpid()}-{name}")
            path.parent.mkdir(exist_ok=True)
            try:
                make(unfinished)
                unfinished.rename(path)
            finally:
                shutil.rmtree(unfinished) if unfinished.is_dir() else unfinished.unlink(missing_ok=True)
        return path

    def _tiny(self, corpus: str, target: Path) -> None:
        source = pq.ParquetFile(self.get("code" if corpus in GROWN_COPIES else corpus))
        table = pa.Table.from_batches([next(source.iter_batches(_TINY_DOCUMENTS))])
        pq.write_table(table, target, row_group_size=_TINY_DOCUMENTS // 4)

    def _sample(self, corpus: str, first: int, target: Path) -> None:
        table = pq.read_table(self.get(corpus), columns=["text"])
        pq.write_table(table.take(np.arange(first, len(table), _SAMPLED_ONE_IN)), target)

    def _grown(self, copies: int, target: Path) -> None:
        """The sizes share their parts, through hard links."""
        parts = [f"grown-part-{copy:03}.parquet" for copy in range(copies)]
        missing = [part for part in parts if not (self.folder / "prepared" / part).exists()]
        self.check_disk(len(missing) * self.get("code").stat().st_size)
        target.mkdir()
        with ProcessPoolExecutor(cores()) as pool:
            for path in pool.map(self._grown_part, parts, range(copies)):
                os.link(path, target / path.name)

    def _grown_part(self, name: str, copy: int) -> Path:
        return self._made(name, lambda target: _write_copy(pq.ParquetFile(self.get("code")), target, copy))

    def _protein(self, target: Path) -> None:
        """Seeded random sequences of 20 letters, with no space: nearly every word is long and occurs once."""
        draw = np.random.default_rng(0)
        shares = draw.dirichlet(np.full(len(_AMINO_ACIDS), 5))
        left = self.text_bytes("code") * _PROTEIN_SHARE
        with pq.ParquetWriter(target, pa.schema({"text": pa.large_string()})) as writer:
            while left > 0:
                offsets = np.cumsum([0, *np.ceil(draw.lognormal(np.log(300), 0.7, 2_000))]).astype(np.int64)
                letters = draw.choice(_AMINO_ACIDS, offsets[-1], p=shares)
                texts = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(letters))
                writer.write_table(pa.table({"text": texts}))
                left -= len(letters)


def _permute_letters(texts: pa.StringArray, rng: np.random.Generator) -> pa.StringArray:
    table = np.arange(256, dtype=np.uint8)
    rng.shuffle(table[_LOWER_CASE])
    _, offsets, data = texts.buffers()
    letters = pa.py_buffer(table[np.frombuffer(data, np.uint8)])
    return pa.StringArray.from_buffers(len(texts), offsets, letters)


def _write_copy(source: pq.ParquetFile, target: Path, copy: int) -> None:
    """Plain copies would flatter any cache. So each has its own order, and one row group in eight has new words."""
    rng = np.random.default_rng(copy)
    with pq.ParquetWriter(target, pa.schema({"text": pa.string()}), compression="zstd") as writer:
        for group in rng.permutation(source.num_row_groups):
            texts = source.read_row_group(group, columns=["text"])["text"].combine_chunks()
            texts = texts.take(rng.permutation(len(texts)))
            if (group + copy) % 8 == 0:
                texts = _permute_letters(texts, rng)
            writer.write_table(pa.table({"text": texts}))


def _batches(source: Path, columns: tuple[str, ...] = ("text",)) -> Iterator[pa.RecordBatch]:
    return pq.ParquetFile(source, pre_buffer=False).iter_batches(1000, columns=list(columns))


def _texts(source: Path) -> Iterator[str]:
    return (text for batch in _batches(source) for text in batch["text"].to_pylist())


def _head(source: Path, form: str) -> Iterator[pa.RecordBatch]:
    """The documents of `select`'s inputs: 1 GB of them, or 100,000."""
    size = rows = 0
    for batch in _batches(source, ("id", "text")):
        if rows >= _SMALL_FILES if form == "files" else size >= GB:
            return
        yield batch
        size, rows = size + batch["text"].nbytes, rows + len(batch)


def _lines(source: Path, target: Path) -> None:
    with open(target, "w", encoding="utf-8", newline="") as file:
        file.writelines(text if text.endswith("\n") else text + "\n" for text in _texts(source))


def _parts(source: Path, target: Path) -> None:
    target.mkdir()
    size = 0
    for batch in _batches(source):
        if pc.any(pc.match_substring(batch["text"], END_OF_TEXT)).as_py():
            raise Unavailable(f"a document holds the separator {END_OF_TEXT}")
        with open(target / f"{size // _PART_BYTES:05}.txt", "ab") as file:
            size += file.write((END_OF_TEXT * bool(file.tell()) + END_OF_TEXT.join(batch["text"].to_pylist())).encode())


def _zstd_parts(source: Path, target: Path) -> None:
    """As public corpora come: files of JSON Lines, in which each text has an id and some facts about it."""
    target.mkdir()
    size = 0
    for batch in _batches(source, ("id", "text")):
        rows = (row | {"meta": {"characters": len(row["text"])}} for row in batch.to_pylist())
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        with open(target / f"{size // _PART_BYTES:05}.jsonl", "ab") as file:
            size += file.write(lines)
    for path in list(target.iterdir()):
        with pa.output_stream(f"{path}.zst") as packed:
            packed.write(path.read_bytes())
        path.unlink()


def _arrow(source: Path, target: Path) -> None:
    """What `datasets` keeps in its cache once it has loaded a corpus."""
    with pa.ipc.new_stream(str(target), pa.schema({"text": pa.string()})) as writer:
        for batch in _batches(source):
            writer.write_batch(batch)


def _uncompressed(source: Path, target: Path) -> None:
    with pq.ParquetWriter(target, pa.schema({"text": pa.string()}), compression="none", use_dictionary=False) as writer:
        for batch in _batches(source):
            writer.write_batch(batch)


def _jsonl(source: Path, target: Path) -> None:
    with open(target, "w", encoding="utf-8") as file:
        for batch in _head(source, "jsonl"):
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in batch.to_pylist())


def _csv(source: Path, target: Path, is_flat: bool = False) -> None:
    with pyarrow.csv.CSVWriter(target, pa.schema({"id": pa.int64(), "text": pa.string()})) as writer:
        for batch in _head(source, "csv"):
            texts = pc.replace_substring(batch["text"], "\n", " ") if is_flat else batch["text"]
            writer.write_table(pa.table({"id": batch["id"], "text": texts}))


def _files(source: Path, target: Path) -> None:
    for number, text in enumerate(islice(_texts(source), _SMALL_FILES)):
        (folder := target / f"{number // 1000:03}").mkdir(parents=True, exist_ok=True)
        (folder / f"{number:06}.txt").write_bytes(text.encode())


_SELECT_FORMS = {"jsonl": _jsonl, "csv": _csv, "flat.csv": partial(_csv, is_flat=True), "files": _files}
_TOOL_FORMS = {"txt": _lines, "parts": _parts, "zst": _zstd_parts, "arrow": _arrow}
FORMS = _TOOL_FORMS | {"uncompressed.parquet": _uncompressed} | _SELECT_FORMS
