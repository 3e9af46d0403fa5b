"""The one description of a job: for the functions, the commands, job files and Prefect's form."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Unpack

from pydantic import (
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_serializer,
)

from tokenmill.errors import TokenmillError
from tokenmill.wording import shorten

if TYPE_CHECKING:
    from tokenmill.keywords import SourceOptions

from tokenmill.setting_types import Marks, OneOrMany, TextOrObject, Weight, Weights
from tokenmill.settings import (
    LEARNING,
    CleanSettings,
    HubSettings,
    RunSettings,
    SelectSettings,
    SourceDefaults,
    TokenizeSettings,
    TrainSettings,
)


def without_defaults(schema: dict[str, Any]) -> None:
    """Prefect's form would fill the defaults in, and they would then override the settings that stand elsewhere."""
    for field in schema["properties"].values():
        field.pop("default", None)


def _in_form(schema: dict[str, Any], *first: str) -> None:
    """Prefect's form would begin with the inherited fields. `position` outlasts a database that sorts keys."""
    schema["properties"] = {name: schema["properties"][name] for name in first} | schema["properties"]
    for position, field in enumerate(schema["properties"].values()):
        field["position"] = position


def _source_in_form(schema: dict[str, Any]) -> None:
    schema["description"] = schema["description"].partition("\n")[0]  # the rest is Python
    without_defaults(schema)
    _in_form(schema, "path", "name", "share", "split")


def _with_sources(items: list[Any]) -> list[Any]:
    """Among the sources of `decontaminate`, a mapping with a path is a `Source`."""
    return [Source(**item) if type(item) is dict and "path" in item else item for item in items]


class Source(SourceDefaults):
    """A source with a name, a split, a share and its own settings. What it does not set comes from the job.

    web = tokenmill.Source("web/", share=0.7, where="score > 0.2")
    wiki = tokenmill.Source("wiki.csv", share=0.3, column="body")
    tokenmill.run([web, wiki], "out")
    """

    model_config = ConfigDict(json_schema_extra=_source_in_form)

    path: Annotated[TextOrObject, Marks(path="source")]
    """A file, a folder, a glob, a URL or a Hub data set id; in Python also a data set or an iterable of texts."""
    name: Annotated[str, Field(min_length=1)] | None = None
    """Its name in reports and in a mix. Default: the last part of its path, without the suffix."""
    split: str = Field("train", pattern=r"^\w+$")
    """The split of the dataset that its documents go to."""
    share: Annotated[Weight | None, Marks(only=(*LEARNING, "tokenize"))] = None
    """Its share of the bytes that the tokenizer trains on, and of the tokens in batches and exports."""

    def __init__(
        self,
        path: Any = None,
        *,
        name: str | None = None,
        split: str = "train",
        share: float | None = None,
        **settings: Unpack["SourceOptions"],
    ) -> None:
        if path is None:
            raise TokenmillError(f"The source {name or 'that is given as a mapping'} has no path. Add `path:` to it.")
        given = {"path": path, "name": name, "split": None if split == "train" else split, "share": share, **settings}
        given = {key: os.fsdecode(value) if isinstance(value, os.PathLike) else value for key, value in given.items()}
        try:
            super().__init__(**{key: value for key, value in given.items() if value is not None})
        except ValidationError as error:
            raise TokenmillError(f"Source {name or _short_name(path)}: {_first_problem(error)}") from None

    _benchmarks = field_validator("decontaminate")(_with_sources)

    @model_serializer(mode="wrap")
    def _only_what_is_set(self, serialize: Any):  # type: ignore[no-untyped-def]
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}

    @property
    def own_settings(self) -> set[str]:
        """Those that it does not take from the job."""
        own = {name for name in self.model_fields_set if not self.marks(name).adds_up}
        return own.union(*(self.marks(name).rivals for name in own))

    @property
    def selection(self) -> SelectSettings:
        """Without the path, which may be an object that cannot travel to a worker."""
        return SelectSettings.model_construct(**{key: getattr(self, key) for key in SelectSettings.model_fields})


class SourceSettings(HubSettings):
    sources: Annotated[list[str | Source], OneOrMany, Marks("SOURCE", path="source")] = []
    """Files, folders, globs, URLs or Hub data set ids."""
    shares: Annotated[Weights, Marks("S,S", only=(*LEARNING, "tokenize"))] = []
    """One share per source, like 0.6,0.3,0.1: of the bytes for the tokenizer, and of the tokens in batches."""


