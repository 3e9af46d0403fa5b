"""The keywords of the Python functions. `make reference` writes this file from settings.py."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

Folder = str | PathLike[str]
Names = str | Sequence[str]


class SourceOptions(TypedDict, total=False):
    hub_config: str
    hub_split: str
    hub_revision: str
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
    column: Names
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
    block_domains: Folder
    near_duplicates: bool | float
    quality: str
    quality_thresholds: Mapping[str, Any]
    stop_words: Names
    language: Names
    decontaminate: Any
    score: Folder | Callable[[list[str]], Sequence[float]]
    score_label: str
    min_score: float
    top_score: float
    mask: Names


class CommonOptions(SourceOptions, total=False):
    workspace: Folder
    workers: int
    memory: int | str
    verify: bool
    progress: bool
    hub_token: str


class RunOptions(CommonOptions, total=False):
    shares: Sequence[float]
    vocab_size: int | str | Sequence[int | str]
    special_tokens: Names
    min_frequency: int
    max_token_length: int
    limit_alphabet: int
    weights: Sequence[float]
    max_table_size: int | str
    superwords: float
    new_tokens: int | str
    add_special_tokens: bool
    add_eos: bool
    split_special_tokens: bool
    dtype: Literal["auto", "uint16", "int32", "int64"]
    loss: Literal["assistant", "last", "all"]
    chat_template: Folder
    chat_template_kwargs: Mapping[str, Any]
    new_special_tokens: Sequence[Any]
    length: int


class SelectOptions(CommonOptions, total=False):
    pass


class TrainOptions(CommonOptions, total=False):
    shares: Sequence[float]
    special_tokens: Names
    min_frequency: int
    max_token_length: int
    limit_alphabet: int
    weights: Sequence[float]
    max_table_size: int | str
    superwords: float
    out: Folder
    new_special_tokens: Sequence[Any]
    length: int


class ExtendOptions(CommonOptions, total=False):
    shares: Sequence[float]
    special_tokens: Names
    min_frequency: int
    max_token_length: int
    limit_alphabet: int
    weights: Sequence[float]
    max_table_size: int | str
    out: Folder
    new_special_tokens: Sequence[Any]
    length: int


class PruneOptions(CommonOptions, total=False):
    shares: Sequence[float]
    weights: Sequence[float]
    max_table_size: int | str
    out: Folder


class TokenizeOptions(CommonOptions, total=False):
    shares: Sequence[float]
    add_special_tokens: bool
    add_eos: bool
    split_special_tokens: bool
    dtype: Literal["auto", "uint16", "int32", "int64"]
    loss: Literal["assistant", "last", "all"]
    chat_template: Folder
    chat_template_kwargs: Mapping[str, Any]
