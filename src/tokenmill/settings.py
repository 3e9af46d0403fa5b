"""The settings of a job, in groups. Their docstrings are the help of the commands and the reference."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from tokenmill.errors import near_miss
from tokenmill.setting_types import (
    Activity,
    Bytes,
    JsonObject,
    Listed,
    ListedOrOff,
    Marks,
    MayBeOff,
    OneOrMany,
    Sources,
    SwitchOrNumber,
    TextOrFunction,
    Thresholds,
    VocabSize,
    Weights,
)
from tokenmill.units import MB

_LARGEST_NUMBER = 10**18
LEARNING: tuple[Activity, ...] = ("train", "extend", "prune")
_GROWING: tuple[Activity, ...] = ("train", "extend")

# In transformers these count tokens, so the nearest name would be a wrong guess.
MISLEADING_NAMES = {
    "min_length": "To drop rows that have too few characters, use min_characters.",
    "max_length": "To limit the tokens in a row, give max_length to data_loader. "
    "To drop rows that have too many characters, use max_characters.",
}


def names_function(setting: Any) -> bool:
    """Whether a setting that may also be a model's file or Hub id is a function."""
    if not isinstance(setting, str):
        return setting is not None
    place, _, name = setting.rpartition(":")
    return setting.endswith(".py") or bool(place and all(part.isidentifier() for part in name.split(".")))


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @classmethod
    def marks(cls, name: str) -> Marks:
        return next((item for item in cls.model_fields[name].metadata if isinstance(item, Marks)), Marks())

    @classmethod
    def marked(cls, test: Callable[[Marks], object]) -> list[str]:
        """The names of the settings whose marks pass the test."""
        return [name for name in cls.model_fields if test(cls.marks(name))]

    def changed(self, test: Callable[[Marks], object] = lambda marks: True) -> dict[str, Any]:
        """The values of those among them that differ from their defaults."""
        fields = type(self).model_fields
        optional = [name for name in self.marked(test) if not fields[name].is_required()]  # a path may be a frame
        return {name: value for name in optional if (value := getattr(self, name)) != fields[name].default}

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
        is_path = cls.marks(str(field.field_name)).path
        for item in value if type(value) is list and not is_path else [value]:
            if type(item) is int and abs(item) > _LARGEST_NUMBER and field.field_name != "seed":
                raise ValueError(f"The largest number is {_LARGEST_NUMBER:,}.")
            if isinstance(item, str) and not is_path and re.search("[\ud800-\udfff]", item):
                raise ValueError("It is not valid text. Write it in UTF-8.")
            if isinstance(item, str) and is_path and "\0" in item:
                raise ValueError("A path cannot hold a NUL character.")
        return value


class HubSettings(Settings):
    hub_config: Annotated[str | None, Marks("NAME", is_shared=True)] = None
    """The config (subset) to read, of a Hub data set or of a folder with a data set's card."""
    hub_split: Annotated[str, Marks("NAME", is_shared=True)] = "train"
    """The one split to read, or all to read every file as one split. Default: each split keeps its name."""
    hub_revision: Annotated[str | None, Marks("NAME", is_shared=True)] = None
    """The branch, tag or commit of a Hub data set."""


class ExampleSettings(Settings):
    chat: Annotated[
        str | None,
        Marks("COLUMN", is_part=True, is_shared=True, rivals=("column", "prompt", "completion", "chosen", "rejected")),
    ] = None
    """The column that holds a chat's messages; for Alpaca rows, instruction."""
    tools: Annotated[str | None, Marks("COLUMN", is_part=True, is_shared=True)] = None
    """The column that holds a chat's tools. Default: tools, if there is one."""
    prompt: Annotated[str | None, Marks("COLUMN", is_part=True, is_shared=True, rivals=("column", "chat", "tools"))] = (
        None
    )
    """The column of a prompt, which the model reads but does not learn."""
    completion: Annotated[str | None, Marks("COLUMN", is_part=True, is_shared=True, rivals=("chosen", "rejected"))] = (
        None
    )
    """The column of the completion that the model learns after the prompt."""
    chosen: Annotated[
        str | None, Marks("COLUMN", is_part=True, is_shared=True, rivals=("column", "chat", "completion"))
    ] = None
    """The column of a preference pair's better answer: a text, a message or a list of messages."""
    rejected: Annotated[str | None, Marks("COLUMN", is_part=True, is_shared=True)] = None
    """The column of a preference pair's worse answer."""
    pair: Annotated[str | None, Marks("COLUMN", is_part=True, is_shared=True)] = None
    """The column of a pair's second text. The first is `column`."""
    target: Annotated[str | None, Marks("COLUMN", is_part=True, is_shared=True)] = None
    """The column that a sequence-to-sequence model learns to write from `column`."""
    prefix: Annotated[str | None, Marks("TEXT", decides="nothing")] = None
    """Text to put before each input that has a target, a pair or a label, like "translate: "."""
    label: Annotated[str | None, Marks("COLUMN", is_part=True, is_shared=True)] = None
    """The column of each example's class or score."""

    @property
    def example_columns(self) -> dict[str, str]:
        """The column of each part of an example. It is empty if rows give documents."""
        return {part: column for part, column in self.changed(lambda marks: marks.is_part).items() if column}


