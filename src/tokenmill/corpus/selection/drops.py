"""Dropping rows. Any step logs what it drops in a `DropLog`, and its stage returns that as `Drops`.

A run's totals are the sum of its `Drops`, and its trace is the list of them.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.steps import StepContext
from tokenmill.errors import TokenmillError
from tokenmill.units import MB

# Each reason, with what to do if it has dropped every row. A reason that has a limit needs no line here.
NO_DOCUMENT = {  # of rows in which a reader found no text to show
    "git": "Name files that hold text.",
    "binary": "Name files that hold text.",
    "not_a_page": "Name WARC files that hold HTML pages.",
    "page_too_large": "Name files with smaller pages.",
    "no_text": "Pages that scripts fill in have no text in their HTML.",
}
REASONS = NO_DOCUMENT | {
    "malformed": "Run without --on-error skip to see why.",
    "query": "Loosen the query's WHERE.",
    "where": "Loosen --where.",
    "null": "Check that --column, --chat or --prompt names the right column.",
    "empty": "Check that --column, --chat or --prompt names the right column.",
    "same_answers": "Check that --chosen and --rejected name different columns.",
    "transform": "The transform must return the text that it keeps.",
    "transform_error": "Run without --on-error skip to see why.",
    "too_short": "Lower --min-characters.",
    "too_long": "Raise --max-characters.",
    "blocked_domain": "Check the list in --block-domains.",
    "language": "Check --language.",
    "contaminated": "Check that --decontaminate does not name the corpus itself.",
    "score": "Lower --min-score, or raise --top-score.",
    "duplicate": "Check that it does not repeat another source or split.",
    "near_duplicate": "Check that it does not repeat another source or split.",
    "held_out_input": "Check that it does not repeat a held-out split.",
    "nothing_to_learn": "Check --loss, and the messages' weights.",
}
BLANK_REASONS = ("null", "empty")  # of rows that have no text to show
KEPT = 0  # any other verdict is a position in `Drops.counts`, counted from 1
EXAMPLES_PER_REASON = 3

_MOST_TEXT_BYTES = 1 * MB
_SMALL_STEP_BYTES = 2 * MB
_EXAMPLE_CHARACTERS = 2000
_BLOCK_BYTES = 1 * MB
_FILES: Final = ("verdicts", "values", "originals", "texts")

Stored = Path | bytes  # a file, or the content of one that is not written yet
Stretch = tuple[int, int, int]  # of rows that follow each other: the file's position, the first row, and their number


class SavedDrops(TypedDict):
    """A `DropLog` in a step's facts."""

    rows: int
    counts: list[tuple[str, int]]
    limits: dict[str, str]
    # The names of its files in the step's folder.
    verdicts: NotRequired[str]
    values: NotRequired[str]
    originals: NotRequired[str]
    texts: NotRequired[str]


class DropFacts(TypedDict, total=False):
    """The base of the facts of every step that may drop rows."""

    drops: SavedDrops
    blanks: SavedDrops  # the null and empty texts that it met in a shard that is read in place


class DroppedText(NamedTuple):
    text: str | None
    detail: str | None = None  # what was wrong with the row
    is_cut: bool = False


@dataclass(frozen=True)
class RowLog:
    """Where some rows lie in the files of a source. Read it with `origins.Origins`."""

    files: tuple[str, ...]
    runs: Stored | tuple[Stretch, ...]
    first_row: int = 0  # if the step read a range of one file: the rows before it
    members: Stored | None = None  # [position in `files`, path] of each file inside an archive; they follow `files`


