"""Which columns a source's settings mean: the text, the kept ones, the parts of an example, and the tested ones."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa

from tokenmill.corpus.formats.column_choice import WORDLESS, ColumnChoice, top_names
from tokenmill.corpus.formats.column_names import (
    FILE,
    URL,
    URL_SPECS,
    describes,
    fold,
    folded_tops,
    has_text_column,
    match_name,
    partitions_of,
    top_name,
)
from tokenmill.corpus.formats.schemas import FieldPath, Leaf, holds_json, is_text, leaves_of, names_in, spell
from tokenmill.corpus.sql import queries
from tokenmill.corpus.sql.conditions import named_columns
from tokenmill.errors import TokenmillError
from tokenmill.settings import SelectSettings

ALL_TEXT = "*"  # as a column: every field that could hold text
_RESERVED = ("text", "input_ids")
_ALPACA = ("input", "context", "output", "response", "history")
_SIDE_ROLES = ("system", "tools", "chat_template_kwargs")  # taken from the columns of these names
_MOST_LISTED = 30


def needed_columns(schema: pa.Schema, settings: SelectSettings, name: str) -> list[str]:
    """The top-level columns that the settings need, of a table whose types are declared."""
    if settings.query:
        return queries.query_columns(settings.query, schema.names)
    if in_json := [field.name for field in schema if holds_json(field.type)]:
        # Only the rows show the fields inside JSON text, so the choice must wait for them.
        named = {fold(top_name(part)) for spec in named_specs(settings) for part in spec.split(",")}
        named |= {*map(fold, named_specs(settings)), *_ALPACA, *_SIDE_ROLES, "functions", "instruction", "prompt"}
        named |= folded_tops(URL_SPECS) if URL in settings.keep else set()
        is_guessed = (has_text_column(settings) and not settings.column) or ALL_TEXT in settings.column
        texts = [str(path[0]) for path in candidates(leaves_of(schema))] + in_json + ["text"] if is_guessed else []
        return [column for column in schema.names if fold(column) in named or column in texts] or in_json
    choice = choose(leaves_of(schema), settings, name, [*partitions_of(name), *[FILE] * names_file(settings)])
    check_declared_text(schema, choice, name)
    is_guessed = choice.guessed and not match_name(schema.names, "text")  # then the other texts must confirm it
    rivals = [str(path[0]) for path, kind in leaves_of(schema) if kind == pa.string()] if is_guessed else []
    return [column for column in dict.fromkeys(choice.columns + rivals) if column in schema.names]


def named_specs(settings: SelectSettings) -> list[str]:
    return [*settings.column, *settings.example_columns.values(), *typed_specs(settings)]


def typed_specs(settings: SelectSettings) -> list[str]:
    """The columns that the settings name and whose types matter."""
    tested = named_columns(settings.condition) if settings.condition else ()
    return [*(spec for spec in settings.keep if spec != URL), *tested, *filter(None, [settings.label])]


def names_file(settings: SelectSettings) -> bool:
    return FILE in folded_tops(queries.query_names(settings.query) if settings.query else tuple(typed_specs(settings)))


def check_declared_text(schema: pa.Schema, choice: ColumnChoice, name: str) -> None:
    """In a format that declares its types, numbers alone are no text."""
    if len(choice.texts) != 1:
        return
    leaves = leaves_of(schema)
    for path, kind in leaves:
        if names_in(path) == names_in(choice.texts[0]) and not (is_text(kind) or kind == pa.null() or holds_json(kind)):
            raise TokenmillError(f'Column "{spell(path)}" of {name} holds {kind}, not text. {_advice(leaves)}')


def choose(leaves: Sequence[Leaf], settings: SelectSettings, name: str, folders: Collection[str] = ()) -> ColumnChoice:
    """`leaves` are those of all the source's files. `folders` are the columns that their paths hold."""
    names = top_names(leaves)
    everything = [*leaves, *(((key,), WORDLESS) for key in folders if key not in names and fold(key) != "text")]
    kept = tuple(
        (spec, _url_path(leaves, name) if spec == URL else _kept_path(everything, spec, name))
        for spec in dict.fromkeys(settings.keep)
    )
    examples = _example_paths(leaves, everything, settings, name)
    specs = [part for spec in settings.column for part in _unlisted(names, spec)]
    if not has_text_column(settings):
        texts: tuple[FieldPath, ...] = ()
    elif specs == [ALL_TEXT] and ALL_TEXT not in names:
        texts = tuple(candidates(leaves) or _text_paths(leaves)) or (_find_text(leaves, [], name),)
    elif specs:
        texts = tuple(_text_path(leaves, spec, name) for spec in specs)
    else:
        texts = (_find_text(leaves, [path for _, path in (*kept, *examples)], name),)
    tested = []
    for spec in named_columns(settings.condition) if settings.condition else ():
        if found := match_name(top_names(everything), spec):
            tested.append(found)
        elif spec.lower() != "text":  # which otherwise means the document
            raise _no_column(everything, spec, name, " for --where", " In SQL, text goes in 'single quotes'.")
    return ColumnChoice(texts, kept, tuple(dict.fromkeys(tested)), examples, guessed=bool(texts) and not specs)