class Job(RunSettings, TokenizeSettings, TrainSettings, CleanSettings, SelectSettings, SourceSettings):
    """Everything that a run needs to know. Secrets stay out: they come from the environment."""

    model_config = ConfigDict(json_schema_extra=lambda schema: _in_form(schema, "sources", "shares", "out"))

    _benchmarks = field_validator("decontaminate")(_with_sources)

    @property
    def paths(self) -> list[Any]:
        """Where each source lies, or the Python object that it is."""
        return [source if isinstance(source, str) else source.path for source in self.sources]

    def with_paths(self, paths: list[Any]) -> "Job":
        sources = [
            path if isinstance(source, str) else source.model_copy(update={"path": path})
            for source, path in zip(self.sources, paths, strict=True)
        ]
        return self.model_copy(update={"sources": sources})

    def resolved_sources(self) -> list[Source]:
        """Each source with its name and all its settings. The shares, if any, add up to 1."""
        sources = [Source(source) if isinstance(source, str) else source for source in self.sources]
        names = _names(sources)
        defaults = {key: getattr(self, key) for key in self.model_fields_set & set(SourceDefaults.model_fields)}
        resolved = []
        for source, name, share in zip(sources, names, self._shares(sources, names), strict=True):
            inherited = {key: value for key, value in defaults.items() if key not in source.own_settings}
            inherited |= {key: inherited[key] + getattr(source, key) for key in inherited if self.marks(key).adds_up}
            resolved.append(source.model_copy(update=inherited | {"name": name, "share": share}))
        return resolved

    def _shares(self, sources: list[Source], names: list[str]) -> list[float | None]:
        shares = [source.share for source in sources]
        training = [position for position, source in enumerate(sources) if source.split == "train"]
        for source, name in zip(sources, names, strict=True):
            if source.share is not None and (self.shares or source.split != "train"):
                cause = (
                    "the job has shares too" if self.shares else f"only the train split is mixed, not {source.split}"
                )
                raise TokenmillError(f"Source {name} has a share, but {cause}. Remove its share.")
        if self.shares and len(self.shares) != len(training):
            raise TokenmillError(
                f"--shares has {len(self.shares)} for the sources {', '.join(names[at] for at in training[:10])}. "
                "Give one share for each, in their order."
            )
        for position, share in zip(training, self.shares, strict=False):
            shares[position] = share
        if all(share is None for share in shares):
            return shares
        if lacking := [names[position] for position in training if shares[position] is None]:
            raise TokenmillError(f"Source {lacking[0]} has no share, but others do. Give a share to all, or to none.")
        if self.weights:
            raise TokenmillError("Both shares and weights say how much each source counts. Remove one of them.")
        if not (total := sum(share or 0 for share in shares)):
            raise TokenmillError("Every source has the share 0. Give at least one a share above 0.")
        return [share and share / total for share in shares]


def _short_name(path: Any) -> str:
    """It holds no secret and no folder of this machine, since it is stored with the dataset."""
    if not isinstance(path, str | os.PathLike):
        return type(path).__name__
    text = os.fsdecode(path)
    text = re.sub(r"//.*@|[?#].*", "/", text) if "://" in text else text
    parts = [part for part in re.split(r"[/\\]", text) if part.strip(".") and not re.search(r"[*?]|\$\{", part)]
    return re.sub(r"(?<=.)(\.[A-Za-z]\w*)+$", "", parts[-1]) if parts else "source"


def _names(sources: list[Source]) -> list[str]:
    given = Counter(source.name for source in sources if source.name)
    if repeated := [name for name, count in given.items() if count > 1]:
        raise TokenmillError(f"Two sources are named {repeated[0]}. Give each a name of its own.")
    names = [source.name or _short_name(source.path) for source in sources]
    uses = Counter(names)
    return [
        name if source.name or uses[name] == 1 else f"{name}-{position + 1}"
        for position, (source, name) in enumerate(zip(sources, names, strict=True))
    ]


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    return f"{problem['loc'][0]} cannot be {shorten(repr(problem['input']), 100)}: {message.rstrip('.')}."


def make_job(settings: Mapping[str, Any], origin: str | None = None) -> Job:
    """Check `settings`, which came from the file `origin`, if any."""
    try:
        return Job.model_validate(dict(settings))
    except (ValidationError, TokenmillError) as error:
        message = _first_problem(error) if isinstance(error, ValidationError) else str(error)
        raise TokenmillError(f"{origin}: {message}" if origin else message) from None
