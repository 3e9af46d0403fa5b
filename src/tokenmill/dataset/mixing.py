"""A mix: how many of an epoch's tokens each source gives. The loader and the exports both draw by it."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tokenmill.dataset.documents import Documents
from tokenmill.dataset.layout import TokenInfo
from tokenmill.dataset.shuffling import index_type, indices, permutation
from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.wording import printable

MOST_REPEATS = 4  # past this, repeated text is worth much less than new text
MOST_ROWS = 2**31  # in one epoch
SHARE_TOLERANCE = 0.005

MixSetting = Mapping[str, float] | str | bool | None
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_CANDIDATES = 4096  # documents that an export tries for the last tokens of a source
_BLOCK = 1 << 18


class SourceShare(NamedTuple):
    """One source's part in an epoch."""

    name: str
    tokens: int  # that the source has
    share: float
    epochs: float  # how often the epoch goes through it


@dataclass(frozen=True)
class Mix:
    """A mix as the user asked for it."""

    names: list[str]
    shares: list[float] | None  # they add up to 1. None: each source by its size
    epoch_tokens: int | None
    from_job: bool  # the job's report has warned about it already

    def parts(self, source_tokens: Sequence[int]) -> list[SourceShare]:
        """`source_tokens` are the tokens that can be drawn, after any cutting."""
        total = sum(source_tokens)
        shares = self.shares or [tokens / max(total, 1) for tokens in source_tokens]
        parts = []
        for name, tokens, share in zip(self.names, source_tokens, shares, strict=True):
            if share and not tokens:
                raise TokenmillError(
                    f'The source "{printable(name)}" has a share of {share:.1%}, but no row to draw. '
                    "Give it the share 0 in mix, or check what max_length leaves of it."
                )
            parts.append(SourceShare(name, tokens, share, share * (self.epoch_tokens or total) / max(tokens, 1)))
        return parts

    def check(self, parts: Sequence[SourceShare], rows: Sequence[int], drawn_tokens: Sequence[float]) -> None:
        """Refuse an epoch that is too long to plan. Warn of many repeats, and of one too short to hold the shares."""
        check_rows(sum(rows))
        for part, tokens in zip(parts, drawn_tokens, strict=True):
            name, share = printable(part.name), tokens / max(sum(drawn_tokens), 1)
            if not self.from_job and (warning := repeats_warning(part.name, part.epochs)):
                warnings.warn(warning, TokenmillWarning, stacklevel=6)
            if abs(share - part.share) > SHARE_TOLERANCE:
                message = (
                    f'The source "{name}" gets {share:.1%} of the tokens instead of {part.share:.1%}, because an epoch '
                    f"has only {sum(rows):,} rows. Raise epoch_tokens."
                )
                warnings.warn(message, TokenmillWarning, stacklevel=6)


def check_rows(rows: float) -> None:
    if rows > MOST_ROWS:
        raise TokenmillError(f"An epoch can have {MOST_ROWS:,} rows, and this one has more. Lower epoch_tokens.")


def repeats_warning(name: str, epochs: float) -> str | None:
    if round(epochs, 2) <= MOST_REPEATS:
        return None
    return (
        f'The source "{printable(name)}" is repeated {epochs:,.{1 if epochs > 4.1 else 2}f} times in one epoch of the '
        f"mix. A model learns little from more than {MOST_REPEATS} repeats. Lower its share, add text to it, or give "
        "the loader fewer epoch_tokens."
    )


def source_figures(info: TokenInfo) -> dict[str, list[dict[str, Any]]]:
    """For the report: each split's sources, each with how often an epoch of the job's own mix goes through it."""
    figures = {}
    for split, sources in info.sources.items():
        tokens, shares = sum(source.tokens for source in sources), sum(source.share or 0 for source in sources)
        figures[split] = [
            source.model_dump()
            | {"epochs": (source.share or 0) / shares * tokens / max(source.tokens, 1) if shares else 1.0}
            for source in sources
        ]
    return figures


def repeats_warnings(info: TokenInfo) -> list[str]:
    sources = source_figures(info).get("train", [])
    return [warning for source in sources if (warning := repeats_warning(source["name"], source["epochs"]))]


def choose_mix(documents: Documents, mix: MixSetting, epoch_tokens: int | str | None, by_default: bool) -> Mix | None:
    """None if each document is simply taken once. With `by_default`, the job's shares stand in for a missing `mix`."""
    names = [source.name for source in documents.sources]
    tokens = None if epoch_tokens is None else _token_count(epoch_tokens)
    shares = None
    if mix is True or (mix is None and by_default):
        if any(source.share for source in documents.sources):
            shares = [source.share or 0.0 for source in documents.sources]
        elif mix:
            raise TokenmillError(f'{documents.name} has no shares of its own. Give them like mix={{"web": 0.6, ...}}.')
    elif mix is not None and mix is not False:
        shares = _given_shares(_parsed(mix) if isinstance(mix, str) else mix, names, documents.name)
    if tokens is None and (shares is None or len(names) == 1):
        return None
    shares = shares and [share / sum(shares) for share in shares]
    return Mix(names or [documents.name], shares, tokens, from_job=mix is None and tokens is None)


def _token_count(given: int | str) -> int:
    """2B and 2e9 are both two billion."""
    match = re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?) ?([kmbgt]?)", str(given).strip().lower())
    tokens = round(float(match[1].replace("_", "")) * _MULTIPLES[match[2]]) if match else 0
    if tokens < 1:
        raise TokenmillError(f"epoch_tokens cannot be {given!r}. Give a number of tokens, like 500000 or 2B.")
    return tokens