def candidates(leaves: Sequence[Leaf]) -> list[FieldPath]:
    """The fields that could hold the document."""
    texts = _text_paths(leaves)
    if len({path for path, _ in leaves}) == 1:
        return texts
    return [path for path in texts if not any(map(describes, names_in(path)))]


def typed(name: str) -> str:
    """The name as a shell needs it."""
    return name if re.fullmatch(r"[\w.-]+", name) else json.dumps(name[:60], ensure_ascii=False)


def _text_paths(leaves: Sequence[Leaf]) -> list[FieldPath]:
    """One path for each field with words, even if it is a list in some rows and a string in others."""
    paths: dict[tuple[str, ...], FieldPath] = {}
    for path, kind in leaves:
        if is_text(kind) and kind != WORDLESS:
            paths[names_in(path)] = min(paths.get(names_in(path), path), path, key=len)
    return list(paths.values())


def _unlisted(names: Sequence[str], spec: str) -> list[str]:
    return [spec] if match_name(names, spec) else [part.strip() for part in spec.split(",")]


def _resolve(leaves: Sequence[Leaf], spec: str) -> tuple[tuple[str, ...], list[Leaf]] | None:
    """The field's names, and the leaves at or under it. Lists are entered whether or not `[]` is written."""
    names: tuple[str, ...] = ()
    found = list(leaves)
    for depth, step in enumerate([spec] if match_name(top_names(leaves), spec) else spec.replace("[]", "").split(".")):
        below = [(names_in(leaf[0])[depth], leaf) for leaf in found if len(names_in(leaf[0])) > depth]
        if (match := match_name([name for name, _ in below], step)) is None:
            return None
        names, found = (*names, match), [leaf for name, leaf in below if name == match]
    return names, found


def _text_path(leaves: Sequence[Leaf], spec: str, name: str) -> FieldPath:
    if not (resolved := _resolve(leaves, spec)):
        raise _no_column(leaves, spec, name, "", f" {_advice(leaves, spec)}")
    names, found = resolved
    values = [(path, kind) for path, kind in found if names_in(path) == names and not pa.types.is_nested(kind)]
    if filled := [path for path, kind in values if kind != pa.null()]:
        return filled[0]
    if len(values) == len(found):
        return values[0][0]
    inner = dict.fromkeys(spell(path) for path, _ in found if names_in(path) != names)
    advice = f"Its fields: {listing(inner)}. Name one with --column." if inner else _advice(leaves)
    raise TokenmillError(f'Column "{spec}" of {name} holds records, not text. {advice}{_example_advice(found)}')


def _kept_path(leaves: Sequence[Leaf], spec: str, name: str, option: str = "keep") -> FieldPath:
    if spec in _RESERVED and option == "keep":
        raise TokenmillError(f'Cannot keep "{spec}": the output has a column of that name. Leave it out of --keep.')
    if not (resolved := _resolve(leaves, spec)):
        raise _no_column(
            leaves, spec, name, " to keep" if option == "keep" else f" for --{option}", f" Mend --{option}."
        )
    names, found = resolved
    if option in ("keep", "label") and any(path[: len(names)] != names for path, _ in found):
        raise TokenmillError(f'Cannot keep "{spec}" of {name}: it is inside a list. Keep "{names[0]}" whole.')
    return names


def _url_path(leaves: Sequence[Leaf], name: str) -> FieldPath:
    for names, found in filter(None, (_resolve(leaves, spec) for spec in URL_SPECS)):
        if all(path == names for path, _ in found):
            return names
    raise _no_column(leaves, "url", name, " for --block-domains", " Give its addresses that name with --query.")


