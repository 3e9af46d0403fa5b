"""The steps that read a shard's text. Each stores one measurement of every document, and knows no threshold.

Their kernels are imported inside the steps, so a run that finds them all cached does not pay for that.
"""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.core.workspace.budget import COMPILED, PYTHON
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.records import Record
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.cleaning.benchmarks import Benchmarks
from tokenmill.corpus.cleaning.domains import BlockList
from tokenmill.corpus.cleaning.matching import SIGNATURES_NAME, SIGNED_NAME
from tokenmill.corpus.cleaning.quality import quality_steps
from tokenmill.corpus.cleaning.quality.rules import Thresholds
from tokenmill.corpus.examples.canonical import example_texts
from tokenmill.corpus.formats.arrow_strings import offsets_of, text_bytes
from tokenmill.corpus.formats.column_names import URL
from tokenmill.corpus.selection.drops import DropFacts
from tokenmill.corpus.selection.shard_reader import ShardReader
from tokenmill.corpus.selection.shards import Shard

FACTS_VERSION = 3
DOMAINS_NAME, LANGUAGES_NAME, HITS_NAME, SIZES_NAME = "domains.bin", "languages.bin", "hits.bin", "sizes.npy"
_MOST_BATCH_ROWS = 1 << 15

# Gives the arrays to append to the step's files, for a batch of documents and the number of the first.
Measure = Callable[[pa.RecordBatch, int], Sequence[np.ndarray]]


class MeasuredFacts(DropFacts):
    documents: int


class Texts(NamedTuple):
    shard: Shard
    are_examples: bool = False

    @property
    def key(self) -> str:
        return make_key(FACTS_VERSION, unicodedata.unidata_version, self.shard.key, self.are_examples)

    def prose(self, batch: pa.RecordBatch) -> pa.Array:
        """What the rules look at."""
        return example_texts(batch.column(0)).text if self.are_examples else batch.column(0)


def domain_step(texts: Texts, block_list: Record) -> Step[MeasuredFacts]:
    start = partial(_domains, block_list.folder)
    return _step(texts, "look up the domains of", block_list.key, start, DOMAINS_NAME, after=(block_list.key,))


def language_step(texts: Texts) -> Step[MeasuredFacts]:
    return _step(texts, "identify the languages of", version("py3langid"), _languages, LANGUAGES_NAME)


def quality_step(texts: Texts, thresholds: Thresholds, stop_words: Sequence[str]) -> Step[MeasuredFacts]:
    key = quality_steps.measuring_key(thresholds, stop_words)
    return _step(texts, "measure", key, partial(_quality, thresholds, stop_words), *quality_steps.FILES)


def overlap_step(texts: Texts, benchmarks: Benchmarks) -> Step[MeasuredFacts]:
    index = benchmarks.index
    start = partial(_overlaps, index.folder, len(benchmarks.counts))
    return _step(texts, "find benchmarks in", index.key, start, HITS_NAME, after=(index.key,))


def signature_step(texts: Texts) -> Step[MeasuredFacts]:
    return _step(texts, "sign", None, _signatures, SIGNATURES_NAME, SIGNED_NAME)


def batches_of(reader: ShardReader, context: StepContext, most_rows: int) -> Iterator[pa.RecordBatch]:
    for batch in context.read(reader):
        for start in range(0, len(batch), most_rows):
            yield (part := batch.slice(start, most_rows))
            context.advance(len(part), text_bytes(part.column(0)))


def _step(
    texts: Texts,
    verb: str,
    settings: object,
    start: Callable[[Texts], Measure],
    *names: str,
    after: tuple[str, ...] = (),
) -> Step[MeasuredFacts]:
    key, work = make_key(names, texts.key, settings), partial(_store, texts, start, names)
    return texts.shard.step(key, work, verb, after, PYTHON if texts.are_examples else COMPILED)


def _store(
    texts: Texts, start: Callable[[Texts], Measure], names: Sequence[str], context: StepContext
) -> MeasuredFacts:
    reader, measure = ShardReader(texts.shard, keep=URL in texts.shard.kept.names), start(texts)
    sizes, count = [np.empty(0, np.uint32)], 0
    with ExitStack() as stack:
        files = [stack.enter_context(context.create(name)) for name in names]
        for batch in batches_of(reader, context, _MOST_BATCH_ROWS):
            arrays = measure(batch, count)
            with context.writing():
                for file, array in zip(files, arrays, strict=True):
                    file.write(array.ravel().view(np.uint8).data)
            sizes.append(np.diff(offsets_of(batch.column(0))).astype(np.uint32))
            count += len(batch)
    np.save(context.folder / SIZES_NAME, np.concatenate(sizes))
    return {**reader.save(context), "documents": count}


def _domains(folder: Path, _: Texts) -> Measure:
    block_list = BlockList(folder)
    return lambda batch, _: [np.column_stack(block_list.look_up(batch[URL]))]


def _languages(texts: Texts) -> Measure:
    from tokenmill.corpus.cleaning.language import identify

    return lambda batch, _: [identify(texts.prose(batch).to_pylist())]


def _quality(thresholds: Thresholds, stop_words: Sequence[str], texts: Texts) -> Measure:
    measure = quality_steps.start_measuring(thresholds, stop_words)
    return lambda batch, _: measure(texts.prose(batch))


def _overlaps(folder: Path, benchmarks: int, texts: Texts) -> Measure:
    from tokenmill.core.kernels.strings import strings_of_arrow
    from tokenmill.corpus.cleaning.overlap import BenchmarkIndex

    index = BenchmarkIndex(folder, benchmarks)
    return lambda batch, first: [index.hits(strings_of_arrow(texts.prose(batch))) + [first, 0]]


def _signatures(texts: Texts) -> Measure:
    from tokenmill.core.kernels.strings import strings_of_arrow
    from tokenmill.corpus.cleaning.normalizing import Normalizer
    from tokenmill.corpus.cleaning.signatures import example_signatures, signatures_of

    normalizer = Normalizer()

    def of_examples(batch: pa.RecordBatch, _: int) -> Sequence[np.ndarray]:
        parts = example_texts(batch.column(0))
        signatures = example_signatures([strings_of_arrow(parts.input), strings_of_arrow(parts.answer)], normalizer)
        return signatures, np.ones(len(batch), bool)

    if texts.are_examples:
        return of_examples
    return lambda batch, _: signatures_of(normalizer.words(strings_of_arrow(batch.column(0))))
