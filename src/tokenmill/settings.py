"""The settings of a job, in groups. Their docstrings are the help of the commands and the reference."""

import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from tokenmill.errors import near_miss
from tokenmill.units import MB, parse_bytes, parse_vocab_size

_LARGEST_NUMBER = 10**18
_PATHS = {
    *("sources", "path", "decontaminate", "out", "workspace", "like", "tokenizer", "chat_template", "transform"),
    *("block_domains", "score"),
}

# In transformers these count tokens, so the nearest name would be a wrong guess.
MISLEADING_NAMES = {
    "min_length": "To drop rows that have too few characters, use min_characters.",
    "max_length": "To limit the tokens in a row, give max_length to data_loader. "
    "To drop rows that have too many characters, use max_characters.",
}


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str | Mapping | BaseModel) else value


def _sources(value: Any) -> Any:
    """A list in which paths are text."""
    items = value if isinstance(value, list | tuple) else [value]
    return [os.fsdecode(item) if isinstance(item, os.PathLike) else item for item in items]


def _named_numbers(value: Any) -> Any:
    """A command line writes a mapping as `a=1,b=2`."""
    if not isinstance(value, str):
        return value
    if not all("=" in part for part in _listed(value)):
        raise ValueError("Write it like name=0.5,other=2.")
    return {name.strip(): number for name, _, number in (part.partition("=") for part in _listed(value))}


def _json_object(value: Any) -> Any:
    """A command line writes it as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('Write it as JSON, like {"enable_thinking": false}.') from None


def _listed_or_off(value: Any) -> Any:
    return [] if value in (False, "none") else _listed(value)


def _is_off(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.lower() in ("none", "off", "no", "false"))


def _switch_or_number(value: Any) -> Any:
    words = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
    return (words[value.lower()] if value.lower() in words else float(value)) if isinstance(value, str) else value


# Prefect's form would cut 16k to 16 in a field for numbers.
_AS_TEXT = WithJsonSchema(
    {"anyOf": [{"type": "string", "title": "With a unit"}, {"type": "integer", "title": "Plain number"}]}
)
Bytes = Annotated[int, Field(gt=0), BeforeValidator(parse_bytes), _AS_TEXT]
VocabSize = Annotated[int, Field(gt=0), BeforeValidator(parse_vocab_size), _AS_TEXT]
Listed = BeforeValidator(_listed)
MayBeOff = BeforeValidator(lambda value: "" if _is_off(value) else value)  # a source's way to turn the job's off
OneOrMany = BeforeValidator(_one_or_many)
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Threshold = Annotated[float | None, BeforeValidator(lambda value: None if _is_off(value) else value)]
# Python callers may give an object here. Job files and Prefect's form give text.
TextOrObject = Annotated[Any, WithJsonSchema({"type": "string"})]
TextOrFunction = Annotated[Any, WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "null"}]})]


def names_function(setting: Any) -> bool:
    """Whether a setting that may also be a model's file or Hub id is a function."""
    if not isinstance(setting, str):
        return setting is not None
    place, _, name = setting.rpartition(":")
    return setting.endswith(".py") or bool(place and all(part.isidentifier() for part in name.split(".")))


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, Mapping) else ():
            if key not in cls.model_fields:
                nearest = near_miss(str(key), cls.model_fields)
                remedy = f'Did you mean "{nearest}"?' if nearest else "`tokenmill run --help` lists the settings."
                raise ValueError(f'There is no setting "{key}". {MISLEADING_NAMES.get(key, remedy)}')
        return values

    @field_validator("*")
    @classmethod
    def _refuse_absurd_values(cls, value: Any, field: ValidationInfo) -> Any:
        """Compiled code takes 64-bit numbers, and only a file's name may hold bytes that are not text."""
        for item in value if type(value) is list and field.field_name not in _PATHS else [value]:
            if type(item) is int and abs(item) > _LARGEST_NUMBER and field.field_name != "seed":
                raise ValueError(f"The largest number is {_LARGEST_NUMBER:,}.")
            if isinstance(item, str) and field.field_name not in _PATHS and re.search("[\ud800-\udfff]", item):
                raise ValueError("It is not valid text. Write it in UTF-8.")
            if isinstance(item, str) and field.field_name in _PATHS and "\0" in item:
                raise ValueError("A path cannot hold a NUL character.")
        return value


class HubSettings(Settings):
    hub_config: str | None = None
    """The config (subset) to read, of a Hub data set or of a folder with a data set's card."""
    hub_split: str = "train"
    """The one split to read, or all to read every file as one split. Default: each split keeps its name."""
    hub_revision: str | None = None
    """The branch, tag or commit of a Hub data set."""


