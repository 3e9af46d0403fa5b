"""The weights of sources. They multiply the counts, so a new mix reads no text."""

from collections.abc import Iterable, Sequence

from tokenmill.corpus.selection.shards import Shard
from tokenmill.errors import TokenmillError

_UNIT = 1024
_MOST_RATIO = 100_000  # keeps the counts of terabytes inside 64 bits


def whole_weights(weights: Sequence[float], shards: Sequence[Shard]) -> tuple[int, list[int]]:
    """A unit, and each shard's weight in parts of it. The smallest weight counts as 1, so that no word is lost."""
    if not weights:
        return 1, [1] * len(shards)
    least = min(weight for weight in weights if weight)
    scaled = [round(weight / least * _UNIT) for weight in weights]
    unit = _UNIT if any(weight % _UNIT for weight in scaled) else 1
    return unit, [scaled[shard.source] * unit // _UNIT for shard in shards]


def weights_of_shares(shares: Sequence[float | None], shards: Iterable[tuple[int, int]]) -> list[float]:
    """The weights that give each source its share of the bytes. `shards` has each shard's source and bytes."""
    sizes = [0] * len(shares)
    for source, size in shards:
        sizes[source] += size
    weights = [share / size if share and size else 0 for share, size in zip(shares, sizes, strict=True)]
    return weights if any(weights) else []


def check_weights(weights: Sequence[float], sources: int) -> None:
    """Refuse, before any text is read, weights that cannot be applied."""
    if weights and len(weights) != sources:
        raise TokenmillError(
            f"--weights has {len(weights)} for {sources} source{'s' * (sources != 1)}. Give one weight for each."
        )
    positive = [weight for weight in weights if weight]
    if weights and (not positive or max(positive) > _MOST_RATIO * min(positive)):
        raise TokenmillError(
            f"Some weight must be above 0, and none over {_MOST_RATIO:,} times another. "
            "To leave a source out, give it 0."
        )
