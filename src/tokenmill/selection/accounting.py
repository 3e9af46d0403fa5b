"""Rows read = rows kept + rows dropped, by reason."""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

from tokenmill.errors import TokenmillError
from tokenmill.selection.shards import Shard
from tokenmill.workspace.run import Run

_REMEDIES = {
    "null": "Check --column.",
    "empty": "Check --column.",
    "malformed": "Run without --on-error skip to see why.",
    "where": "Loosen --where.",
    "too_short": "Lower --min-length.",
    "too_long": "Raise --max-length.",
}

# The positions of the shards whose tallies each run has already counted.
_settled: WeakKeyDictionary[Run, set[int]] = WeakKeyDictionary()


def open_account(run: Run, kept: int, dropped: Mapping[str, int]) -> None:
    read = kept + sum(dropped.values())
    run.log.stages["select"].facts["rows"] = {"read": read, "kept": read, "dropped": {}}
    _settled[run] = set()
    drop_rows(run, dropped)


def settle_rows(run: Run, shards: Sequence[Shard], tallies: Sequence[Mapping[str, int]]) -> None:
    """Count what reading the shards dropped, once for each shard however often it is read."""
    settled = _settled[run]
    for shard, tally in zip(shards, tallies, strict=True):
        if shard.position not in settled:
            settled.add(shard.position)
            drop_rows(run, tally)


def drop_rows(run: Run, dropped: Mapping[str, int]) -> None:
    """Move rows from kept to dropped, and refuse a corpus in which none is left."""
    rows = run.log.stages["select"].facts["rows"]
    for reason, count in dropped.items():
        if count:
            rows["kept"] -= count
            rows["dropped"][reason] = rows["dropped"].get(reason, 0) + count
    if not rows["kept"]:
        raise _empty_corpus(run.log.stages["select"].facts.get("files", "the sources"), rows["dropped"])


def _empty_corpus(files: str, dropped: Mapping[str, int]) -> TokenmillError:
    if not dropped:
        return TokenmillError(f"The corpus is empty: there are no rows in {files}. Name files that hold text.")
    reasons = ", ".join(f"{reason.replace('_', ' ')}: {count:,}" for reason, count in dropped.items())
    remedy = _REMEDIES[max(dropped, key=dropped.__getitem__)]
    return TokenmillError(f"The corpus is empty: every row of {files} was dropped ({reasons}). {remedy}")