class ExampleSettings(Settings):
    chat: str | None = None
    """The column that holds a chat's messages; for Alpaca rows, instruction."""
    tools: str | None = None
    """The column that holds a chat's tools. Default: tools, if there is one."""
    prompt: str | None = None
    """The column of a prompt, which the model reads but does not learn."""
    completion: str | None = None
    """The column of the completion that the model learns after the prompt."""
    chosen: str | None = None
    """The column of a preference pair's better answer: a text, a message or a list of messages."""
    rejected: str | None = None
    """The column of a preference pair's worse answer."""
    pair: str | None = None
    """The column of a pair's second text. The first is `column`."""
    target: str | None = None
    """The column that a sequence-to-sequence model learns to write from `column`."""
    prefix: str | None = None
    """Text to put before each input that has a target, a pair or a label, like "translate: "."""
    label: str | None = None
    """The column of each example's class or score."""

    @property
    def example_columns(self) -> dict[str, str]:
        """The column of each part of an example. It is empty if rows give documents."""
        parts = ("chat", "tools", "prompt", "completion", "chosen", "rejected", "pair", "target", "label")
        return {part: column for part in parts if (column := getattr(self, part))}


class SelectSettings(ExampleSettings):
    column: Annotated[list[str], OneOrMany] = []
    """The text column, or several to join; nested fields like passages[].text work. Default: found if unambiguous."""
    keep: Annotated[list[str], Listed] = []
    """Columns to carry into the shards and the dataset, like id,label."""
    where: Annotated[list[str], OneOrMany] = []
    """A SQL condition that rows must meet. All that are given apply: the job file's, the source's and the options'."""
    query: str | None = None
    """A DuckDB SELECT over the table `source` that makes the columns, row by row."""
    transform: TextOrFunction = None
    """A Python function from a text to a text or None, written like clean.py:fix."""
    code_version: Annotated[str | None, Field(coerce_numbers_to_str=True)] = None
    """Cache what a transform or a scoring function gives. Change it whenever anything that they depend on changes."""
    format: Literal["auto", "parquet", "arrow", "json", "csv", "tsv", "text", "warc", "wet", "html"] = "auto"
    """The format of the files. Default: what their names say."""
    encoding: str | None = None
    """The encoding of text, CSV and JSON files, like shift-jis. Default: UTF-8, or what a byte-order mark says."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """The character between the fields of CSV files. Default: found from the first rows."""
    column_names: Annotated[list[str], Listed] = []
    """The columns of CSV files that have no header, like label,text."""
    document: Literal["line", "paragraph", "file"] | None = None
    """What one document is in a text file. Default: a line of a .txt file, and the whole of any other."""
    min_characters: int | None = Field(None, ge=0)
    """Drop documents with fewer characters."""
    max_characters: int | None = Field(None, gt=0)
    """Drop documents with more characters."""
    deduplicate: bool = False
    """Drop exact copies of a document, across all sources; the first one stays."""
    validation: float = Field(0, ge=0, lt=1)
    """The share of documents held out as the validation split, chosen by a hash of the text."""
    sample: float = Field(1, gt=0, le=1)
    """The share of documents that the tokenizer trains on. All are tokenized."""
    seed: int = 0
    """The seed of the sample, of the validation split and of the text that superwords are learned from."""
    on_error: Literal["stop", "skip"] = "stop"
    """What a malformed row does: stop the run, or get counted and saved to a file."""
    shard_size: Bytes = Field(128 * MB, json_schema_extra={"default": "128MB"})
    """The most text in one shard. It never changes a result."""

    @property
    def condition(self) -> str | None:
        """All of `where` as one. A line ends each part, so that a comment in it ends there too."""
        if len(self.where) > 1:
            return " AND ".join(f"({part}\n)" for part in self.where)
        return self.where[0] if self.where else None


class CleanSettings(Settings):
    block_domains: Annotated[str | None, MayBeOff] = None
    """A file with one domain on each line. Drop rows whose url is in one of them, or in a subdomain."""
    near_duplicates: Annotated[bool | float, BeforeValidator(_switch_or_number)] = False
    """Drop near copies of a document; the first one stays. A number, like 0.8, is the least Jaccard similarity."""
    quality: Annotated[str | None, MayBeOff] = None
    """The rules that drop text of low quality: gopher, c4 or fineweb. A source turns the job's off with none."""
    quality_thresholds: Annotated[dict[str, Threshold], BeforeValidator(_named_numbers)] = {}
    """Other thresholds for the quality rules, by name. The value off turns a rule off."""
    stop_words: Annotated[list[str], Listed] = []
    """The stop words of the quality rules. Default: eight English ones; another language needs its own."""
    language: Annotated[list[str], BeforeValidator(_listed_or_off)] = []
    """Keep only documents in these languages, like en,de."""
    decontaminate: Annotated[list[TextOrObject], BeforeValidator(_sources)] = []
    """Drop documents that share 13 words in a row, or a whole field of 8 or more, with these sources."""
    score: Annotated[TextOrFunction, MayBeOff] = None
    """What scores each document: a fastText model (a file or a Hub id), or a function on a list, like edu.py:score."""
    score_label: str | None = None
    """The fastText label whose probability is the score, like hq."""
    min_score: float | None = Field(None, allow_inf_nan=False)
    """Drop documents with a lower score."""
    top_score: float | None = Field(None, gt=0, le=1)
    """Keep this share of each source's scored documents, the best ones, like 0.1."""
    mask: Annotated[list[Literal["email", "ip"]], BeforeValidator(_listed_or_off)] = []
    """Replace these with a fixed placeholder each, like email,ip."""

    @property
    def cleans(self) -> bool:
        rules = (self.block_domains, self.language, self.quality, self.decontaminate, self.score, self.near_duplicates)
        return any(rules) or bool(self.mask)


