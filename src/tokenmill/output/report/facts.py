"""What each stage hands to the report. These are JSON values, and report.json stores them as they are."""

from __future__ import annotations

from typing import TYPE_CHECKING, NotRequired, TypedDict

if TYPE_CHECKING:  # the parts lie beside the code that makes them, which only some jobs import
    from tokenmill.corpus.cleaning.judging import BenchmarkFigures, SourceFigures
    from tokenmill.corpus.selection.shard_building import LocalTransform, UnsplittableFile
    from tokenmill.learning.pruning.pruning_steps import HeldOutCost, ScriptCost
    from tokenmill.learning.trainer import Cost
    from tokenmill.tokens.dataset.mixing import DatasetSource
    from tokenmill.tokens.fine_tuning.lengths import ExampleFigures


class IterableFigures(TypedDict):
    """A Python source, which is read on every run and by no task."""

    name: str
    bytes: int
    seconds: float


class DownloadFacts(TypedDict, total=False):
    sources: list[str]
    hub_commits: dict[str, str]
    iterables: list[IterableFigures]
    left_out: dict[str, int]  # files, by reason


class SelectFacts(TypedDict):
    unsplittable: list[UnsplittableFile]
    columns: list[str]
    replaced_surrogates: NotRequired[int]
    skipped_file: NotRequired[str]
    local_transforms: NotRequired[list[LocalTransform]]


class CleanFacts(TypedDict):
    reasons: list[str]  # in the order in which they apply
    sources: list[SourceFigures]
    benchmarks: dict[str, BenchmarkFigures]


class SplitFacts(TypedDict):
    documents: dict[str, int]  # in each split and in the sample


class MaskFacts(TypedDict):
    replaced: dict[str, int]  # by the kind of address


class CountFacts(TypedDict):
    """How text was split into words."""

    tier: int
    splitter: str
    tier_reason: str | None


class MergeFacts(TypedDict):
    words: int
    table_bytes: int
    reduced_share: float


class TrainFacts(TypedDict):
    base: str
    model: str
    vocab_sizes: list[int]
    superwords: NotRequired[int]
    old_size: NotRequired[int]  # of a tokenizer that was extended or pruned
    corpus_cost: NotRequired[Cost]
    held_out_cost: NotRequired[HeldOutCost | None]
    script_costs: NotRequired[list[ScriptCost]]


class TokenizeFacts(CountFacts):
    documents: int
    tokens: int
    special_tokens_in_text: int
    redone_shards: int
    cache_resets: int
    dtype: str
    sources: dict[str, list[DatasetSource]]  # by split
    examples: NotRequired[ExampleFigures]


class Measures(TypedDict):
    """Of one tokenizer on a sample. `comparison.MEASURES` says what they mean."""

    tokens: int
    bytes_per_token: float
    tokens_per_word: float
    unknown_share: float
    byte_fallback_share: float
    round_trip_share: float
    unused_share: float
    length_percentiles: dict[str, int]


class PassagePiece(TypedDict):
    text: str
    tokens: int
    unknown: bool


class SourceMeasures(Measures):
    split: list[PassagePiece]  # of a short passage


class TokenizerMeasures(TypedDict):
    vocab_size: int
    pipeline: str  # equal for tokenizers that split text alike
    overall: Measures
    sources: list[SourceMeasures]


class MeasuredTokenizer(TokenizerMeasures):
    name: str


class Extent(TypedDict):
    documents: int
    bytes: int


class SampleExtent(Extent):
    position: int  # of its source


class MeasuredSource(SampleExtent):
    name: str


class Quality(TypedDict):
    """What `evaluate` measures, and all of compare.json."""

    format_version: int
    tokenmill_version: NotRequired[str]
    held_out: bool | None
    overall: Extent
    sources: list[MeasuredSource]
    tokenizers: list[MeasuredTokenizer]
    split: NotRequired[str | None]  # that `compare` measured on, unless it was train


class RowFigures(TypedDict):
    read: int
    kept: int
    dropped: dict[str, int]  # by reason


class SourceRowFigures(RowFigures):
    name: str


class RunRows(SelectFacts, total=False):
    """What became of the rows in all stages together. `publish` adds them up."""

    files: str
    rows: RowFigures
    rows_by_source: list[SourceRowFigures]
