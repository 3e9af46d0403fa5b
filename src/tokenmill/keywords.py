"""The keywords of the Python functions, so that an editor completes them. settings.py says what each one means."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Folder = str | PathLike[str]
Names = str | Sequence[str]


class SourceOptions(TypedDict, total=False):
    """What a `Source` may set for itself."""

    hub_config: str
    hub_split: str
    hub_revision: str
    keep: Names
    where: Names
    query: str
    transform: str | Callable[[str], str | None]
    code_version: str
    format: Literal["auto", "parquet", "arrow", "json", "csv", "tsv", "text", "warc", "wet", "html"]
    encoding: str
    delimiter: str
    column_names: Names
    document: Literal["line", "paragraph", "file"]
    min_characters: int
    max_characters: int
    deduplicate: bool
    validation: float
    sample: float
    seed: int
    on_error: Literal["stop", "skip"]
    shard_size: int | str
    column: Names
    chat: str
    tools: str
    prompt: str
    completion: str
    chosen: str
    rejected: str
    pair: str
    target: str
    prefix: str
    label: str
    block_domains: Folder
    near_duplicates: bool | float
    quality: Literal["gopher", "c4", "fineweb"] | str
    quality_thresholds: Mapping[str, float | None]
    stop_words: Names
    language: Names
    decontaminate: Any
    score: Folder | Callable[[list[str]], Sequence[float]]
    score_label: str
    min_score: float
    top_score: float
    mask: Names


class SelectOptions(SourceOptions, total=False):
    """What every function takes."""

    shares: Sequence[float]
    workspace: Folder
    workers: int
    memory: int | str
    verify: bool
    progress: bool
    hub_token: str


class _LearnOptions(SelectOptions, total=False):
    special_tokens: Names
    new_special_tokens: Sequence[Any]
    length: int
    min_frequency: int
    max_token_length: int
    weights: Sequence[float]
    max_table_size: int | str
    limit_alphabet: int


class _NewVocabularyOptions(_LearnOptions, total=False):
    superwords: float


class ExtendOptions(_LearnOptions, total=False):
    out: Folder


class TrainOptions(_NewVocabularyOptions, total=False):
    out: Folder


class TokenizeOptions(SelectOptions, total=False):
    add_special_tokens: bool
    add_eos: bool
    split_special_tokens: bool
    dtype: Literal["auto", "uint16", "int32", "int64"]
    loss: Literal["assistant", "last", "all"]
    chat_template: Folder
    chat_template_kwargs: Mapping[str, Any]


class RunOptions(_NewVocabularyOptions, TokenizeOptions, total=False):
    vocab_size: int | str | Sequence[int | str]
    new_tokens: int | str