class SelectSettings(ExampleSettings):
    column: Annotated[
        list[str],
        OneOrMany,
        Marks(
            "NAME",
            repeats=True,
            is_shared=True,
            rivals=("query", "chat", "tools", "prompt", "completion", "chosen", "rejected"),
        ),
    ] = []
    """The text column, or several to join; nested fields like passages[].text work. Default: found if unambiguous."""
    keep: Annotated[list[str], Listed, Marks("NAMES", is_shared=True)] = []
    """Columns to carry into the shards and the dataset, like id,label."""
    where: Annotated[list[str], OneOrMany, Marks("SQL", repeats=True, adds_up=True, decides="drops")] = []
    """A SQL condition that rows must meet. All that are given apply: the job file's, the source's and the options'."""
    query: Annotated[str | None, Marks("SQL", rivals=("column",))] = None
    """A DuckDB SELECT over the table `source` that makes the columns, row by row."""
    transform: Annotated[TextOrFunction, Marks("FILE:FUNCTION", path="function", decides="drops", is_shared=True)] = (
        None
    )
    """A Python function from a text to a text or None, written like clean.py:fix."""
    code_version: Annotated[str | None, Field(coerce_numbers_to_str=True), Marks("NAME", decides="nothing")] = None
    """Cache what a transform or a scoring function gives. Change it whenever anything that they depend on changes."""
    format: Annotated[
        Literal["auto", "parquet", "arrow", "json", "csv", "tsv", "text", "warc", "wet", "html"], Marks(is_shared=True)
    ] = "auto"
    """The format of the files. Default: what their names say."""
    encoding: Annotated[str | None, Marks("NAME", is_shared=True)] = None
    """The encoding of text, CSV and JSON files, like shift-jis. Default: UTF-8, or what a byte-order mark says."""
    delimiter: Annotated[str | None, Marks("CHARACTER", is_shared=True)] = Field(None, min_length=1, max_length=1)
    """The character between the fields of CSV files. Default: found from the first rows."""
    column_names: Annotated[list[str], Listed, Marks("NAMES")] = []
    """The columns of CSV files that have no header, like label,text."""
    document: Annotated[Literal["line", "paragraph", "file"] | None, Marks(is_shared=True)] = None
    """What one document is in a text file. Default: a line of a .txt file, and the whole of any other."""
    min_characters: Annotated[int | None, Marks(decides="drops")] = Field(None, ge=0)
    """Drop documents with fewer characters."""
    max_characters: Annotated[int | None, Marks(decides="drops")] = Field(None, gt=0)
    """Drop documents with more characters."""
    deduplicate: Annotated[bool, Marks(decides="nothing")] = False
    """Drop exact copies of a document, across all sources; the first one stays."""
    validation: Annotated[float, Marks("SHARE", decides="nothing")] = Field(0, ge=0, lt=1)
    """The share of documents held out as the validation split, chosen by a hash of the text."""
    sample: Annotated[float, Marks("SHARE", only=LEARNING, decides="nothing")] = Field(1, gt=0, le=1)
    """The share of documents that the tokenizer trains on. All are tokenized."""
    seed: Annotated[int, Marks(decides="nothing")] = 0
    """The seed of the sample, of the validation split and of the text that superwords are learned from."""
    on_error: Annotated[Literal["stop", "skip"], Marks(decides="drops", is_shared=True)] = "stop"
    """What a malformed row does: stop the run, or get counted and saved to a file."""
    shard_size: Annotated[Bytes, Marks("SIZE", has_unit=True, decides="nothing")] = Field(
        128 * MB, json_schema_extra={"default": "128MB"}
    )
    """The most text in one shard. It never changes a result."""

    @property
    def reading_key(self) -> dict[str, Any]:
        """What decides the documents that a file gives, for a step's key. A loaded function stands for its own key."""
        deciding = self.changed(lambda marks: marks.decides != "nothing")
        return {
            name: getattr(value, "key", value)
            for name, value in deciding.items()
            if name in SelectSettings.model_fields
        }

    @property
    def condition(self) -> str | None:
        """All of `where` as one. A line ends each part, so that a comment in it ends there too."""
        if len(self.where) > 1:
            return " AND ".join(f"({part}\n)" for part in self.where)
        return self.where[0] if self.where else None


