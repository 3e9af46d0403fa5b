"""A mix: how many of an epoch's tokens each source gives. The loader and the exports both draw by it."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypedDict

import numpy as np

from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.tokens.dataset.layout import TokenInfo
from tokenmill.tokens.dataset.stored_split import Documents
from tokenmill.wording import printable

MOST_REPEATS = 4  # past this, repeated text is worth much less than new text
MOST_ROWS = 2**31  # in one epoch
SHARE_TOLERANCE = 0.005

MixSetting = Mapping[str, float] | str | bool | None
PhasesSetting = Sequence[Mapping[str, Any]] | None
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


class SourceShare(NamedTuple):
    """One source's part in an epoch."""

    name: str
    tokens: int  # that the source has
    share: float
    epochs: float  # how often the epoch goes through it


class Phase(NamedTuple):
    """A part of an epoch in which the shares stay the same."""

    shares: list[float] | None = None  # they add up to 1. None: each source by its size
    tokens: int | None = None  # None: as many as the split has


@dataclass(frozen=True)
class Mix:
    """A mix as the user asked for it."""

    names: list[str]
    phases: list[Phase]
    # No step comes before one of an earlier phase, or of an earlier pass over a source. Without this, as stored states
    # of plain mixes need it, rows that are near each other may change places.
    strict: bool = False
    from_job: bool = False  # the job's report has warned about it already

    def parts(self, source_tokens: Sequence[int]) -> list[list[SourceShare]]:
        """For each phase. `source_tokens` are the tokens that can be drawn, after any cutting."""
        total, parts = sum(source_tokens), []
        for phase in self.phases:
            shares = phase.shares or [tokens / max(total, 1) for tokens in source_tokens]
            parts.append(
                [
                    SourceShare(name, tokens, share, share * (phase.tokens or total) / max(tokens, 1))
                    for name, tokens, share in zip(self.names, source_tokens, shares, strict=True)
                ]
            )
        for part in (part for phase_parts in parts for part in phase_parts if part.share and not part.tokens):
            raise TokenmillError(
                f'The source "{printable(part.name)}" has a share of {part.share:.1%}, but no row to draw. '
                "Give it the share 0 in mix, or check what max_length leaves of it."
            )
        return parts

    def check(self, parts: Sequence[Sequence[SourceShare]], rows: np.ndarray, row_tokens: np.ndarray | int) -> None:
        """Warn of many repeats, and of a phase too short to hold the shares. `rows` is by phase and source."""
        for part in over_all_phases(parts):
            if not self.from_job and (warning := repeats_warning(part.name, part.epochs)):
                warnings.warn(warning, TokenmillWarning, stacklevel=7)
        for number, (phase_parts, counts) in enumerate(zip(parts, rows, strict=True), 1):
            where, remedy = (f"phase {number}", "its tokens") if len(parts) > 1 else ("an epoch", "epoch_tokens")
            for part, share in zip(phase_parts, counts * row_tokens / max((counts * row_tokens).sum(), 1), strict=True):
                if abs(share - part.share) > SHARE_TOLERANCE:
                    message = (
                        f'The source "{printable(part.name)}" gets {share:.1%} of the tokens instead of '
                        f"{part.share:.1%}, because {where} has only {counts.sum():,} rows. Raise {remedy}."
                    )
                    warnings.warn(message, TokenmillWarning, stacklevel=7)


def drawn_tokens(parts: Sequence[SourceShare]) -> float:
    return sum(part.epochs * part.tokens for part in parts)


def over_all_phases(parts: Sequence[Sequence[SourceShare]]) -> list[SourceShare]:
    if len(parts) == 1:
        return list(parts[0])
    total = sum(map(drawn_tokens, parts))
    return [
        own[0]._replace(share=drawn_tokens(own) / total, epochs=sum(part.epochs for part in own))
        for own in zip(*parts, strict=True)
    ]


def check_rows(rows: float) -> None:
    if rows > MOST_ROWS:
        raise TokenmillError(
            f"An epoch can have {MOST_ROWS:,} rows, and this one has more. Lower epoch_tokens, or the phases' tokens."
        )


