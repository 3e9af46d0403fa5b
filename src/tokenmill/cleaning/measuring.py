"""The steps that read a shard's text. Each stores one kind of fact about every document, and knows no threshold.

Their kernels are imported inside the steps, so a run that finds them all cached does not load Numba for them.
"""

import json
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.cleaning.bands import SIGNATURES_NAME, SIGNED_NAME
from tokenmill.formats.strings import offsets_of, text_bytes
from tokenmill.selection.reading import ShardReader
from tokenmill.selection.shards import Shard
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.records import Record
from tokenmill.workspace.steps import Step, StepContext

FACTS_VERSION = 2
RUN_WORDS = 13
SIGNALS_NAME, LINE_LENGTHS_NAME, LANGUAGES_NAME, HITS_NAME = "signals.bin", "lines.bin", "languages.bin", "hits.bin"
_MOST_BATCH_ROWS = 1 << 15
_NOT_PROSE = ("role", "type", "label", "tools")  # keys of an example

# Gives the arrays to append to the step's files, for a batch of texts and the number of its first document.
Measure = Callable[[pa.Array, int], Sequence[np.ndarray]]


class Texts(NamedTuple):
    shard: Shard
    are_examples: bool = False

    @property
    def key(self) -> str:
        return make_key(FACTS_VERSION, unicodedata.unidata_version, self.shard.key, self.are_examples)


def quality_step(texts: Texts, stop_words: Sequence[str]) -> Step:
    words = sorted(set(stop_words))
    return _step(texts, "measure", words, partial(_quality, words), SIGNALS_NAME, LINE_LENGTHS_NAME)


def signature_step(texts: Texts) -> Step:
    return _step(texts, "sign", None, _signatures, SIGNATURES_NAME, SIGNED_NAME)


def language_step(texts: Texts) -> Step:
    return _step(texts, "identify the languages of", version("py3langid"), _languages, LANGUAGES_NAME)


def overlap_step(texts: Texts, index: Record) -> Step:
    start = partial(_overlaps, index.folder)
    return _step(texts, "find benchmarks in", index.key, start, HITS_NAME, after=(index.key,))


def index_step(benchmarks: Sequence[Sequence[Shard]], memory: int) -> Step:
    shards = [shard for members in benchmarks for shard in members]
    return Step(
        "index the benchmarks",
        make_key("benchmarks", RUN_WORDS, [[Texts(shard).key for shard in members] for members in benchmarks]),
        partial(_index, benchmarks, memory),
        sum(shard.text_bytes for shard in shards),
        after=tuple(key for shard in shards for key in shard.made_by),
        inputs=tuple(file for shard in shards for file in shard.inputs),
    )


def _step(
    texts: Texts, verb: str, settings: Any, start: Callable[[], Measure], *names: str, after: tuple[str, ...] = ()
) -> Step:
    return texts.shard.step(make_key(names, texts.key, settings), partial(_store, texts, start, names), verb, after)


def _store(texts: Texts, start: Callable[[], Measure], names: Sequence[str], context: StepContext) -> dict[str, Any]:
    reader, measure = ShardReader(texts.shard), start()
    sizes, count = [np.empty(0, np.uint32)], 0
    with ExitStack() as stack:
        files = [stack.enter_context(context.create(name)) for name in names]
        for batch in _batches(reader, context):
            arrays = measure(_prose_of(batch) if texts.are_examples else batch, count)
            with context.writing():
                for file, array in zip(files, arrays, strict=True):
                    file.write(array.ravel().view(np.uint8).data)
            sizes.append(np.diff(offsets_of(batch)).astype(np.uint32))
            count += len(batch)
    np.save(context.folder / "sizes", np.concatenate(sizes))
    return reader.save(context) | {"documents": count}


def _batches(reader: ShardReader, context: StepContext) -> Iterator[pa.Array]:
    for batch in context.read(reader):
        for start in range(0, len(batch), _MOST_BATCH_ROWS):
            yield batch.column(0).slice(start, _MOST_BATCH_ROWS)
        context.advance(len(batch), text_bytes(batch.column(0)))


def _prose_of(examples: pa.Array) -> pa.Array:
    """An example is stored as JSON. The rules look at the texts in it, each on a line of its own."""
    texts = []
    for text in examples.to_pylist():
        with suppress(ValueError):  # tokenizing refuses a broken example, and names its row
            text = "\n".join(_strings_in(json.loads(text)))
        texts.append(text.encode(errors="replace"))
    return pa.array(texts, pa.string())


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from (text for key, inner in value.items() if key not in _NOT_PROSE for text in _strings_in(inner))
    elif isinstance(value, list):
        yield from (text for inner in value for text in _strings_in(inner))


def _quality(stop_words: Sequence[str]) -> Measure:
    from tokenmill.cleaning.signals import QualityMeter
    from tokenmill.kernels.strings import strings_of_arrow

    meter = QualityMeter(stop_words)
    return lambda texts, _: meter.measure(strings_of_arrow(texts))


def _signatures() -> Measure:
    from tokenmill.cleaning.normalizing import Normalizer
    from tokenmill.cleaning.signatures import signatures_of
    from tokenmill.kernels.strings import strings_of_arrow

    normalizer = Normalizer()
    return lambda texts, _: signatures_of(normalizer.words(strings_of_arrow(texts)))


def _languages() -> Measure:
    from tokenmill.cleaning.language import identify

    return lambda texts, _: [identify(texts.to_pylist())]


def _overlaps(folder: Path) -> Measure:
    from tokenmill.cleaning.overlap import BenchmarkIndex
    from tokenmill.kernels.strings import strings_of_arrow

    index = BenchmarkIndex(folder, RUN_WORDS)
    return lambda texts, first: [index.hits(strings_of_arrow(texts)) + [first, 0]]


def _index(benchmarks: Sequence[Sequence[Shard]], memory: int, context: StepContext) -> dict[str, Any]:
    from tokenmill.cleaning.overlap import write_index
    from tokenmill.kernels.strings import strings_of_arrow

    items = [
        (strings_of_arrow(batch) for shard in shards for batch in _batches(ShardReader(shard), context))
        for shards in benchmarks
    ]
    return {"benchmarks": write_index(items, RUN_WORDS, memory, context.folder)}


def load_kernels(quality: bool, words: bool) -> None:
    """Those that take more than a moment to compile."""
    texts = pa.Array.from_buffers(pa.string(), 1, [None, pa.py_buffer(np.array([0, 1], np.int32)), pa.py_buffer(b"a")])
    if quality:
        _quality([])(texts, 0)
    if words:
        _signatures()(texts, 0)