@dataclass(frozen=True)
class Drops:
    """The verdicts of one step, on the rows of `log` or else on the documents of `shard`.

    Documents keep the numbers that selection gave them, whatever is dropped later.
    """

    rows: int
    counts: dict[str, int] = field(default_factory=dict)  # by reason, in the order of the verdicts
    limits: dict[str, str] = field(default_factory=dict)  # a reason's threshold, like min_doc_words=50
    verdicts: Stored | None = None  # a byte for each row; None if every row was kept
    values: Stored | None = None  # for each dropped row, what was measured
    value_names: dict[str, list[str]] = field(default_factory=dict)  # of a reason whose values are places in a list
    originals: Stored | None = None  # for each dropped row, the shard and the document that it is a copy of
    texts: Stored | None = None  # of the first dropped rows. They never leave the workspace
    source: int = 0
    shard: int | None = None  # its position. Beside `log`: the shard is those very rows, read in place
    log: RowLog | None = None

    @classmethod
    def load(
        cls,
        record: Record,
        saved: SavedDrops,
        source: int = 0,
        shard: int | None = None,
        log: RowLog | None = None,
    ) -> "Drops":
        """`saved` is among the record's facts."""
        verdicts, values, originals, texts = (record.path(saved[kind]) if kind in saved else None for kind in _FILES)
        counts, limits = dict(saved["counts"]), saved["limits"]
        return cls(saved["rows"], counts, limits, verdicts, values, {}, originals, texts, source, shard, log)

    @property
    def kept(self) -> int:
        return self.rows - sum(self.counts.values())

    def read_verdicts(self) -> np.ndarray:
        return read_array(self.verdicts, np.uint8, self.rows)

    def read_values(self) -> np.ndarray:
        return read_array(self.values, "<f8", self.rows - self.kept, np.nan)

    def read_originals(self) -> np.ndarray:
        return read_array(self.originals, "<i8", 2 * (self.rows - self.kept), -1).reshape(-1, 2)