class CleanSettings(Settings):
    block_domains: Annotated[str | None, MayBeOff, Marks("FILE", path="file", is_shared=True)] = None
    """A file with one domain on each line. Drop rows whose url is in one of them, or in a subdomain."""
    near_duplicates: Annotated[SwitchOrNumber, Marks("SIMILARITY")] = False
    """Drop near copies of a document; the first one stays. A number, like 0.8, is the least Jaccard similarity."""
    quality: Annotated[str | None, MayBeOff, Marks("RULES", is_shared=True)] = None
    """The rules that drop text of low quality: gopher, c4 or fineweb. A source turns the job's off with none."""
    quality_thresholds: Annotated[Thresholds, Marks("NAME=N,...")] = {}
    """Other thresholds for the quality rules, by name. The value off turns a rule off."""
    stop_words: Annotated[list[str], Listed, Marks("NAMES")] = []
    """The stop words of the quality rules. Default: eight English ones; another language needs its own."""
    language: Annotated[list[str], ListedOrOff, Marks("NAMES", is_shared=True)] = []
    """Keep only documents in these languages, like en,de."""
    decontaminate: Annotated[Sources, Marks("SOURCE", repeats=True, path="source", is_shared=True)] = []
    """Drop documents that share 13 words in a row, or a whole field of 8 or more, with these sources."""
    score: Annotated[
        TextOrFunction, MayBeOff, Marks("MODEL", path="scorer", rivals=("score_label",), is_shared=True)
    ] = None
    """What scores each document: a fastText model (a file or a Hub id), or a function on a list, like edu.py:score."""
    score_label: Annotated[str | None, Marks("NAME", is_shared=True)] = None
    """The fastText label whose probability is the score, like hq."""
    min_score: Annotated[float | None, Marks(rivals=("top_score",))] = Field(None, allow_inf_nan=False)
    """Drop documents with a lower score."""
    top_score: Annotated[float | None, Marks("SHARE", rivals=("min_score",))] = Field(None, gt=0, le=1)
    """Keep this share of each source's scored documents, the best ones, like 0.1."""
    mask: Annotated[list[Literal["email", "ip"]], ListedOrOff, Marks("NAMES", is_shared=True)] = []
    """Replace these with a fixed placeholder each, like email,ip."""

    @property
    def cleans(self) -> bool:
        rules = (self.block_domains, self.language, self.quality, self.decontaminate, self.score, self.near_duplicates)
        return any(rules)


class SourceDefaults(CleanSettings, SelectSettings, HubSettings):
    """The settings that each source may have for itself. A job's are the defaults of its sources."""


class TrainSettings(Settings):
    like: Annotated[str, Marks("BASE", path="tokenizer", only=("train",), is_shared=True)] = "gpt2"
    """The base to train like: a preset, a Hub model id, a folder or a tokenizer.json."""
    vocab_size: Annotated[list[VocabSize], Listed, Marks(has_unit=True, only=("train", "prune"))] = Field(
        [32768], min_length=1, json_schema_extra={"default": ["32k"]}
    )
    """The vocabulary size, or several like 16k,32k,64k (k is 1,024)."""
    special_tokens: Annotated[list[str], OneOrMany, Marks("TOKEN", repeats=True, only=_GROWING, is_shared=True)] = []
    """Special tokens to add to those of the base."""
    min_frequency: Annotated[int, Marks(only=_GROWING)] = Field(0, ge=0)
    """Learn no token that occurs less often."""
    max_token_length: Annotated[int | None, Marks(only=_GROWING)] = Field(None, gt=0)
    """Learn no token with more characters (bytes, for a byte-level base)."""
    limit_alphabet: Annotated[int | None, Marks(only=_GROWING)] = Field(None, gt=0)
    """Keep only this many of the most frequent characters."""
    weights: Annotated[Weights, Marks("W,W", only=LEARNING)] = []
    """One weight per source, like 1,3. It multiplies that source's word counts."""
    max_table_size: Annotated[Bytes | None, Marks("SIZE", has_unit=True, only=LEARNING)] = None
    """The most text in the word table; a larger one is reduced, with a warning. Default: 96MB to 200MB."""
    superwords: Annotated[float, Marks("SHARE", only=("train",))] = Field(0, ge=0, lt=1)
    """The share of the vocabulary that may span several words (SuperBPE), like 0.2."""
    new_tokens: Annotated[VocabSize | None, Marks(has_unit=True, only=("extend",))] = None
    """Extend the tokenizer by this many tokens."""


