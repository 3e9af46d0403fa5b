"""Whether a trainer can take a word table."""

from tokenmill.counting.table import WordTable
from tokenmill.errors import TokenmillError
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
