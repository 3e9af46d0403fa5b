"""How well one tokenizer does on samples of text. The ids come from `tokenizers` itself."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenmill.core.workspace.keys import make_key
from tokenmill.errors import TokenmillError
from tokenmill.output.report.facts import Measures, PassagePiece, TokenizerMeasures
from tokenmill.output.report.stage_figures import ratio
from tokenmill.tokenizer.base import Base, parse_backend
from tokenmill.tokenizer.byte_level import unspell_bytes

PERCENTILES = (50, 90, 99)
_SPLIT_CHARACTERS = 280
_BATCH_DOCUMENTS = 64
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Excerpt:
    """The start of a document, or all of it."""

    text: str
    size: int
    document_size: int


@dataclass
class _Tally:
    size: int = 0
    words: int = 0
    round_trips: int = 0
    ids: Counter[int] = field(default_factory=Counter)
    lengths: list[int] = field(default_factory=list)

    def __add__(self, other: "_Tally") -> "_Tally":
        return _Tally(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


class TokenizerMeter:
    def __init__(self, base: Base) -> None:
        self._base = base
        self._tokenizer = parse_backend(base.json)
        self._vocab_size = self._tokenizer.get_vocab_size()
        self._added = set(self._tokenizer.get_added_tokens_decoder())
        self._unknown = self._tokenizer.token_to_id(base.unknown_token) if base.unknown_token else None
        self._byte_level = base.byte_level
        self._byte_fallback = bool(base.spec["model"].get("byte_fallback"))

    def judge(self, samples: Sequence[Sequence[Excerpt]]) -> TokenizerMeasures:
        """Measures for each sample, and for all together."""
        try:
            tallies = [self._tally(sample) for sample in samples]
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise TokenmillError(f"{self._base.name} cannot encode this text: {error}. Leave it out.") from error
        overall = sum(tallies, _Tally())
        spec = self._base.spec
        raw_bytes = set(filter(self._is_raw_bytes, overall.ids))
        return {
            "vocab_size": self._vocab_size,
            "pipeline": make_key(spec["normalizer"], spec["pre_tokenizer"], spec["model"].get("type")),
            "overall": self._measures(overall, raw_bytes),
            "sources": [
                {**self._measures(tally, raw_bytes), "split": self._split(_passage(sample))}
                for tally, sample in zip(tallies, samples, strict=True)
            ],
        }

    def _tally(self, sample: Sequence[Excerpt]) -> _Tally:
        tally = _Tally()
        for start in range(0, len(sample), _BATCH_DOCUMENTS):
            batch = sample[start : start + _BATCH_DOCUMENTS]
            encodings = self._tokenizer.encode_batch_fast([excerpt.text for excerpt in batch], add_special_tokens=False)
            rows = [encoding.ids for encoding in encodings]
            decoded = self._tokenizer.decode_batch(rows, skip_special_tokens=False)
            for excerpt, ids, text in zip(batch, rows, decoded, strict=True):
                tally.size += excerpt.size
                tally.words += len(excerpt.text.split())
                tally.round_trips += text == excerpt.text
                tally.ids.update(ids)
                tally.lengths.append(round(len(ids) * ratio(excerpt.document_size, excerpt.size)))
        return tally

    def _measures(self, tally: _Tally, raw_bytes: set[int]) -> Measures:
        tokens, lengths = tally.ids.total(), sorted(tally.lengths)
        learned = self._vocab_size - len(self._added)
        unknown = 0 if self._unknown is None else tally.ids[self._unknown]
        return {
            "tokens": tokens,
            "bytes_per_token": ratio(tally.size, tokens),
            "tokens_per_word": ratio(tokens, tally.words),
            "unknown_share": ratio(unknown, tokens),
            "byte_fallback_share": ratio(sum(tally.ids[token] for token in raw_bytes), tokens),
            "round_trip_share": ratio(tally.round_trips, len(lengths)),
            "unused_share": ratio(learned - len(tally.ids.keys() - self._added), learned),
            "length_percentiles": {f"p{p}": lengths[math.ceil(p * len(lengths) / 100) - 1] for p in PERCENTILES},
        }

    def _is_raw_bytes(self, token_id: int) -> bool:
        if token_id in self._added:
            return False
        token = self._tokenizer.id_to_token(token_id)
        if not self._byte_level:
            return self._byte_fallback and _BYTE_TOKEN.fullmatch(token) is not None
        try:
            unspell_bytes(token).decode()
        except UnicodeError:
            return True
        return False

    def _split(self, text: str) -> list[PassagePiece]:
        """Pieces that add up to `text`. Tokens that share a character share a piece; dropped text has no token."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        pieces: list[PassagePiece] = []
        shown = 0
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if not pieces or (start >= shown and end > shown):
                if start > shown and not self._byte_level:  # a byte-level token's offsets may omit its own space
                    pieces.append({"text": text[shown:start], "tokens": 0, "unknown": False})
                    shown = start
                pieces.append({"text": "", "tokens": 0, "unknown": False})
            pieces[-1]["text"] += text[shown:end]
            pieces[-1]["tokens"] += 1
            pieces[-1]["unknown"] |= token_id == self._unknown
            shown = max(shown, end)
        return pieces + ([{"text": text[shown:], "tokens": 0, "unknown": False}] if text[shown:] else [])


def _passage(sample: Sequence[Excerpt]) -> str:
    """A few lines' worth from the middle of the sample."""
    ordered = [*sample[len(sample) // 2 :], *sample[: len(sample) // 2]]
    text = max(ordered, key=lambda excerpt: min(len(excerpt.text), _SPLIT_CHARACTERS)).text
    return cut_at_space(text, _SPLIT_CHARACTERS)


def cut_at_space(text: str, most: int) -> str:
    """At most `most` characters, ending with a whole word if the script has spaces."""
    if len(text) <= most:
        return text
    space = text.rfind(" ", most // 2, most + 1)
    return text[: space if space > 0 else most]
