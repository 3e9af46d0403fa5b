"""Finding a text among the rows of a dataset, wherever its tokens begin and end.

Each chunk of ids is spelled out as bytes, and those are searched. Only one chunk is in memory at a time.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from tokenmill.core.kernels.intrinsics import load_eight, store_eight
from tokenmill.core.kernels.jit import kernel
from tokenmill.core.kernels.strings import unsigned
from tokenmill.corpus.formats.inputs import explain_damage
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.base import parse_backend
from tokenmill.tokenizer.byte_level import unspell_bytes
from tokenmill.tokens.dataset.stored_split import list_offsets

_SLACK = 16  # tokens are copied in pieces of this size
_SPACE = "▁"  # as SentencePiece writes it
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}
_PROBE = "a  a\na,a"
_NEEDLESS_SPACE = re.compile(r"(?<=[^\w\s]|[\u2e80-\ud7ff]) | (?=[^\w\s]|[\u2e80-\ud7ff])")


class Finder:
    """The text is normalized as the tokenizer did with the rows, so one that lower-cases finds any case."""

    def __init__(self, tokenizer_json: str, text: str) -> None:
        self._json, spec = tokenizer_json, json.loads(tokenizer_json)
        # Without its model, which takes longer to load than a scan of many million tokens.
        self._steps = parse_backend(json.dumps(spec | {"model": _NO_MODEL, "added_tokens": [], "post_processor": None}))
        self._is_byte_level = '"ByteLevel"' in json.dumps([spec["pre_tokenizer"], spec["decoder"]])
        spellings = _spellings(spec, self._is_byte_level)
        self._text = self._normalized(text.encode(errors="replace").decode())
        self._loses_spaces = self._forgets_spaces()
        self._wanted = self._text.encode()
        if self._loses_spaces:
            spellings = [b"".join(spelling.split()) for spelling in spellings]
            self._wanted = "".join(self._text.split()).encode()
        if not self._wanted:
            raise TokenmillError("The tokenizer keeps nothing of the text to find. Give one with letters or digits.")
        self._bytes = np.frombuffer(b"".join(spellings) + bytes(_SLACK), np.uint8).copy()
        self._starts = np.cumsum([0, *map(len, spellings)], dtype=np.int32)
        self._buffer = bytearray()

    def rows(self, files: Sequence[Path], columns: Sequence[str], markers: tuple[int, int]) -> Iterator[np.ndarray]:
        """The rising numbers of the rows that hold the text. `markers` are the ids that each starts and ends with."""
        first = 0
        for path in files:
            with explain_damage(str(path)), pa.OSFile(str(path)) as file:
                for chunk in pa.ipc.open_stream(file):
                    if found := {row for name in columns for row in self._rows_of(chunk.column(name), markers)}:
                        yield first + np.array(sorted(found))
                    first += len(chunk)

    def _rows_of(self, lists: pa.Array, markers: tuple[int, int]) -> Iterator[int]:
        ids, offsets = lists.values.to_numpy(), list_offsets(lists).astype(np.int64)
        bounds = np.zeros(len(offsets), np.int64)
        while not _spell(
            ids, offsets, *markers, self._bytes, self._starts, np.frombuffer(self._buffer, np.uint8), bounds
        ):
            self._buffer = bytearray(2 * len(self._buffer) + len(ids) + _SLACK)
        start = 0
        while (start := self._buffer.find(self._wanted, start, bounds[-1])) >= 0:
            row = int(bounds.searchsorted(start, "right")) - 1
            is_inside = start + len(self._wanted) <= bounds[row + 1]
            if is_inside and (not self._loses_spaces or self._is_spaced_alike(ids[offsets[row] : offsets[row + 1]])):
                yield row
            start = int(bounds[row + 1])

    def _forgets_spaces(self) -> bool:
        """Whether the tokens leave out spaces between words. Then only the decoded row can tell where those were."""
        if not self._steps.pre_tokenizer:
            return False
        probe = self._normalized(_PROBE)
        words = "".join(word for word, _ in self._steps.pre_tokenizer.pre_tokenize_str(probe))
        return (unspell_bytes(words).decode() if self._is_byte_level else words.replace(_SPACE, " ")).strip() != probe

    @cached_property
    def _backend(self) -> Tokenizer:
        return parse_backend(self._json)

    def _is_spaced_alike(self, ids: np.ndarray) -> bool:
        decoded = self._backend.decode(ids.tolist(), skip_special_tokens=False)
        wanted, found = (_NEEDLESS_SPACE.sub("", " ".join(text.split())) for text in (self._text, decoded))
        return wanted in found

    def _normalized(self, text: str) -> str:
        """As in the middle of a row: between digits, so that nothing is stripped or put in front."""
        if self._steps.normalizer:
            text = self._steps.normalizer.normalize_str(f"0{text}0").partition("0")[2].rpartition("0")[0]
        return text if self._is_byte_level else text.replace(_SPACE, " ")


def _spellings(spec: dict[str, Any], is_byte_level: bool) -> list[bytes]:
    """The bytes that each id stands for."""
    model, added = spec["model"], {token["id"]: token["content"] for token in spec["added_tokens"]}
    prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""

    def spelled(token: str) -> bytes:
        token = token.removeprefix(prefix).removesuffix(suffix) or token
        if is_byte_level:
            try:
                return unspell_bytes(token)
            except UnicodeEncodeError:  # an added token, which stands for its own text
                return token.encode()
        if model.get("byte_fallback") and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return token.replace(_SPACE, " ").encode()

    vocab = model["vocab"]
    ids = vocab.items() if isinstance(vocab, dict) else ((token, id) for id, (token, _) in enumerate(vocab))
    spellings = {id: spelled(token) for token, id in ids}
    spellings |= {id: (text if is_byte_level else text.replace(_SPACE, " ")).encode() for id, text in added.items()}
    return [spellings.get(id, b"") for id in range(max(spellings) + 1)]


@kernel
def _spell(
    ids: np.ndarray,
    offsets: np.ndarray,
    before: int,
    after: int,
    spellings: np.ndarray,
    starts: np.ndarray,
    text: np.ndarray,
    bounds: np.ndarray,
) -> bool:
    """Write the rows end to end into `text`, and their ends into `bounds`. False if they do not fit."""
    size = 0
    for row in range(len(offsets) - 1):
        for place in range(offsets[row] + before, offsets[row + 1] - after):
            id = unsigned(ids[unsigned(place)])
            if id >= len(starts) - 1:  # of another tokenizer than the one that was named
                continue
            start = np.int64(starts[id])
            length = starts[id + np.uint64(1)] - start
            if size + length + _SLACK > len(text):
                return False
            done = 0
            while True:
                store_eight(text, size + done, load_eight(spellings, start + done))
                store_eight(text, size + done + 8, load_eight(spellings, start + done + 8))
                if (done := done + _SLACK) >= length:
                    break
            size += length
        bounds[row + 1] = size
    return True