class SourceDefaults(CleanSettings, SelectSettings, HubSettings):
    """The settings that each source may have for itself. A job's are the defaults of its sources."""


class TrainSettings(Settings):
    like: str = "gpt2"
    """The base to train like: a preset, a Hub model id, a folder or a tokenizer.json."""
    vocab_size: Annotated[list[VocabSize], Listed] = Field(
        [32768], min_length=1, json_schema_extra={"default": ["32k"]}
    )
    """The vocabulary size, or several like 16k,32k,64k (k is 1,024)."""
    special_tokens: Annotated[list[str], OneOrMany] = []
    """Special tokens to add to those of the base."""
    min_frequency: int = Field(0, ge=0)
    """Learn no token that occurs less often."""
    max_token_length: int | None = Field(None, gt=0)
    """Learn no token with more characters (bytes, for a byte-level base)."""
    limit_alphabet: int | None = Field(None, gt=0)
    """Keep only this many of the most frequent characters."""
    weights: Annotated[list[Weight], Listed] = []
    """One weight per source, like 1,3. It multiplies that source's word counts."""
    max_table_size: Bytes | None = None
    """The most text in the word table; a larger one is reduced, with a warning. Default: 96MB to 200MB."""
    superwords: float = Field(0, ge=0, lt=1)
    """The share of the vocabulary that may span several words (SuperBPE), like 0.2."""
    new_tokens: VocabSize | None = None
    """Extend the tokenizer by this many tokens."""


class TokenizeSettings(Settings):
    tokenizer: str | None = None
    """An existing tokenizer to use or extend: a Hub model id, a folder or a tokenizer.json."""
    add_special_tokens: bool = True
    """Add the tokenizer's own markers (BOS, CLS, SEP) to each document."""
    add_eos: bool | None = None
    """End each document or example with exactly one EOS. Default: only an example that would not teach stopping."""
    split_special_tokens: bool = False
    """Treat a special token that a document spells out as ordinary text."""
    dtype: Literal["auto", "uint16", "int32", "int64"] = "auto"
    """The type of the ids. Default: the smallest that holds them."""
    loss: Literal["assistant", "last", "all"] = "assistant"
    """What the model learns of a chat: every turn of the assistant, its last turn, or everything."""
    chat_template: str | None = None
    """A file with a Jinja chat template. Default: the tokenizer's own."""
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_json_object)] = {}
    """Variables for the chat template, like {"enable_thinking": false}. A column of that name wins for its row."""


class ClusterSettings(Settings):
    """The Slurm jobs that hold a run's workers."""

    jobs: int = Field(default=2, gt=0)
    """How many Slurm jobs to submit."""
    cores: int | None = Field(default=None, gt=0)
    """The cores of each job. Default: 8, or as many as the partition's smallest node has."""
    memory: Bytes | None = None
    """The memory of each job. Default: 2 GB a core, as far as the node has it."""
    processes: int = Field(default=1, gt=0)
    """The Dask workers in each job. They share its cores and memory."""
    queue: str | None = None
    """The partition. Default: Slurm's own."""
    account: str | None = None
    """The account to charge."""
    walltime: str | None = None
    """Each job's time limit, like 04:00:00. Default: the partition's own."""
    interface: str | None = None
    """The network interface on which the nodes reach this machine, like ib0."""
    host: str | None = None
    """This machine's address on that network. Default: what its host name resolves to."""
    directives: Annotated[list[str], OneOrMany] = []
    """More options for sbatch, like --qos=high."""
    setup: Annotated[list[str], OneOrMany] = []
    """Shell lines that each job runs first, like `module load python`."""


class RunSettings(Settings):
    out: str = "out"
    """The folder for the results, or an address like s3://bucket/tokens or hf://datasets/owner/name."""
    workspace: str | None = None
    """The cache folder. Default: $TOKENMILL_WORKSPACE, or ~/.cache/tokenmill."""
    workers: int | None = Field(None, gt=0)
    """How many shards to work on at once. Default: one per core, as far as memory allows."""
    memory: Bytes | None = None
    """The most memory that the run may use, like 4GB. Default: fits the machine and its cgroup."""
    dask: str | None = None
    """The address of a Dask scheduler to run the steps on. Its workers must share the workspace."""
    ray: str | None = None
    """The address of a Ray cluster to run the steps on, or auto. Its nodes must share the workspace."""
    slurm: bool = False
    """Start Dask workers as Slurm jobs, and cancel them at the end. A job file's `cluster` section sets their size."""
    cluster: ClusterSettings | None = None
    """The Slurm jobs to start: how many, their size, their partition and their time limit. It implies `slurm`."""
    verify: bool = False
    """Hash every file again instead of trusting its size and times."""

    @property
    def on_cluster(self) -> bool:
        return bool(self.dask or self.ray or self.slurm or self.cluster)
