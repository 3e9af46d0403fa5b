"""What a setting's field is made of: the types that read values as people write them, and the marks.

Whatever needs a list of settings takes it from the marks, so a new setting is its field and nothing else.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, WithJsonSchema

from tokenmill.units import parse_bytes, parse_vocab_size

Activity = Literal["train", "extend", "prune", "tokenize"]


@dataclass(frozen=True)
class Marks:
    """Each default is the safe one: a setting applies everywhere, is in the key of reading, and is not shared."""

    word: str = "N"  # that stands for the value in --help
    repeats: bool = False  # its option may be given several times, since its values may hold commas
    adds_up: bool = False  # the job file's, the options' and a source's values all apply
    has_unit: bool = False  # like 32k or 4GB
    # What it names, if that may be a path: a file or folder, a source, a tokenizer, a function, or a model or function.
    path: Literal["file", "source", "tokenizer", "function", "scorer"] | None = None
    only: tuple[Activity, ...] = ()  # it has no effect on a job that does none of these
    rivals: tuple[str, ...] = ()  # a source that sets it does not inherit these other ways to say the same
    is_part: bool = False  # it names the column of a part of an example
    # For a setting of selection: it says which rows a file has, which of them stay, or neither of these.
    decides: Literal["rows", "drops", "nothing"] = "rows"
    is_for_cluster: bool = False  # only commands and flows take it
    is_shared: bool = False  # a text that may stand in an output's report, without its folders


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
Listed = BeforeValidator(_listed)
ListedOrOff = BeforeValidator(_listed_or_off)
MayBeOff = BeforeValidator(lambda value: "" if _is_off(value) else value)  # a source's way to turn the job's off
OneOrMany = BeforeValidator(_one_or_many)
Bytes = Annotated[int, Field(gt=0), BeforeValidator(parse_bytes), _AS_TEXT]
VocabSize = Annotated[int, Field(gt=0), BeforeValidator(parse_vocab_size), _AS_TEXT]
# A field for numbers would also drop the comma from 1,2.
_AS_TEXT_OR_NUMBER = WithJsonSchema({"anyOf": [{"type": "string", "title": "Text"}, {"type": "number"}]})
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Weights = Annotated[list[Annotated[Weight, _AS_TEXT_OR_NUMBER]], Listed]
SwitchOrNumber = Annotated[bool | float, BeforeValidator(_switch_or_number)]
_Threshold = Annotated[float | None, BeforeValidator(lambda value: None if _is_off(value) else value)]
Thresholds = Annotated[dict[str, _Threshold], BeforeValidator(_named_numbers)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_json_object)]
# Python callers may give an object here. Job files and Prefect's form give text.
TextOrObject = Annotated[Any, WithJsonSchema({"type": "string"})]
TextOrFunction = Annotated[Any, WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "null"}]})]
Sources = Annotated[list[TextOrObject], BeforeValidator(_sources)]