def _example_paths(
    leaves: Sequence[Leaf], with_folders: Sequence[Leaf], settings: SelectSettings, name: str
) -> tuple[tuple[str, FieldPath], ...]:
    specs, names = settings.example_columns, top_names(leaves)
    if specs.get("chat") == "alpaca" and not match_name(names, "alpaca"):
        specs["chat"] = "instruction"
    paths = {
        role: _kept_path(with_folders if role == "label" else leaves, spec, name, role) for role, spec in specs.items()
    }
    taken = set(paths.values())
    paths |= {
        role: (own,) for role, own in side_columns(settings, names).items() if role not in paths and (own,) not in taken
    }
    return tuple(paths.items())


def side_columns(settings: SelectSettings, names: Sequence[str]) -> dict[str, str]:
    """The columns that belong to an example without being named, by role. Any row of JSON may be the first with one."""
    if has_text_column(settings):
        return {}
    roles = (*_SIDE_ROLES, *(_ALPACA if fold(settings.chat or "") in ("instruction", "alpaca") else ()))
    columns = {role: match_name(names, role) or (None if settings.query else role) for role in roles}
    if not match_name(names, "tools"):
        columns["tools"] = match_name(names, "functions") or columns["tools"]
    if settings.chosen:
        columns["prompt"] = match_name(names, "prompt")
    return {role: column for role, column in columns.items() if column}


def _find_text(leaves: Sequence[Leaf], taken: Collection[FieldPath], name: str) -> FieldPath:
    names = top_names(leaves)
    if named := match_name(names, "text"):
        own = [leaf for leaf in leaves if leaf[0][0] == named]
        outside_lists = [leaf for leaf in own if leaf[0][1:2] != (None,)]
        if outside_lists == own or any(kind != pa.null() for _, kind in outside_lists):
            return _text_path(outside_lists, named, name)
    if "__key__" in names and "txt" in names:  # WebDataset
        return ("txt",)
    found = candidates(leaves)
    found = [path for path in found if path not in taken] or found
    if len(found) == 1 and None not in found[0]:
        return found[0]
    if len(found) > 1:
        likely = min(reversed(found), key=lambda path: None in path)
        raise several_texts(map(spell, found), spell(likely), name, _example_advice(leaves))
    if found:
        raise TokenmillError(
            f"{name} has text only inside lists. To join each row's list into one document, "
            f"pass --column {typed(spell(found[0]))}.{_example_advice(leaves)}"
        )
    raise _no_column(leaves, "text", name, "", " Name the text with --column.")


def several_texts(fields: Iterable[str], likely: str, name: str, advice: str = "") -> TokenmillError:
    return TokenmillError(
        f"{name} has several columns that could hold the text: {listing(fields)}. "
        f"Choose with --column, like --column {typed(likely)}; repeat it to join several.{advice}"
    )


def _example_advice(leaves: Sequence[Leaf]) -> str:
    """For columns that look like data for fine-tuning."""
    paths, names = {path for path, _ in leaves}, top_names(leaves)
    if {"chosen", "rejected"} <= set(names):
        return " To train on its preferences, pass --chosen chosen --rejected rejected."
    for column in names:
        for speaker, content in (("role", "content"), ("from", "value")):
            if (column, None, speaker) in paths and any(path[:3] == (column, None, content) for path in paths):
                return f" To fine-tune on its chats, pass --chat {typed(column)}."
    if {"instruction", "output"} <= set(names) or {"instruction", "response"} <= set(names):
        return " To fine-tune on it, pass --chat instruction."
    if {"prompt", "completion"} <= set(names):
        return " To fine-tune on it, pass --prompt prompt --completion completion."
    return ""


def _advice(leaves: Sequence[Leaf], spec: str = "") -> str:
    texts = list(map(spell, _text_paths(leaves)))
    likely = difflib.get_close_matches(spec, texts, n=1) or list(map(spell, candidates(leaves))) or texts
    return f"Try --column {typed(likely[0])}." if likely else "It has no column of text."


def _no_column(leaves: Sequence[Leaf], spec: str, name: str, purpose: str, advice: str) -> TokenmillError:
    names = dict.fromkeys(spell(path) if path[0] == top_name(spec) else str(path[0]) for path, _ in leaves)
    return TokenmillError(f'{name} has no column "{spec}"{purpose}. Its columns: {listing(names) or "none"}.{advice}')


def listing(names: Iterable[str]) -> str:
    shown = [name if name and name.isprintable() and len(name) <= 60 else typed(name) for name in names]
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more