def repeats_warning(name: str, epochs: float) -> str | None:
    if round(epochs, 2) <= MOST_REPEATS:
        return None
    return (
        f'The source "{printable(name)}" is repeated {epochs:,.{1 if epochs > 4.1 else 2}f} times in one epoch of the '
        f"mix. A model learns little from more than {MOST_REPEATS} repeats. Lower its share, add text to it, or give "
        "the loader fewer epoch_tokens."
    )


class DatasetSource(TypedDict):
    name: str
    rows: int
    tokens: int
    share: float | None
    epochs: float


def source_figures(info: TokenInfo) -> dict[str, list[DatasetSource]]:
    """For the report: each split's sources, each with how often an epoch of the job's own mix goes through it."""
    figures = {}
    for split, sources in info.sources.items():
        tokens, shares = sum(source.tokens for source in sources), sum(source.share or 0 for source in sources)
        figures[split] = [
            DatasetSource(
                name=source.name,
                rows=source.rows,
                tokens=source.tokens,
                share=source.share,
                epochs=(source.share or 0) / shares * tokens / max(source.tokens, 1) if shares else 1.0,
            )
            for source in sources
        ]
    return figures


def repeats_warnings(info: TokenInfo) -> list[str]:
    sources = source_figures(info).get("train", [])
    return [warning for source in sources if (warning := repeats_warning(source["name"], source["epochs"]))]


def choose_mix(
    documents: Documents, mix: MixSetting, epoch_tokens: int | str | None, phases: PhasesSetting, by_default: bool
) -> Mix | None:
    """None if each document is simply taken once. With `by_default`, the job's shares stand in for a missing `mix`."""
    names = source_names(documents)
    if phases is not None:
        if mix is not None or epoch_tokens is not None:
            raise TokenmillError("Each of the phases has its own mix and tokens. Leave out mix and epoch_tokens.")
        return Mix(names, _given_phases(documents, phases, by_default), strict=True)
    tokens = None if epoch_tokens is None else _token_count(epoch_tokens, "epoch_tokens")
    shares = _shares(documents, mix, by_default)
    if tokens is None and (shares is None or len(names) == 1):
        return None
    return Mix(names, [Phase(shares, tokens)], from_job=mix is None and tokens is None)


def source_names(documents: Documents) -> list[str]:
    """A dataset that records no sources counts as one."""
    return [source.name for source in documents.sources] or [documents.name]


def _given_phases(documents: Documents, phases: Any, by_default: bool) -> list[Phase]:
    example = '{"tokens": "10B", "mix": {"web": 0.3, "code": 0.7}}'
    if not isinstance(phases, list | tuple) or not phases:
        raise TokenmillError(f"phases must be a list of one or more phases, each like {example}.")
    checked = []
    for number, phase in enumerate(phases, 1):
        if not isinstance(phase, Mapping) or not {"tokens"} <= set(phase) <= {"tokens", "mix"}:
            raise TokenmillError(f"Phase {number} cannot be {printable(repr(phase))}. Write it like {example}.")
        try:
            shares = _shares(documents, phase.get("mix"), by_default)
            checked.append(Phase(shares, _token_count(phase["tokens"], "tokens")))
        except TokenmillError as error:
            raise TokenmillError(f"In phase {number}: {error}") from None
    return checked


def _shares(documents: Documents, mix: MixSetting, by_default: bool) -> list[float] | None:
    shares = None
    if mix is True or (mix is None and by_default):
        if any(source.share for source in documents.sources):
            shares = [source.share or 0.0 for source in documents.sources]
        elif mix:
            raise TokenmillError(f'{documents.name} has no shares of its own. Give them like mix={{"web": 0.6, ...}}.')
    elif mix is not None and mix is not False:
        names = [source.name for source in documents.sources]
        shares = _given_shares(_parsed(mix) if isinstance(mix, str) else mix, names, documents.name)
    return shares and [share / sum(shares) for share in shares]


def _token_count(given: int | str, name: str) -> int:
    """2B and 2e9 are both two billion."""
    match = re.fullmatch(r"(\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?) ?([kmbgt]?)", str(given).strip().lower())
    tokens = round(float(match[1].replace("_", "")) * _MULTIPLES[match[2]]) if match else 0
    if tokens < 1:
        raise TokenmillError(f"{name} cannot be {given!r}. Give a number of tokens, like 500000 or 2B.")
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
