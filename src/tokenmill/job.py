"""The one description of a job: for the functions, the commands, job files and Prefect's form."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tokenmill.errors import TokenmillError
from tokenmill.units import MB, parse_bytes, parse_vocab_size


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Bytes = Annotated[int, Field(gt=0), BeforeValidator(parse_bytes)]
VocabSize = Annotated[int, Field(gt=0), BeforeValidator(parse_vocab_size)]
Listed = BeforeValidator(_listed)
OneOrMany = BeforeValidator(_one_or_many)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0)[0]
                raise ValueError(f'There is no setting "{key}". Did you mean "{nearest}"?')
        return values


class SourceSettings(Settings):
    sources: Annotated[list[str], OneOrMany] = []
    """Files, folders, globs, URLs or Hub data set ids."""
    hub_config: str | None = None
    """The configuration (subset) of a Hub data set."""
    hub_split: str = "train"
    """The split of a Hub data set."""
    hub_revision: str | None = None
    """The branch, tag or commit of a Hub data set."""


class SelectSettings(Settings):
    column: Annotated[list[str], OneOrMany] = []
    """The text column, or several to join; nested fields like passages[].text work. Default: found if unambiguous."""
    keep: Annotated[list[str], Listed] = []
    """Columns to carry into the shards and the dataset, like id,label."""
    where: str | None = None
    """A SQL condition that rows must meet."""
    format: Literal["auto", "parquet", "arrow", "json", "csv", "tsv", "text"] = "auto"
    """The format of the files. Default: what their names say."""
    encoding: str | None = None
    """The encoding of text, CSV and JSON files, like shift-jis. Default: UTF-8, or what a byte-order mark says."""
    document: Literal["line", "paragraph", "file"] = "line"
    """What one document is in a text file."""
    min_length: int | None = Field(None, ge=0)
    """Drop documents with fewer characters."""
    max_length: int | None = Field(None, gt=0)
    """Drop documents with more characters."""
    deduplicate: bool = False
    """Drop exact copies of a document, across all sources; the first one stays."""
    validation: float = Field(0, ge=0, lt=1)
    """The share of documents held out as the validation split, chosen by a hash of the text."""
    sample: float = Field(1, gt=0, le=1)
    """The share of documents that the tokenizer trains on. All are tokenized."""
    seed: int = 0
    """The seed of the sample and of the validation split."""
    on_error: Literal["stop", "skip"] = "stop"
    """What a malformed row does: stop the run, or get counted and saved to a file."""
    shard_size: Bytes = 128 * MB
    """The most text in one shard. It never changes a result."""


class TrainSettings(Settings):
    like: str = "gpt2"
    """The base to train like: a preset, a Hub model id, a folder or a tokenizer.json."""
    vocab_size: Annotated[list[VocabSize], Listed] = Field([32768], min_length=1)
    """The vocabulary size, or several like 16k,32k,64k (k is 1,024)."""
    special_tokens: Annotated[list[str], OneOrMany] = []
    """Special tokens to add to those of the base."""
    min_frequency: int = Field(0, ge=0)
    """Learn no token that occurs less often."""
    max_token_length: int | None = Field(None, gt=0)
    """Learn no token with more characters (bytes, for a byte-level base)."""
    limit_alphabet: int | None = Field(None, gt=0)
    """Keep only this many of the most frequent characters."""
    weights: Annotated[list[Annotated[float, Field(ge=0, allow_inf_nan=False)]], Listed] = []
    """One weight per source, like 1,3. It multiplies that source's word counts."""
    max_table_size: Bytes = 96 * MB
    """The most text in the word table; a larger table is reduced, with a warning."""
    new_tokens: VocabSize | None = None
    """Extend the tokenizer by this many tokens."""


class TokenizeSettings(Settings):
    tokenizer: str | None = None
    """An existing tokenizer to use or extend: a Hub model id, a folder or a tokenizer.json."""
    add_special_tokens: bool = True
    """Add the tokenizer's own markers (BOS, CLS, SEP) to each document."""
    add_eos: bool = False
    """End each document with exactly one EOS."""
    split_special_tokens: bool = False
    """Treat a special token that a document spells out as ordinary text."""
    dtype: Literal["auto", "uint16", "int32", "int64"] = "auto"
    """The type of the ids. Default: the smallest that holds them."""


class RunSettings(Settings):
    out: str = "out"
    """The folder for the results."""
    workspace: str | None = None
    """The cache folder. Default: $TOKENMILL_WORKSPACE, or ~/.cache/tokenmill."""
    workers: int | None = Field(None, gt=0)
    """How many shards to work on at once. Default: one per core, as far as memory allows."""
    memory: Bytes | None = None
    """The most memory that the run may use, like 4GB. Default: fits the machine and its cgroup."""
    dask: str | None = None
    """The address of a Dask scheduler to run the steps on. Its workers must share the workspace."""
    verify: bool = False
    """Hash every file again instead of trusting its size and times."""


class Job(RunSettings, TokenizeSettings, TrainSettings, SelectSettings, SourceSettings):
    """Everything that a run needs to know. Secrets stay out: they come from the environment."""


def make_job(settings: Mapping[str, Any], origin: str | None = None) -> Job:
    """Check `settings`, which came from the file `origin`, if any."""
    try:
        return Job.model_validate(dict(settings))
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["loc"]:
            message = f"{problem['loc'][0]} cannot be {problem['input']!r}: {message.rstrip('.')}."
        raise TokenmillError(f"{origin}: {message}" if origin else message) from None
