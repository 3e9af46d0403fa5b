"""A shard's documents as the kernels take them, for counting and tokenizing alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from tokenmill.core.kernels.strings import Strings, strings_of_arrow
from tokenmill.core.workspace.steps import StepContext
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.words.reference import TooLong
from tokenmill.units import format_bytes


def for_each_batch(reader: ShardReader, context: StepContext, use: Callable[[Strings, pa.RecordBatch], None]) -> None:
    seen = 0
    for batch in context.read(reader):
        documents = strings_of_arrow(batch.column(0))
        with naming_the_longest(reader.shard.label, seen, batch):
            use(documents, batch)
        seen += documents.size
        context.advance(documents.size, len(documents.data))


@contextmanager
def naming_the_longest(label: str, seen: int, batch: pa.RecordBatch) -> Iterator[None]:
    """For work on a batch, which may find a document too long. `seen` documents came before it."""
    try:
        yield
    except TooLong as error:
        documents = strings_of_arrow(batch.column(0))
        longest = int(documents.lengths.argmax())
        beginning = batch.column(0)[longest].as_py()[:40]
        what = f"{label}, document {seen + longest + 1:,} ({beginning!r}...)"
        raise too_long(what, documents.longest, error) from None


def too_long(what: str, size: int, error: TooLong) -> TokenmillError:
    return TokenmillError(
        f"{what} has {format_bytes(size)}, and too much of that is in one piece for this tokenizer: it would take "
        f"about {format_bytes(error.needed)} of memory, more than a worker has. Raise --memory, lower --workers, "
        "or drop such documents with --max-characters."
    )