class TokenizeSettings(Settings):
    tokenizer: Annotated[
        str | None, Marks("BASE", path="tokenizer", only=("extend", "prune", "tokenize"), is_shared=True)
    ] = None
    """An existing tokenizer to use or extend: a Hub model id, a folder or a tokenizer.json."""
    add_special_tokens: Annotated[bool, Marks(only=("tokenize",))] = True
    """Add the tokenizer's own markers (BOS, CLS, SEP) to each document."""
    add_eos: Annotated[bool | None, Marks(only=("tokenize",))] = None
    """End each document or example with exactly one EOS. Default: only an example that would not teach stopping."""
    split_special_tokens: Annotated[bool, Marks(only=("tokenize",))] = False
    """Treat a special token that a document spells out as ordinary text."""
    dtype: Annotated[Literal["auto", "uint16", "int32", "int64"], Marks(only=("tokenize",), is_shared=True)] = "auto"
    """The type of the ids. Default: the smallest that holds them."""
    loss: Annotated[Literal["assistant", "last", "all"], Marks(only=("tokenize",), is_shared=True)] = "assistant"
    """What the model learns of a chat: every turn of the assistant, its last turn, or everything."""
    chat_template: Annotated[str | None, Marks("FILE", path="file", only=("tokenize",))] = None
    """A file with a Jinja chat template. Default: the tokenizer's own."""
    chat_template_kwargs: Annotated[JsonObject, Marks("JSON", only=("tokenize",))] = {}
    """Variables for the chat template, like {"enable_thinking": false}. A column of that name wins for its row."""


class ClusterSettings(Settings):
    """The Slurm jobs that hold a run's workers."""

    jobs: int = Field(default=2, gt=0)
    """How many Slurm jobs to submit."""
    cores: int | None = Field(default=None, gt=0)
    """The cores of each job. Default: 8, or as many as the partition's smallest node has."""
    memory: Annotated[Bytes | None, Marks("SIZE", has_unit=True)] = None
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
    out: Annotated[str, Marks("DIR", path="file")] = "out"
    """The folder for the results, or an address like s3://bucket/tokens or hf://datasets/owner/name."""
    workspace: Annotated[str | None, Marks("DIR", path="file")] = None
    """The cache folder. Default: $TOKENMILL_WORKSPACE, or ~/.cache/tokenmill."""
    workers: int | None = Field(None, gt=0)
    """How many shards to work on at once. Default: one per core, as far as memory allows."""
    memory: Annotated[Bytes | None, Marks("SIZE", has_unit=True)] = None
    """The most memory that the run may use, like 4GB. Default: fits the machine and its cgroup."""
    dask: Annotated[str | None, Marks("ADDRESS", is_for_cluster=True)] = None
    """The address of a Dask scheduler to run the steps on. Its workers must share the workspace."""
    ray: Annotated[str | None, Marks("ADDRESS", is_for_cluster=True)] = None
    """The address of a Ray cluster to run the steps on, or auto. Its nodes must share the workspace."""
    slurm: Annotated[bool, Marks(is_for_cluster=True)] = False
    """Start Dask workers as Slurm jobs, and cancel them at the end. A job file's `cluster` section sets their size."""
    cluster: Annotated[ClusterSettings | None, Marks(is_for_cluster=True)] = None
    """The Slurm jobs to start: how many, their size, their partition and their time limit. It implies `slurm`."""
    verify: bool = False
    """Hash every file again instead of trusting its size and times."""

    @property
    def on_cluster(self) -> bool:
        return any(self.changed(lambda marks: marks.is_for_cluster).values())
