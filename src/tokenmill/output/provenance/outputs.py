"""An output folder, opened for looking at its rows: those that were kept, and those that were dropped."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from xxhash import xxh3_128_hexdigest

from tokenmill.corpus.formats.inputs import explain_damage
from tokenmill.corpus.selection.drops import REASONS, RowTotals
from tokenmill.corpus.selection.shard_reader import as_flags
from tokenmill.errors import TokenmillError
from tokenmill.output.provenance.lookup import DroppedRow, Lookup, Origin, check_size, open_trace, reading_trace
from tokenmill.output.provenance.rereading import Rereader
from tokenmill.output.provenance.token_text import Decoder
from tokenmill.output.provenance.trace import FOLDER, TOKENIZER_FILE
from tokenmill.tokens.dataset.layout import INFO_NAME, PREFERENCE_COLUMNS, TokenInfo, read_info, split_files
from tokenmill.tokens.dataset.stored_split import Documents, split_names
from tokenmill.wording import counted

if TYPE_CHECKING:
    from tokenmill.output.provenance.finding import Finder

Cells = dict[str, Any]  # a row's values by column, of whatever types the user keeps

# The rows of an output folder by number: those of its dataset, or of the Parquet shards that `select` wrote.


class OutputRows(Protocol):
    def __len__(self) -> int: ...

    def rows(self, numbers: np.ndarray) -> list[Cells]: ...


class TokenTable:
    def __init__(self, dataset_dir: Path, split: str) -> None:
        self._documents = Documents(dataset_dir, split)

    def __len__(self) -> int:
        return len(self._documents)

    def rows(self, numbers: np.ndarray) -> list[Cells]:
        names = [*self._documents.id_columns, *self._documents.kept_columns]
        columns = [self._documents.values(name, numbers) for name in names]
        return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


class TextTable:
    def __init__(self, files: Sequence[Path]) -> None:
        self._groups: list[tuple[Path, int]] = []
        sizes = [0]
        for path in files:
            with explain_damage(str(path)):
                metadata = pq.read_metadata(path)
            self._groups += [(path, index) for index in range(metadata.num_row_groups)]
            sizes += [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        self._firsts = np.cumsum(sizes)
        self._group = lru_cache(maxsize=4)(self._read_group)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def rows(self, numbers: np.ndarray) -> list[Cells]:
        groups = self._firsts.searchsorted(numbers, "right") - 1
        places = zip(groups.tolist(), (numbers - self._firsts[groups]).tolist(), strict=True)
        return [self._group(group).slice(row, 1).to_pylist()[0] for group, row in places]

    def holding(self, text: str) -> Iterator[np.ndarray]:
        """The rising numbers of the rows that hold the text."""
        for group, first in enumerate(self._firsts[:-1]):
            yield first + np.flatnonzero(
                as_flags(pc.match_substring(self._group(group)["text"], text).combine_chunks())
            )

    def _read_group(self, group: int) -> pa.Table:
        path, index = self._groups[group]
        with explain_damage(str(path)), pq.ParquetFile(path) as file:
            return file.read_row_group(index, use_threads=False)


_ROWS_AT_ONCE = 256
_WITH_LABELS = ("chat", "completion")
_PROMPT, _CHOSEN, _REJECTED = PREFERENCE_COLUMNS
_ANSWERS = {"target": {"target": "labels"}, "preference": {"chosen": _CHOSEN, "rejected": _REJECTED}}


@dataclass(frozen=True)
class Row:
    origin: Origin | None  # None in a folder that has no trace
    text: str | None
    split: str | None = None  # of a kept row
    number: int | None = None  # in that split
    ids: list[int] | None = None
    labels: list[int] | None = None  # one for each id
    answers: dict[str, list[int]] = field(default_factory=dict)  # the target, or the chosen and the rejected one
    columns: Cells = field(default_factory=dict)
    reason: str | None = None  # of a dropped row
    limit: str | None = None  # the reason's threshold
    value: float | str | None = None  # that the reason measured
    detail: str | None = None
    note: str | None = None  # why the text is missing or not whole
    original: "Row | None" = None  # of a copy


class Output:
    def __init__(self, folder: Path, tokenizer: str | None = None) -> None:
        """`folder` is OUT or OUT/dataset. `tokenizer` decodes the rows instead of the one that OUT holds."""
        self.notes: list[str] = []  # what the user should know about this folder
        self._tokenizer = tokenizer
        self._tables: dict[str, OutputRows] = {}
        self._finders: dict[str, Finder] = {}
        is_dataset = (folder / INFO_NAME).exists() and (folder / "dataset_dict.json").exists()
        self._out = folder.resolve().parent if is_dataset else folder
        self._dataset = folder if is_dataset else folder / "dataset"
        self._part = self._find_part(folder)
        # A dataset that was moved on its own may lie beside another run's trace.
        is_beside = self._part != "dataset" or self._dataset.resolve().name == "dataset"
        self._lookup = open_trace(self._out, self._part) if is_beside else None
        self._report = _report(self._out) if is_beside and not self._lookup else {}

    @cached_property
    def splits(self) -> list[str]:
        return split_names(self._dataset) if self._part == "dataset" else list(self._shard_files)

    @property
    def is_traced(self) -> bool:
        return self._lookup is not None

    @property
    def lone_source(self) -> str | None:
        """For a folder without a trace: its source, if it had only one."""
        sources = self._report.get("sources", [])
        return str(sources[0]) if len(sources) == 1 else None

    def size(self, split: str) -> int:
        return len(self._table(split))

    def dropped_counts(self) -> Counter[str]:
        if not self._lookup:
            facts = {stage["name"]: stage["facts"] for stage in self._report.get("stages", [])}
            return Counter(facts.get("select", {}).get("rows", {}).get("dropped", {}))
        return Counter(RowTotals.of(self._lookup.trace.drops).dropped)

    def kept(self, split: str, first: int = 0, source: str | None = None) -> Iterator[Row]:
        """The split's rows, or one source's among them, from the one numbered `first` on."""
        ranges = self._ranges(split, source)
        _check_row(first, sum(map(len, ranges)), f'The split "{split}"' + (f" of {source}" if source else ""))
        for rows in ranges:
            for start in range(first, len(rows), _ROWS_AT_ONCE):
                some = rows[start : start + _ROWS_AT_ONCE]
                yield from self._kept_rows(split, np.arange(some.start, some.stop))
            first = max(0, first - len(rows))

    def holding(self, text: str, split: str, source: str | None = None) -> Iterator[Row]:
        """The split's rows, or one source's among them, that hold the text."""
        ranges = self._ranges(split, source)
        bounds = np.array([bound for rows in ranges for bound in (rows.start, rows.stop)])
        for found in self._numbers_holding(text, split):
            found = found[bounds.searchsorted(found, "right") % 2 == 1]
            for start in range(0, len(found), _ROWS_AT_ONCE):
                yield from self._kept_rows(split, found[start : start + _ROWS_AT_ONCE])

    def dropped(self, reason: str | None, first: int = 0, source: str | None = None) -> Iterator[Row]:
        """The rows that were dropped for `reason`, or for any, from the one numbered `first` on."""
        found = self.dropped_counts()
        listing = ", ".join(f"{name} ({count:,})" for name, count in found.most_common())
        lookup = self._traced(f"which rows were dropped{f': {listing}' if found else ''}")
        if reason and reason not in (*found, *REASONS, *RowTotals.of(lookup.trace.drops).limits):
            choices = f"The reasons in this run: {listing}." if found else "This run dropped no rows."
            raise TokenmillError(f'There is no reason "{reason}". {choices}')
        sources = self._sources(source)
        with reading_trace(self._out, self._part):
            counts = Counter(RowTotals.of(drops for drops in lookup.trace.drops if drops.source in sources).dropped)
            total = counts[reason] if reason else counts.total()
            if not total:
                others = f" The reasons in this run: {listing}." if found else ""
                why = f" as {reason}" if reason else ""
                self.notes.append(f"No row{f' of {source}' if source else ''} was dropped{why}.{others}")
                return
            _check_row(first, total, "That list of dropped rows")
            with Rereader(lookup) as rereader:
                for row in lookup.dropped(reason, sources, first):
                    yield self._dropped_row(lookup, row, rereader)

    def dropped_holding(self, text: str, reason: str | None, source: str | None = None) -> Iterator[Row]:
        """The dropped rows that hold the text. One whose text is not to be had must not pass for one without it."""
        for row in self.dropped(reason, 0, source):
            if row.text is None and row.note:
                raise TokenmillError(f"Cannot search the dropped rows. {row.note}")
            if text in (row.text or ""):
                yield row

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self._tokenizer_json, self.info)

    def _ranges(self, split: str, source: str | None) -> list[range]:
        size = self.size(split)
        if source is None:
            return [range(size)]
        return self._traced("which source each row came from").ranges(split, self._sources(source))

    def _numbers_holding(self, text: str, split: str) -> Iterator[np.ndarray]:
        if isinstance(table := self._table(split), TextTable):
            return table.holding(text)
        from tokenmill.output.provenance.finding import Finder

        if not self._tokenizer_json:
            raise TokenmillError(f"The tokenizer of {self._dataset} was not found. Name it with --tokenizer.")
        if text not in self._finders:
            self._finders[text] = Finder(self._tokenizer_json, text)
        info = self.info
        kinds: dict[str, Sequence[str]] = {"preference": PREFERENCE_COLUMNS, "target": ("input_ids", "labels")}
        markers = len(info.prefix_ids), len(info.suffix_ids)
        return self._finders[text].rows(split_files(self._dataset, split), kinds.get(info.kind, ["input_ids"]), markers)

    def _kept_rows(self, split: str, numbers: np.ndarray) -> Iterator[Row]:
        with reading_trace(self._out, self._part):
            origins = self._lookup.origins_of_rows(split, numbers) if self._lookup else [None] * len(numbers)
        for number, origin, columns in zip(numbers.tolist(), origins, self._table(split).rows(numbers), strict=True):
            if self._part != "dataset":
                yield Row(origin, columns.pop("text"), split, number, columns=columns)
                continue
            kind, names = self.info.kind, self.info.label_names
            if names and columns["label"] in range(len(names)):
                columns["label"] = names[columns["label"]]
            ids = columns.pop(_PROMPT if kind == "preference" else "input_ids")
            labels = columns.pop("labels") if kind in _WITH_LABELS else None
            answers = {name: columns.pop(column) for name, column in _ANSWERS.get(kind, {}).items()}
            text = self.decoder.document(ids) if labels is None else self.decoder.text(ids)
            yield Row(origin, text, split, number, ids, labels, answers, columns)

    def _dropped_row(self, lookup: Lookup, row: DroppedRow, rereader: Rereader) -> Row:
        original = None
        if row.original:
            place = lookup.output_row(row.original) if self._part != "tokenizer" else None
            if place:
                original = next(self._kept_rows(place[0], np.array([place[1]])))
            else:
                original = Row(lookup.origin_of(row.original), None, note="The original is not in this folder.")
        found, limit = rereader.text(row), lookup.trace.drops[row.drops].limits.get(row.reason)
        shown = Row(row.origin, found.text, reason=row.reason, limit=limit, value=row.value, original=original)
        return replace(shown, detail=found.detail, note=found.note)

    def _find_part(self, folder: Path) -> str:
        if (self._dataset / INFO_NAME).exists():
            return "dataset"
        if self._shard_files:
            return "shards"
        if (self._out / FOLDER / "tokenizer").is_dir():
            return "tokenizer"
        problem = "holds no dataset and no shards" if folder.is_dir() else "is not a folder"
        raise TokenmillError(
            f"{folder} {problem}. Give the --out folder of `tokenmill run`, `tokenmill tokenize` or `tokenmill select`."
        )

    @cached_property
    def _shard_files(self) -> dict[str, list[Path]]:
        folders = [self._out, *sorted(path for path in self._out.glob("[!.]*") if path.is_dir())]
        files = {folder: sorted(folder.glob("part-[0-9]*.parquet")) for folder in folders}
        return {"train" if folder == self._out else folder.name: found for folder, found in files.items() if found}

    @cached_property
    def info(self) -> TokenInfo:
        return read_info(self._dataset)

    def _table(self, split: str) -> OutputRows:
        if self._part == "tokenizer":
            raise TokenmillError(f"{self._out} holds a tokenizer, and no rows. To see those left out, pass --dropped.")
        if split not in self.splits:
            raise TokenmillError(f'{self._out} has no split "{split}". Its splits: {", ".join(self.splits)}.')
        if split not in self._tables:
            is_tokens = self._part == "dataset"
            table = TokenTable(self._dataset, split) if is_tokens else TextTable(self._shard_files[split])
            if self._lookup:
                check_size(self._lookup, self._out, split, len(table))
            self._tables[split] = table
        return self._tables[split]

    def _traced(self, what: str) -> Lookup:
        if not self._lookup:
            raise TokenmillError(
                f"{self._out} has no {FOLDER} folder, as when an earlier tokenmill wrote it, "
                f"so it does not say {what}. Run the job again to record that."
            )
        return self._lookup

    def _sources(self, name: str | None) -> set[int]:
        names = self._traced("which source each row came from").trace.sources
        if name is not None and name not in names:
            raise TokenmillError(f'There is no source "{name}". The sources: {", ".join(names[:30])}.')
        return {position for position, own in enumerate(names) if name in (None, own)}

    @cached_property
    def _tokenizer_json(self) -> str | None:
        info = self.info
        if info.tokenizer_folder and not self._tokenizer:
            with suppress(OSError):
                content = (self._dataset / info.tokenizer_folder / TOKENIZER_FILE).read_bytes()
                # Training into the same folder replaces the tokenizer, and leaves the dataset.
                if not self._lookup or self._lookup.trace.tokenizer_hash in (None, xxh3_128_hexdigest(content)):
                    return content.decode()
        elif found := self._load_tokenizer(info):
            return found
        self.notes.append("The dataset's tokenizer was not found, so ids are shown. Name it with --tokenizer.")
        return None

    def _load_tokenizer(self, info: TokenInfo) -> str | None:
        """An earlier version did not copy a tokenizer that the run was given. It stored only its name."""
        from tokenmill.tokenizer.loading import load_trained

        if self._tokenizer:
            return load_trained(self._tokenizer).json
        beside = [str(self._out / "tokenizer")] if (self._out / "tokenizer").is_dir() else []
        was_trained = any(stage["name"] == "train" for stage in self._report.get("stages", []))
        for candidate in beside if was_trained else [info.tokenizer, *beside]:
            with suppress(TokenmillError):
                found = load_trained(candidate)
                if _vocab_size(found.spec) == info.vocab_size:
                    return found.json
        return None


def _check_row(row: int, count: int, what: str) -> None:
    if row and row >= count:
        raise TokenmillError(f"{what} has {counted(count, 'row')}, numbered from 0, so there is no row {row}.")


def _vocab_size(spec: dict[str, Any]) -> int:
    vocab = spec["model"]["vocab"]
    ids = vocab.values() if isinstance(vocab, dict) else [len(vocab) - 1]
    return 1 + int(max([*ids, *(token["id"] for token in spec["added_tokens"])]))


def _report(out: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((out / "report.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
