"""The configs in a data set's card: which files each has, in which splits, and how they are to be read."""

import dataclasses
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.core.late_imports import yaml
from tokenmill.corpus.sources.listings import matcher
from tokenmill.errors import TokenmillError
from tokenmill.job import Source

CARD = "README.md"
CardYaml = dict[str, Any]  # a mapping in the header of a card, such as a config or its options

_HEADER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---", re.S)
# Options that leave the rows and their values as they are.
_HARMLESS_OPTIONS = {
    *("name", "version", "data_dir", "data_files", "description", "features", "columns", "usecols", "low_memory"),
    *("batch_size", "block_size", "chunksize", "use_threads", "fragment_scan_options", "engine", "memory_map"),
    *("config_name", "default", "newlines_in_values", "verbose"),
}
# Values that ask for what tokenmill does anyway.
_OUR_WAYS = {"keep_default_na": False, "na_filter": False}
_DOCUMENTS = {"line": "line", "paragraph": "paragraph", "document": "file"}
_COMPARISONS = {"==": "=", **{sign: sign for sign in ("=", "!=", "<", "<=", ">", ">=", "in", "not in")}}


@dataclass(frozen=True)
class Config:
    name: str
    is_default: bool
    splits: dict[str | None, Callable[[str], object]]  # which paths each has; under None, those that go by their names
    options: CardYaml


def read_configs(card: bytes, name: str) -> list[Config]:
    """The default comes first. An ordinary README has none."""
    header = _HEADER.match(card.decode("utf-8-sig", "replace"))
    if not (header and "configs" in header[1]):
        return []
    try:
        listed = [entry for entry in yaml.safe_load(header[1]).get("configs") or () if not isinstance(entry, str)]
        configs = [config_of(entry, len(listed) == 1) for entry in listed]
    except (ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError):
        raise TokenmillError(
            f"The configs in the header of {name} cannot be read. Write them as `datasets` takes them, or remove them."
        ) from None
    return sorted(configs, key=lambda config: not config.is_default)


def config_of(entry: CardYaml, is_alone: bool = False) -> Config:
    name, files = str(entry.get("config_name", "default")), entry.get("data_files") or {None: "**"}
    if isinstance(files, list) and isinstance(files[0], dict):
        files = {str(split["split"]): split["path"] for split in files}
    splits = {
        split: matcher(
            posixpath.normpath(posixpath.join(entry.get("data_dir") or "", glob))
            for glob in ([globs] if isinstance(globs, str) else globs)
        )
        for split, globs in (files if isinstance(files, dict) else {"train": files}).items()
    }
    options = {option: value for option, value in entry.items() if option not in _HARMLESS_OPTIONS}
    return Config(name, is_alone or name == "default" or bool(entry.get("default")), splits, options)


def no_config(name: str, wanted: str | None, available: Iterable[str]) -> TokenmillError:
    problem = f'has no config "{wanted}"' if wanted else "has several configs"
    return TokenmillError(f"{name} {problem}. Choose one with --hub-config: {', '.join(available)}.")


def changed_options(config: Any) -> CardYaml:
    """Of a `datasets.BuilderConfig`, the options that matter and are not as by default."""
    plain, names = type(config)(), {field.name for field in dataclasses.fields(config)} - _HARMLESS_OPTIONS
    options = {name: value for name in sorted(names) if (value := getattr(config, name)) != getattr(plain, name)}
    return json.loads(json.dumps(options, default=str))


def with_options(source: Source, name: str, options: Mapping[str, Any]) -> Source:
    """The card's options become the source's settings, unless the user has set those. Any other is refused."""
    settings: dict[str, object] = {}
    names = options.get("column_names") or options.get("names")
    for option, value in options.items():
        if option == "encoding" and isinstance(value, str):
            settings["encoding"] = source.encoding or value
        elif option == "sample_by" and str(value) in _DOCUMENTS:
            settings["document"] = source.document or _DOCUMENTS[value]
        elif (
            option in ("sep", "delimiter") and isinstance(value, str) and len(value := value.replace(r"\t", "\t")) == 1
        ):
            settings["delimiter"] = source.delimiter or value
        elif isinstance(names, list) and (option in ("column_names", "names") or (option, value) == ("header", None)):
            settings["column_names"] = source.column_names or list(map(str, names))
        elif option == "on_bad_lines" and value in ("skip", "warn"):
            settings["on_error"] = source.on_error if "on_error" in source.model_fields_set else "skip"
        elif option == "filters" and not source.query and (condition := _condition(value)):
            settings["where"] = [condition, *source.where]
        elif (names or (option, value) != ("header", 0)) and _changes_rows(option, value):
            raise TokenmillError(
                f"The card of {name} sets {option}={value!r}, which tokenmill cannot apply"
                f"{' beside a query' if option == 'filters' and source.query else ''}. "
                "Load the data set with datasets.load_dataset, and pass that as the source, or save it as Parquet."
            )
    return source.model_copy(update=settings)


def _changes_rows(option: str, value: Any) -> bool:
    """`datasets` ignores an option that none of its readers has."""
    from datasets.packaged_modules.csv.csv import CsvConfig
    from datasets.packaged_modules.json.json import JsonConfig
    from datasets.packaged_modules.parquet.parquet import ParquetConfig
    from datasets.packaged_modules.text.text import TextConfig

    readers = (CsvConfig, JsonConfig, ParquetConfig, TextConfig)
    defaults = [getattr(reader, option) for reader in readers if hasattr(reader, option)]
    return bool(defaults) and value not in defaults and (option, value) not in _OUR_WAYS.items()


def _condition(filters: Any) -> str | None:
    """Parquet filters in SQL. They are tests that must all hold, or lists of such tests of which one must."""

    def literal(value: Any) -> str:
        if isinstance(value, list):
            return f"({', '.join(map(literal, value))})"
        return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else json.dumps(value)

    def test(column: str, sign: str, value: Any) -> str:
        name = '"' + column.replace('"', '""') + '"'
        sql = f"{name} {_COMPARISONS[sign]} {literal(value)}"
        return f"coalesce({sql}, true)" if sign == "not in" else sql  # Arrow keeps a null here, and SQL would not

    try:
        groups = [filters] if isinstance(filters[0][0], str) else filters
        return " OR ".join(" AND ".join(test(*parts) for parts in group) for group in groups)
    except (LookupError, TypeError, AttributeError):
        return None