class DropLog:
    """Collects verdicts, batch by batch. While every row is kept, it does nothing but count."""

    def __init__(self, limits: Mapping[str, str] | None = None, text_bytes: int = _MOST_TEXT_BYTES) -> None:
        self.rows = 0
        self.counts: dict[str, int] = {}
        self._limits = dict(limits or {})
        self._verdicts, self._values = CompressedBuffer(), CompressedBuffer()
        self._texts: dict[int, DroppedText] = {}
        self._examples: Counter[str] = Counter()
        self._room = text_bytes

    def add(
        self,
        count: int,
        dropped: Mapping[str, np.ndarray] | None = None,
        values: Mapping[str, np.ndarray] | None = None,
    ) -> int:
        """Log `count` more rows, and return the position of the first.

        `dropped` has each reason's rows among them, as flags or as positions. A row counts for the first reason that
        names it. `values` has what a reason measured, with one number for each of the rows.
        """
        first, self.rows, earlier = self.rows, self.rows + count, sum(self.counts.values())
        named = {reason: np.flatnonzero(at) if at.dtype == bool else at for reason, at in (dropped or {}).items()}
        if not any(map(len, named.values())):
            return first
        verdicts, measured = np.zeros(count, np.uint8), np.full(count if values else 0, np.nan, "<f8")
        for reason, positions in named.items():
            if len(positions) and len(positions := positions[verdicts[positions] == KEPT]):
                self.counts.setdefault(reason, 0)
                verdicts[positions] = code = list(self.counts).index(reason) + 1
                self.counts[reason] += int(np.count_nonzero(verdicts == code))
                if values and reason in values:
                    measured[positions] = values[reason][positions]
        self._verdicts.write(bytes(first - self._verdicts.size) + verdicts.tobytes())
        if values:
            unmeasured = np.full(earlier - self._values.size // measured.itemsize, np.nan, measured.dtype)
            self._values.write(unmeasured.tobytes() + measured[verdicts != KEPT].tobytes())
        return first

    def wants_text(self, reason: str) -> bool:
        return self._room > 0 or self._examples[reason] < EXAMPLES_PER_REASON

    def add_text(self, position: int, reason: str, text: str | None, detail: str | None = None) -> None:
        """When the room is used up, only the beginnings of each reason's first few texts are still taken."""
        if not self.wants_text(reason):
            return
        self._examples[reason] += 1
        is_cut = len(text or "") > max(self._room, _EXAMPLE_CHARACTERS)
        self._texts[position] = DroppedText(text[:_EXAMPLE_CHARACTERS] if text and is_cut else text, detail, is_cut)
        self._room -= len(text or "") + len(detail or "") + 100  # so that very short texts are limited in number too

    def finish(self, originals: Sequence[Sequence[int]] | np.ndarray = ()) -> Drops:
        return Drops(
            self.rows,
            self.counts,
            self._limits,
            self._verdicts.finish(),
            self._values.finish(),
            originals=compressed(np.asarray(originals, "<i8").tobytes()),
            texts=compressed(json.dumps(list(self._texts.items())).encode()) if self._texts else None,
        )

    def save(self, context: StepContext) -> DropFacts:
        """Write the log into the step's folder. Returns the facts from which `drops_of` finds it again."""
        return {"drops": self.save_as(context, "drops")}

    def save_as(
        self, context: StepContext, name: str, originals: Sequence[Sequence[int]] | np.ndarray = ()
    ) -> SavedDrops:
        """For a step that has several logs."""
        drops = self.finish(originals)
        saved: SavedDrops = {"rows": drops.rows, "counts": list(drops.counts.items()), "limits": drops.limits}
        for kind in _FILES:
            if content := getattr(drops, kind):
                (context.folder / f"{name}.{kind}").write_bytes(content)
                saved[kind] = f"{name}.{kind}"
        return saved


class CompressedBuffer:
    def __init__(self) -> None:
        self.size = 0
        self._frames: list[bytes] = []
        self._pending = bytearray()

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self._pending += data
        if len(self._pending) >= _BLOCK_BYTES:
            self._compress()

    def finish(self) -> bytes | None:
        """Zstandard frames, or None if nothing was written."""
        self._compress()
        return b"".join(self._frames) or None

    def _compress(self) -> None:
        if frame := compressed(self._pending):
            self._frames.append(frame)
            self._pending = bytearray()


def among(verdicts: np.ndarray, codes: Collection[int]) -> np.ndarray:
    """`np.isin`, which takes 9 ns for each byte. Mostly there are only one or two codes to compare with."""
    found = np.zeros(len(verdicts), bool)
    for code in codes:
        found |= verdicts == code
    return found


def text_room(size: int) -> int:
    """How much dropped text a step stores that reads `size` bytes. A strict condition must not cost a second corpus."""
    return _MOST_TEXT_BYTES if size <= _SMALL_STEP_BYTES else min(_MOST_TEXT_BYTES, size // 100)


def content_of(stored: Stored) -> bytes:
    return stored if isinstance(stored, bytes) else stored.read_bytes()


def compressed(data: bytes | bytearray) -> bytes | None:
    return pa.compress(data, "zstd", asbytes=True) if data else None


def decompressed(stored: Stored) -> bytes:
    return bytes(pa.CompressedInputStream(pa.BufferReader(content_of(stored)), "zstd").read())


def read_array(stored: Stored | None, dtype: Any, size: int, rest: float = KEPT) -> np.ndarray:
    """Its end is not stored where that is all `rest`."""
    array = np.frombuffer(decompressed(stored) if stored else b"", dtype)
    return array if len(array) == size else np.concatenate((array, np.full(size - len(array), rest, dtype)))


def unpack_texts(stored: Stored | None) -> dict[int, DroppedText]:
    """By position."""
    return {position: DroppedText(*text) for position, text in json.loads(decompressed(stored))} if stored else {}


# Rows read = rows kept + rows dropped, by reason.


@dataclass(frozen=True)
class RowTotals:
    read: int
    dropped: dict[str, int]
    limits: dict[str, str]  # of the reasons that have one

    @classmethod
    def of(cls, all_drops: Iterable[Drops]) -> "RowTotals":
        read, dropped, limits = 0, Counter[str](), dict[str, str]()
        for drops in all_drops:
            read += drops.rows if drops.log else 0
            dropped.update(drops.counts)
            limits |= drops.limits
        return cls(read, dict(dropped), limits)

    @property
    def kept(self) -> int:
        return self.read - sum(self.dropped.values())

    def check_any_kept(self, subject: str, files: str) -> None:
        if not self.read:
            raise TokenmillError(f"{subject} is empty: there are no rows in {files}. Name files that hold text.")
        if not self.kept:
            raise TokenmillError(f"{subject} is empty: every row of {files} was dropped {self.explanation}")

    @property
    def explanation(self) -> str:
        """The end of a sentence that says that no row is left, and the remedy."""
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in self.dropped.items())
        most = max(self.dropped, key=self.dropped.__getitem__)
        return f"({reasons}). {REASONS.get(most) or f'Loosen {self.limits.get(most, most)}.'}"


def totals_by_source(all_drops: Sequence[Drops], sources: int) -> list[RowTotals]:
    groups: list[list[Drops]] = [[] for _ in range(sources)]
    for drops in all_drops:
        groups[drops.source].append(drops)
    return [RowTotals.of(group) for group in groups]
