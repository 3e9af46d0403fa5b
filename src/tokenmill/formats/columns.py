"""Which columns a job means: the text, the kept ones, and those that its condition names."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from tokenmill.errors import TokenmillError
from tokenmill.formats.conditions import named_columns
from tokenmill.formats.schemas import FieldPath, is_list, is_text, leaves, spell
from tokenmill.job import SelectSettings

_RESERVED = ("text", "input_ids")
_MOST_LISTED = 30
# Names of columns that describe a document and do not hold one.
_DESCRIBING = re.compile(
    r"(.*[_ -])?(id|idx|index|key|uid|uuid|guid|hash|sha\d*|md5|url|uri|link|path|file|filename|date|time|timestamp|at"
    r"|label|labels|class|category|type|role|tag|tags|lang|language|license|source|split|author|meta|metadata)|"
)


@dataclass(frozen=True)
class ColumnChoice:
    texts: tuple[FieldPath, ...]  # joined into the document
    kept: tuple[tuple[str, FieldPath], ...] = ()  # by the name that each gets
    tested: tuple[str, ...] = ()  # the top-level columns that `where` names

    @property
    def paths(self) -> list[FieldPath]:
        return [*self.texts, *(path for _, path in self.kept), *((name,) for name in self.tested)]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(str(path[0]) for path in self.paths))

    @property
    def typed(self) -> list[str]:
        """The top-level columns whose types matter, which CSV and JSON do not declare."""
        return list(dict.fromkeys(str(path[0]) for path in self.paths if path not in self.texts))

    @property
    def plain_text(self) -> str | None:
        """The text column, if the document is just that."""
        return self.texts[0][0] if len(self.texts) == len(self.texts[0]) == 1 else None


def needed_columns(schema: pa.Schema, job: SelectSettings, name: str) -> list[str]:
    """The top-level columns of the file `name` that the job's `column`, `keep` and `where` need."""
    return choose_typed(schema, job, name).columns


def choose_typed(schema: pa.Schema, settings: SelectSettings, name: str) -> ColumnChoice:
    """`choose`, for a format that declares its types: numbers alone are no text."""
    choice = choose(schema, settings, name)
    kind = dict(leaves(pa.struct(schema)))[choice.texts[0]]
    if len(choice.texts) == 1 and not is_text(kind) and not pa.types.is_null(kind):
        raise TokenmillError(f'Column "{spell(choice.texts[0])}" of {name} holds {kind}, not text. {_advice(schema)}')
    return choice


def choose(schema: pa.Schema, settings: SelectSettings, name: str) -> ColumnChoice:
    kept = tuple((spec, _kept_path(schema, spec, name)) for spec in dict.fromkeys(settings.keep))
    specs = [part for spec in settings.column for part in _unlisted(schema, spec)]
    texts = tuple(_text_path(schema, spec, name) for spec in specs) or (_find_text(schema, dict(kept).values(), name),)
    tested = []
    for spec in named_columns(settings.where) if settings.where else ():
        if found := match_name(schema.names, spec):
            tested.append(found)
        elif spec.lower() != "text":  # which otherwise means the document
            raise _no_column(schema, spec, name, " for --where", " In SQL, text goes in 'single quotes'.")
    choice = ColumnChoice(texts, kept, tuple(dict.fromkeys(tested)))
    for column in choice.columns:
        if schema.names.count(column) > 1:
            raise TokenmillError(f'{name} has several columns named "{column}". Rename all but one.')
    return choice


def wanted_names(settings: SelectSettings) -> set[str]:
    """Folded names of which one should be at the top of a file."""
    specs = settings.column or ["text"]
    return {fold(name) for spec in specs for name in (spec, *(top_name(part) for part in spec.split(",")))}


def top_name(spec: str) -> str:
    return re.split(r"[.\[]", spec)[0]


def fold(name: str) -> str:
    return name.strip().casefold()


def match_name(names: Sequence[str], wanted: str) -> str | None:
    """The exact name, or else the only one that differs in letter case or outer spaces."""
    if wanted in names:
        return wanted
    similar = {name for name in names if fold(name) == fold(wanted)}
    return similar.pop() if len(similar) == 1 else None


def _unlisted(schema: pa.Schema, spec: str) -> list[str]:
    return [spec] if match_name(schema.names, spec) else [part.strip() for part in spec.split(",")]