def _parsed(mix: str) -> dict[str, float]:
    shares: dict[str, float] = {}
    for item in mix.split(","):
        name, _, share = (part.strip() for part in item.rpartition("="))
        if name in shares:
            raise TokenmillError(f'mix names the source "{printable(name)}" twice. Give each source one share.')
        try:
            shares[name] = float(share.removesuffix("%")) / (100 if share.endswith("%") else 1)
        except ValueError:
            name = ""
        if not name:
            raise TokenmillError(f'Cannot read "{printable(item)}" in mix. Write it like web=0.6,code=0.4.')
    return shares


def _given_shares(mix: Mapping[str, float], names: list[str], dataset: str) -> list[float]:
    if not isinstance(mix, Mapping):
        raise TokenmillError(f'mix cannot be a {type(mix).__name__}. Give it like {{"web": 0.6, "code": 0.4}}.')
    listed = printable(", ".join(names))
    for name, share in mix.items():
        if name not in names:
            known = f"Its sources: {listed}." if names else "It records no sources: tokenize it with named sources."
            raise TokenmillError(f'mix names "{printable(str(name))}", which is no source of {dataset}. {known}')
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) < math.inf:
            raise TokenmillError(f'The share of "{printable(name)}" in mix cannot be {share!r}. Give 0 or more.')
    total, missing = sum(mix.values()), [name for name in names if name not in mix]
    if missing and not math.isclose(total, 1, abs_tol=1e-6):
        raise TokenmillError(
            f'mix gives no share to "{printable(missing[0])}", and the other shares add up to {total:g}, not 1. '
            f"Give a share to each of {listed}; 0 leaves a source out."
        )
    if not total:
        raise TokenmillError("Every share in mix is 0. Give at least one source a share above 0.")
    return [float(mix.get(name, 0)) for name in names]


def source_tokens(lengths: np.ndarray, bounds: np.ndarray) -> list[int]:
    return [int(lengths[start:stop].sum(dtype=np.int64)) for start, stop in zip(bounds, bounds[1:], strict=False)]


def mixed_documents(mix: Mix, lengths: np.ndarray, bounds: np.ndarray, seed: int | None) -> np.ndarray:
    """The documents of one epoch, with the sources spread evenly over its tokens. Without `seed`, none is shuffled."""
    parts = mix.parts(source_tokens(lengths, bounds))
    check_rows(sum(part.epochs * rows for part, rows in zip(parts, np.diff(bounds), strict=True)))
    drawn = []
    for number, part in enumerate(parts):
        own = lengths[bounds[number] : bounds[number + 1]]
        key = None if seed is None else (seed, number)
        drawn.append(_draw(own, round(part.epochs * part.tokens), key).astype(index_type(len(lengths))))
        drawn[-1] += int(bounds[number])
    ends = [np.cumsum(lengths[documents], dtype=np.int64) for documents in drawn]
    mix.check(parts, list(map(len, drawn)), [int(end[-1]) if len(end) else 0 for end in ends])
    return _interleaved([pair for pair in zip(drawn, ends, strict=True) if len(pair[0])], lengths)


def _draw(lengths: np.ndarray, tokens: int, key: tuple[int, int] | None) -> np.ndarray:
    """Whole passes over one source, then as many documents as fit the rest of `tokens`."""
    if not tokens:
        return indices(0)
    passes, rest = divmod(tokens, int(lengths.sum(dtype=np.int64)))
    orders = [
        indices(len(lengths)) if key is None else permutation(len(lengths), *key, number, "export")
        for number in range(passes + bool(rest))
    ]
    if rest:
        last = orders.pop()
        fitting = int(np.cumsum(lengths[last], dtype=np.int64).searchsorted(rest, "right"))
        rest -= int(lengths[last[:fitting]].sum(dtype=np.int64))
        candidates, chosen = last[fitting : fitting + _CANDIDATES], []
        for place, length in enumerate(lengths[candidates].tolist()):
            if length <= rest:
                chosen.append(place)
                rest -= length
        others = np.setdiff1d(np.arange(len(candidates)), chosen)
        if len(others) and lengths[candidates[others]].min() < 2 * rest:  # too much by less than is missing now
            chosen.append(others[lengths[candidates[others]].argmin()])
        orders += [last[:fitting], candidates[sorted(chosen)]]
    return np.concatenate(orders)


def _interleaved(sources: list[tuple[np.ndarray, np.ndarray]], lengths: np.ndarray) -> np.ndarray:
    """A document whose middle is 30% of the way through its source's tokens comes 30% of the way through the epoch."""
    if not sources:
        raise TokenmillError("epoch_tokens is less than any document has. Raise it.")
    blocks = 1 + sum(len(documents) for documents, _ in sources) // _BLOCK
    cuts = [ends.searchsorted(np.linspace(0, ends[-1], blocks + 1)[1:], "right") for _, ends in sources]
    order = []
    for block in range(blocks):
        spans = [slice(cut[block - 1] if block else 0, cut[block]) for cut in cuts]
        taken = [
            (documents[span], ends[span], ends[-1]) for (documents, ends), span in zip(sources, spans, strict=True)
        ]
        times = np.concatenate([(ends - lengths[documents] / 2) / total for documents, ends, total in taken])
        order.append(np.concatenate([documents for documents, _, _ in taken])[times.argsort(kind="stable")])
    return np.concatenate(order)
