"""Which rows a step dropped, and why: one verdict byte for each row, and the texts of the first dropped ones."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.units import MB

KEPT = 0  # any other verdict is a position in the list of reasons, counted from 1
EXAMPLES_PER_REASON = 3
BLANK_REASONS = ("null", "empty")  # of rows that have no text to show

_MOST_TEXT_BYTES = 1 * MB
_SMALL_STEP_BYTES = 2 * MB
_EXAMPLE_CHARACTERS = 2000
_BLOCK_BYTES = 1 * MB

Stored = Path | bytes  # a file, or the content of one that is not written yet


class DroppedText(NamedTuple):
    text: str | None
    detail: str | None = None  # what was wrong with the row
    is_cut: bool = False

    @classmethod
    def example(cls, text: str | None, detail: str | None = None) -> "DroppedText":
        """With no more of the text than an example needs."""
        return cls(text and text[:_EXAMPLE_CHARACTERS], detail, len(text or "") > _EXAMPLE_CHARACTERS)


@dataclass(frozen=True)
class Drops:
    """The verdicts on a sequence of rows."""

    rows: int
    counts: dict[str, int] = field(default_factory=dict)  # by reason, in the order of the verdicts
    verdicts: Stored | None = None  # None if every row was kept
    texts: Stored | None = None
    lacks_texts: bool = False  # whether some dropped rows' texts are missing from `texts`, or cut

    @property
    def kept(self) -> int:
        return self.rows - sum(self.counts.values())

    @property
    def reasons(self) -> dict[int, str]:
        return dict(enumerate(self.counts, 1))

    def read_verdicts(self) -> np.ndarray:
        stored = np.frombuffer(decompressed(self.verdicts) if self.verdicts else b"", np.uint8)
        return np.pad(stored, (0, self.rows - len(stored)))

    def save(self, folder: Path, name: str) -> dict[str, Any]:
        """Write the files of a step's result. Returns the facts from which `load` finds them again."""
        files = {kind: content for kind in ("verdicts", "texts") if (content := getattr(self, kind))}
        for kind, content in files.items():
            (folder / f"{name}.{kind}").write_bytes(content)
        facts = {"rows": self.rows, "counts": list(self.counts.items()), "lacks_texts": self.lacks_texts}
        return facts | {kind: f"{name}.{kind}" for kind in files}

    @classmethod
    def load(cls, folder: Path, facts: Mapping[str, Any]) -> "Drops":
        verdicts, texts = (folder / facts[kind] if kind in facts else None for kind in ("verdicts", "texts"))
        return cls(facts["rows"], dict(facts["counts"]), verdicts, texts, facts["lacks_texts"])


class DropLog:
    """Collects verdicts, batch by batch. While every row is kept, it does nothing but count."""

    def __init__(self, text_bytes: int = _MOST_TEXT_BYTES) -> None:
        self.rows = 0
        self.counts: dict[str, int] = {}
        self._verdicts = CompressedBuffer()
        self._texts: dict[int, DroppedText] = {}
        self._examples: Counter[str] = Counter()
        self._room = text_bytes

    def add(self, count: int, dropped: Mapping[str, np.ndarray] | None = None) -> int:
        """Log `count` rows, of which `dropped` has the positions for each reason. Returns the first row's position."""
        first, self.rows = self.rows, self.rows + count
        if found := {reason: positions for reason, positions in (dropped or {}).items() if len(positions)}:
            verdicts = np.zeros(count, np.uint8)
            for reason, positions in found.items():
                self.counts[reason] = self.counts.get(reason, 0) + len(positions)
                verdicts[positions] = list(self.counts).index(reason) + 1
            self._verdicts.write(bytes(first - self._verdicts.size) + verdicts.tobytes())
        return first

    def wants_text(self, reason: str) -> bool:
        return self._room > 0 or self._examples[reason] < EXAMPLES_PER_REASON

    def add_text(self, position: int, reason: str, text: str | None, detail: str | None = None) -> None:
        """When the room is used up, only the beginnings of each reason's first few texts are still taken."""
        if not self.wants_text(reason):
            return
        self._examples[reason] += 1
        fits = len(text or "") <= self._room
        self._texts[position] = DroppedText(text, detail) if fits else DroppedText.example(text, detail)
        self._room -= len(text or "") + len(detail or "") + 100  # so that very short texts are limited in number too

    def finish(self) -> Drops:
        return Drops(self.rows, self.counts, self._verdicts.finish(), pack_texts(self._texts), self._room <= 0)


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
        if self._pending:
            self._frames.append(pa.compress(self._pending, "zstd", asbytes=True))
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


def decompressed(stored: Stored) -> bytes:
    return bytes(pa.CompressedInputStream(pa.BufferReader(content_of(stored)), "zstd").read())


def pack_texts(texts: Mapping[int, DroppedText]) -> bytes | None:
    buffer = CompressedBuffer()
    if texts:
        buffer.write(json.dumps(list(texts.items())).encode())
    return buffer.finish()


def unpack_texts(stored: Stored | None) -> dict[int, DroppedText]:
    """By position."""
    return {position: DroppedText(*text) for position, text in json.loads(decompressed(stored))} if stored else {}
