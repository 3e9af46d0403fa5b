"""Whether a trainer can take a word table."""

from collections.abc import Callable

from tokenmill.errors import TokenmillError
from tokenmill.learning.counting.table import WordTable
from tokenmill.units import MB, format_bytes

_MOST_POSITIONS = 2**31 - 2**10  # trainers address characters with 32 bits


def spare_memory(table: WordTable, needed: int, memory: int) -> int:
    """What is left of `memory` beside the table and the `needed` bytes. Refuses a table that does not fit."""
    text = format_bytes(len(table.data))
    if len(table.data) + len(table.counts) > _MOST_POSITIONS:
        raise TokenmillError(f"A word table with {text} of text is too large to train on. Try --max-table-size 1GB.")
    spare = memory - needed - sum(array.nbytes for array in table)
    if spare < 0:
        raise TokenmillError(
            f"Training on {len(table.counts):,} distinct words ({text} of text) takes more memory than the run has. "
            f"Raise --memory by {-(spare // MB)}MB, or set a smaller --max-table-size."
        )
    return spare


# Progress of a training, in tokens of the vocabulary that it is to make.

# Takes the amount of work that was done since the last call.
Progress = Callable[[int], None]


def scaled(on_progress: Progress, share: int, total: int, curve: Callable[[int], float] = float) -> Progress:
    """For one phase of a training: `total` units of the phase's own work count as `share` units of the whole.

    Where the units are not equally slow, `curve(n)` is in proportion to the time that the first `n` take.
    """
    done, total = 0, max(total, 1)

    def advance(amount: int) -> None:
        nonlocal done
        before, done = done, min(done + amount, total)
        on_progress(round(share * curve(done) / curve(total)) - round(share * curve(before) / curve(total)))

    return advance