def _resolve(schema: pa.Schema, spec: str) -> tuple[FieldPath, pa.DataType] | None:
    """Lists on the way are entered whether or not `[]` is written."""
    path: FieldPath = ()
    kind = pa.struct(schema)
    for step in [spec] if match_name(schema.names, spec) else spec.replace("[]", "").split("."):
        path, kind = _enter_lists(path, kind)
        fields = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
        if (found := match_name(list(fields), step)) is None:
            return None
        path, kind = (*path, found), fields[found]
    return path, kind


def _enter_lists(path: FieldPath, kind: pa.DataType) -> tuple[FieldPath, pa.DataType]:
    while is_list(kind):
        path, kind = (*path, None), kind.value_type
    return path, kind


def _text_path(schema: pa.Schema, spec: str, name: str) -> FieldPath:
    if not (resolved := _resolve(schema, spec)):
        raise _no_column(schema, spec, name, "", f" {_advice(schema, spec)}")
    path, kind = _enter_lists(*resolved)
    if pa.types.is_nested(kind):
        inner = [spell(leaf) for leaf, _ in leaves(kind, path) if leaf != path]
        advice = f"Its fields: {_listing(inner)}. Name one with --column." if inner else _advice(schema)
        raise TokenmillError(f'Column "{spec}" of {name} holds records, not text. {advice}')
    return path


def _kept_path(schema: pa.Schema, spec: str, name: str) -> FieldPath:
    if spec in _RESERVED:
        raise TokenmillError(f'Cannot keep "{spec}": the output has a column of that name. Leave it out of --keep.')
    if not (resolved := _resolve(schema, spec)):
        raise _no_column(schema, spec, name, " to keep", " Mend --keep.")
    path = resolved[0]
    if None in path:
        raise TokenmillError(f'Cannot keep "{spec}" of {name}: it is inside a list. Keep "{path[0]}" whole.')
    return path


def _find_text(schema: pa.Schema, kept: Iterable[FieldPath], name: str) -> FieldPath:
    named = match_name(schema.names, "text")
    if named and not is_list(schema.types[schema.names.index(named)]):
        return _text_path(schema, named, name)
    candidates = _candidates(schema)
    candidates = [path for path in candidates if path not in kept] or candidates
    if len(candidates) == 1 and None not in candidates[0]:
        return candidates[0]
    if len(candidates) > 1:
        raise TokenmillError(
            f"{name} has several columns that could hold the text: {_listing(map(spell, candidates))}. "
            f"Choose with --column, like --column {_typed(spell(candidates[-1]))}; repeat it to join several."
        )
    if candidates:
        raise TokenmillError(
            f"{name} has text only inside lists. To join each row's list into one document, "
            f"pass --column {_typed(spell(candidates[0]))}."
        )
    raise _no_column(schema, "text", name, "", " Name the text with --column.")


def _candidates(schema: pa.Schema) -> list[FieldPath]:
    fields = list(leaves(pa.struct(schema)))
    texts = [path for path, kind in fields if is_text(kind)]
    if len(fields) == 1:
        return texts
    return [path for path in texts if not any(step is not None and _describes(step) for step in path)]


def _describes(name: str) -> bool:
    return bool(_DESCRIBING.fullmatch(fold(name))) or name.endswith(("Id", "ID"))


def _advice(schema: pa.Schema, spec: str = "") -> str:
    texts = [spell(path) for path, kind in leaves(pa.struct(schema)) if is_text(kind)]
    likely = difflib.get_close_matches(spec, texts, n=1) or [spell(path) for path in _candidates(schema)] or texts
    return f"Try --column {_typed(likely[0])}." if likely else "It has no column of text."


def _no_column(schema: pa.Schema, spec: str, name: str, purpose: str, advice: str) -> TokenmillError:
    names = dict.fromkeys(
        spell(path) if path[0] == top_name(spec) else str(path[0]) for path, _ in leaves(pa.struct(schema))
    )
    return TokenmillError(f'{name} has no column "{spec}"{purpose}. Its columns: {_listing(names) or "none"}.{advice}')


def _typed(name: str) -> str:
    """The name as a shell needs it."""
    return name if re.fullmatch(r"[\w.-]+", name) else json.dumps(name[:60], ensure_ascii=False)


def _listing(names: Iterable[str]) -> str:
    shown = [name if name and name.isprintable() and len(name) <= 60 else _typed(name) for name in names]
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more
