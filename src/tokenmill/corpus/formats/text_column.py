"""Checks that the text is where it is looked for: that no other column has more of it, and that each file has it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tokenmill.corpus.formats.column_choice import ColumnChoice, FileColumns
from tokenmill.corpus.formats.column_names import describes, fold, match_name, text_specs, top_name
from tokenmill.corpus.formats.columns import candidates, listing, several_texts, typed
from tokenmill.corpus.formats.json_types import storable
from tokenmill.corpus.formats.schemas import FieldPath, names_in, spell
from tokenmill.errors import TokenmillError
from tokenmill.settings import SelectSettings

# Fewer words are a name, a label or a date.
_LEAST_WORDS = 4
_LEAST_REPEATED_WORDS = 12
_COUNTED_CHARACTERS = 2000  # of each value
_MOST_DEPTH = 8
_JSON = re.compile(r'[\[{]+\s*["\']')


def with_words(columns: FileColumns, settings: SelectSettings, first_rows: Callable[[], Iterable[Any]]) -> FileColumns:
    """Words are counted only where the text may be guessed from the columns' names, passing some over."""
    is_guessed = not text_specs(settings) and not match_name(columns.names, "text")
    if is_guessed and any(describes(name) for path, _ in columns.leaves for name in names_in(path)):
        columns.words = _count_words(first_rows())
    return columns


def _count_words(rows: Iterable[Any]) -> dict[str, int]:
    """For each field, about how many words the rows hold. Where its name says that it is no text, only in sentences."""
    counts: Counter[str] = Counter()
    for (path, text), copies in Counter(found for row in rows for found in _strings(row, ())).items():
        words = sum(any(map(str.isalpha, word)) for word in text.split())
        words = max(words, (len(text.encode(errors="replace")) - len(text)) // 4)  # in scripts without spaces
        is_sentence = words >= (_LEAST_WORDS if copies == 1 else _LEAST_REPEATED_WORDS) and not _JSON.match(text)
        if is_sentence or not any(map(describes, names_in(path))):
            counts[storable(spell(path))] += words * copies
    return dict(counts)


def _strings(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(value, str):
        yield path, value[:_COUNTED_CHARACTERS]
    elif isinstance(value, dict | list) and len(path) < _MOST_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
            yield from _strings(item, (*path, key))


def check_guess(words: Mapping[str, int], choice: ColumnChoice, name: str) -> None:
    """A column that was passed over for its name, like `source`, may be the text all the same."""
    guess = spell(choice.texts[0])
    taken = {fold(str(path[0])) for _, path in (*choice.kept, *choice.examples)}
    own = sum(count for field, count in words.items() if fold(field) == fold(guess))
    for field, count in sorted(words.items(), key=lambda item: -item[1]):
        if fold(field) != fold(guess) and fold(top_name(field)) not in taken and 2 * count > own:
            raise several_texts([field, guess], field if count > own else guess, name)


def has_any(columns: FileColumns, fields: Sequence[FieldPath]) -> bool:
    own = {tuple(map(fold, names_in(path))) for path, _ in columns.leaves}
    wanted = {tuple(map(fold, names_in(path))) for path in fields}
    return any(path[: len(field)] == field[: len(path)] for path in own for field in wanted)


def check_file(
    columns: FileColumns, fields: Sequence[FieldPath], known: Collection[str], name: str, is_example: bool
) -> None:
    """Refuse a file that has none of `fields`. `known` are the folded columns of the files that have one."""
    if has_any(columns, fields):
        return
    others = [path for path in candidates(list(columns.leaves)) if None not in path and not describes(str(path[-1]))]
    if not (columns.bare or others) and all(fold(own) in known for own in columns.names):
        return  # its rows are like the others, and have no text under any name
    wanted = spell(fields[0])
    remedy = "Leave it out with a glob, or make it a source of its own."
    if others and not is_example:
        both = f"--column {typed(wanted)} --column {typed(spell(others[-1]))}"
        remedy = f"If its text has another name, give both, like {both}. Otherwise leave it out with a glob."
    own = "It is plain text" if columns.bare else f"Its columns: {listing(columns.names)}"
    raise TokenmillError(f'{name} has no values in a column "{wanted}", so all its rows would be lost. {own}. {remedy}')


def without(columns: FileColumns, fields: Sequence[FieldPath]) -> FileColumns:
    others = (leaf for leaf in columns.leaves if not has_any(FileColumns({leaf: None}), fields))
    return replace(columns, leaves=dict.fromkeys(others))


def without_nulls(columns: FileColumns) -> FileColumns:
    """A column without any value is as good as missing."""
    return replace(columns, leaves={leaf: None for leaf in columns.leaves if leaf[1] != pa.null()})
