"""One schema for each source: which columns it has, which of them are read, and in what types."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import pyarrow as pa

from tokenmill.corpus.formats import schemas, web_pages
from tokenmill.corpus.formats.class_labels import agreed_classes, classes_in
from tokenmill.corpus.formats.column_choice import ColumnChoice, FileColumns, FileLayout, Survey, top_names
from tokenmill.corpus.formats.column_names import (
    FILE,
    URL,
    fold,
    folded_tops,
    has_text_column,
    match_name,
    partitions_of,
)
from tokenmill.corpus.formats.columns import ALL_TEXT, candidates, check_declared_text, choose, names_file, typed_specs
from tokenmill.corpus.formats.csv_files import narrowest_type
from tokenmill.corpus.formats.example_types import exact_type
from tokenmill.corpus.formats.file_types import PAGES
from tokenmill.corpus.formats.json_types import MARKED, MAX_FIELDS, MAX_NESTING, TOO_DEEP
from tokenmill.corpus.formats.schemas import FieldPath, Leaf, names_in, spell, widen
from tokenmill.corpus.formats.text_column import check_file, check_guess, has_any, without_nulls
from tokenmill.corpus.selection.file_ranges import FileGroup
from tokenmill.corpus.selection.scanning import Scan
from tokenmill.corpus.sql import queries
from tokenmill.errors import TokenmillError
from tokenmill.units import MB

_SEARCHED_BYTES = 64 * MB  # files are searched to their ends for a missing column until this much has been read
_BARE_TEXT: Leaf = (("text",), pa.string())


@dataclass(frozen=True)
class SourceSchema:
    layout: FileLayout  # what is read from the files
    choice: ColumnChoice  # of the query's result if there is a query, or else the layout's
    label_names: tuple[str, ...] = ()  # of a label that is a ClassLabel
    class_names: tuple[tuple[str, tuple[str, ...]], ...] = ()  # of the kept columns that are
    kinds: frozenset[str] = frozenset()  # of its files
    required: tuple[FieldPath, ...] = ()  # a file that has none of these fields gives nothing
    known: frozenset[str] = frozenset()  # the folded columns of the files that have one

    def check_file(self, columns: FileColumns, name: str) -> None:
        """Plain text has only its text, whatever `column` says."""
        is_own_text = columns.bare and (self.layout.choice.texts or ("text",) in self.required)
        if self.required and not is_own_text:
            check_file(columns, self.required, self.known, name, not self.layout.choice.texts)


class SourceColumns:
    """What the files of one source have shown so far."""

    def __init__(self, groups: Sequence[FileGroup], looks: Sequence[Scan], name: str) -> None:
        self.groups, self.name, self.settings = groups, name, groups[0].settings
        row_keys = {
            key for look in looks for entry in look.entries if entry.leaves_as_row is None for key in entry.keys
        }
        self._row_keys = [
            frozenset(key for entry in look.entries if entry.leaves_as_row for key in entry.keys if key in row_keys)
            for look in looks
        ]
        self._looks = [_with_rows(look, keys) for look, keys in zip(looks, self._row_keys, strict=True)]
        self._surveys: dict[int, list[Scan]] = {}
        self._has_file_column: bool | None = None  # remembered, since it is asked for each group
        self._spellings = _spellings([entry.names for look in self._looks for entry in look.entries])
        self._folders = [_folder_values(group) for group in groups]
        self._kinds = frozenset(entry.kind for look in looks for entry in look.entries)
        if not self._kinds.isdisjoint(PAGES):
            web_pages.check_extra(name)

    def surveys_needed(self) -> dict[int, Survey]:
        """The groups whose later rows could change the schema, and what to find out from them.

        If a column is missing so far, only the first groups are searched. Ask again once their surveys are added.
        """
        settings = self.settings
        typed = folded_tops(queries.query_names(settings.query) if settings.query else tuple(typed_specs(settings)))
        searched = 0.0  # the bytes in which to look for more columns
        failed = False
        try:
            choice = self._choose()
        except TokenmillError:
            searched, failed = 0 if self._surveys else _SEARCHED_BYTES, True
        else:
            if settings.query:
                if self._takes_all(choice):
                    typed, searched = frozenset([ALL_TEXT]), float("inf")
            elif ALL_TEXT in settings.column or (
                choice.guessed and fold(str(choice.plain_text)) not in ("text", "txt")
            ):
                searched = float("inf")
            if not settings.query and self._is_plain_string(choice):
                typed -= {fold(str(choice.plain_text))}
        needed = {}
        for index, (group, look) in enumerate(zip(self.groups, self._looks, strict=True)):
            if not look.complete and index not in self._surveys and (searched > 0 or (typed and not failed)):
                needed[index] = Survey(typed, searched > 0, self._row_keys[index])
                searched -= group.size
        return needed

    def add_survey(self, index: int, scans: list[Scan]) -> None:
        self._surveys[index], self._has_file_column = scans, None

    def settle(self) -> SourceSchema:
        schema = self._schema()
        required = self._required(schema)
        having = (entry for _, _, entry in self._entries() if has_any(entry, required))
        known = frozenset(fold(name) for entry in having for name in entry.names)
        schema = replace(schema, kinds=self._kinds, required=required, known=known)
        words: Counter[str] = Counter()
        for look, group in zip(self._looks, self.groups, strict=True):
            for entry, (position, member) in zip(look.entries, look.places, strict=True):
                words.update(entry.words)
                # Reading finds the other files that lack the text, but only after the work on some.
                if (entry.leaves or entry.bare) and (entry.complete or entry.header_line):
                    schema.check_file(
                        without_nulls(entry) if entry.declared else entry, group.files[position].name + member
                    )
        if schema.choice.guessed and fold(spell(schema.choice.texts[0])) not in ("text", "txt"):
            check_guess(words, schema.choice, self.name)
        return schema

    def _required(self, schema: SourceSchema) -> tuple[FieldPath, ...]:
        examples = dict(schema.choice.examples)
        main = schema.choice.texts or (
            next(examples[role] for role in ("chat", "chosen", "prompt") if role in examples),
        )
        if not self.settings.query:
            return main
        read = {(name,) for name in schema.layout.choice.tested}
        if self._takes_all(schema.layout.choice):
            return tuple(path for path in main if path[:1] in read)
        return tuple(dict.fromkeys(path[:1] for path in (*candidates(self._leaves()), ("text",)) if path[:1] in read))

    def _takes_all(self, choice: ColumnChoice) -> bool:
        """As with `select *`."""
        return "" in queries.query_columns(str(self.settings.query), [*choice.tested, "?", ""])

    def _schema(self) -> SourceSchema:
        self._spellings = _spellings([entry.names for _, _, entry in self._entries()])
        if not any(entry.leaves or entry.bare for _, _, entry in self._entries()):
            if self.settings.query:
                raise TokenmillError(f"{self.name} has no rows with columns for the query. Name files that hold text.")
            return SourceSchema(FileLayout(ColumnChoice((("text",),))), ColumnChoice((("text",),)))
        self._check_headers()
        choice = self._choose()
        names = dict.fromkeys(str(path[0]) for path in choice.typed_paths)
        kinds = schemas.only(pa.struct({name: self._type_of(name, choice) for name in names}), choice.typed_paths)
        layout = FileLayout(choice, pa.schema(list(kinds)))
        fields = [path for path, _ in schemas.leaves(kinds)]
        for path in choice.typed_paths:
            if not any(field[: len(path)] == path for field in fields):
                raise TokenmillError(
                    f'Cannot keep "{spell(path)}": in some files of {self.name}, "{path[0]}" holds no records. '
                    f'Give it one type in all files, or keep "{path[0]}" whole.'
                )
        if self.settings.query:
            others = dict.fromkeys(self._names(), pa.null())
            whole = pa.schema(others | {field.name: field.type for field in layout.schema})
            result = queries.query_schema(self.settings.query, whole, self.name)
            choice = choose(schemas.leaves_of(result), self.settings, "the query's result")
            check_declared_text(result, choice, "the query's result")
            return SourceSchema(layout, choice)
        for _, file, entry in self._entries():
            if entry.declared:
                check_declared_text(entry.declared, choice, file)
        label = dict(choice.examples).get("label", ())
        classes = [(title, self._class_names(path)) for title, path in choice.kept]
        return SourceSchema(layout, choice, self._class_names(label), tuple(pair for pair in classes if pair[1]))

    def layout_for(self, index: int, schema: SourceSchema) -> tuple[FileLayout, tuple[str, ...]]:
        """How to read one group, and the columns that come from its paths."""
        layout, entries = schema.layout, self._group_entries(index)
        own = dict.fromkeys(name for entry in entries for name in entry.names)
        keys = {
            column: tuple(name for name in own if self._spellings.get(name, name) == column)
            for column in layout.choice.columns
        }
        spellings = tuple((column, found) for column, found in keys.items() if found and found != (column,))
        partitions = tuple(
            name for name in layout.schema.names if self._is_path(name) or self._partition_values(index, name)
        )
        extractor = web_pages.extractor_version() if any(entry.kind in PAGES for entry in entries) else ""
        return replace(layout, spellings=spellings, row_keys=self._row_keys[index], extractor=extractor), partitions

    def notices(self, schema: SourceSchema) -> Iterator[str]:
        choice = schema.choice
        if choice.guessed and fold(spell(choice.texts[0])) != "text" and len(self._leaves()) > 1:
            yield (
                f'{self.name} has no column "text", so "{spell(choice.texts[0])}" was taken as the text. '
                "If that is wrong, name the text with --column."
            )

    def _group_entries(self, index: int) -> list[FileColumns]:
        return [entry for scan in (self._looks[index], *self._surveys.get(index, ())) for entry in scan.entries]

    def _entries(self) -> Iterator[tuple[int, str, FileColumns]]:
        """Each with its group and the name of its first file."""
        for index, group in enumerate(self.groups):
            for scan in (self._looks[index], *self._surveys.get(index, ())):
                for entry, (position, member) in zip(scan.entries, scan.places, strict=True):
                    yield index, group.files[position].name + member, entry

    def _leaves(self) -> list[Leaf]:
        leaves = dict.fromkeys(leaf for _, _, entry in self._entries() for leaf in entry.leaves)
        return [((self._spellings.get(str(path[0]), path[0]), *path[1:]), kind) for path, kind in leaves]

    def _partition_names(self) -> list[str]:
        scans = [*self._looks, *(scan for scans in self._surveys.values() for scan in scans)]
        return list(dict.fromkeys(key for found in (*self._folders, *(s.partitions for s in scans)) for key in found))

    def _folder_names(self) -> list[str]:
        return self._partition_names() + [FILE] * self._is_path(FILE)

    def _is_path(self, name: str) -> bool:
        """Whether the column stands for each file's path, because the source has none of that name."""
        if name != FILE or not names_file(self.settings):
            return False
        if self._has_file_column is None:
            self._has_file_column = FILE in map(fold, (*top_names(self._leaves()), *self._partition_names()))
        return not self._has_file_column

    def _names(self) -> list[str]:
        bare = ["text"] if any(entry.bare for _, _, entry in self._entries()) else []
        return list(dict.fromkeys([*top_names(self._leaves()), *bare, *self._folder_names()]))

    def _choose(self) -> ColumnChoice:
        settings, leaves = self.settings, self._leaves()
        if settings.query:
            return ColumnChoice(tested=tuple(queries.query_columns(settings.query, self._names())))
        if leaves:
            return choose(leaves, settings, self.name, self._folder_names())
        # Only plain text was seen. `column` is for the job's other sources, or for members of an archive further on.
        choice = choose([_BARE_TEXT], settings.model_copy(update={"column": []}), self.name, self._folder_names())
        if settings.column and not all(look.complete for look in self._looks):
            named = [part.strip().replace("[]", "") for spec in settings.column for part in spec.split(",")]
            return replace(choice, texts=tuple(tuple(spec.split(".")) for spec in named), guessed=False)
        return choice

    def _is_plain_string(self, choice: ColumnChoice) -> bool:
        """Whether the text is one column without lists. If it is also kept or tested, it is a string there too."""
        own = [(path, kind) for path, kind in self._leaves() if path[0] == choice.plain_text]
        return bool(choice.plain_text) and all(len(path) == 1 for path, _ in own)

    def _type_of(self, name: str, choice: ColumnChoice) -> pa.DataType:
        if (name == choice.plain_text and self._is_plain_string(choice)) or self._is_path(name):
            return pa.string()
        if (url := dict(choice.kept).get(URL)) and [path for path in choice.typed_paths if path[0] == name] == [url]:
            return schemas.type_of([(url[1:], pa.string())])  # so it needs no survey
        kinds, in_json, leaves = [], [], []
        for index, look in enumerate(self._looks):
            for entry in (entry for scan in self._surveys.get(index, [look]) for entry in scan.entries):
                own = next((own for own in entry.names if self._spellings.get(own, own) == name), None)
                declared = entry.declared.types[entry.declared.names.index(own)] if entry.declared and own else None
                if entry.bare and name == "text":
                    kinds.append(pa.string())
                elif declared and not schemas.holds_json(declared):
                    kinds.append(schemas.plain(declared))
                elif own is not None:
                    leaves += [(path[1:], kind) for path, kind in entry.leaves if path[0] == own]
                    in_json.append(declared)
            if values := self._partition_values(index, name):
                kinds.append(schemas.plain(narrowest_type(pa.array(values))))
        # Only the chosen fields count. A JSON row that has something else in place of their object is malformed.
        chosen = [path[1:] for path in choice.typed_paths if path[0] == name]
        leaves = [leaf for leaf in dict.fromkeys(leaves) if any(leaf[0][: len(path)] == path for path in chosen)]
        _check_limits(leaves, name, self.name)
        is_only_kept = name not in choice.tested and not any(chosen)
        if is_only_kept and not kinds and len(set(in_json)) == 1 and in_json[0]:
            return in_json[0]  # it stays JSON text, as `datasets` wrote it
        if not (has_text_column(self.settings) or kinds) and (self.settings.query or name in dict(choice.kept)):
            return exact_type(
                leaves, "tools" if name == self.settings.tools else name, MARKED if self.settings.query else pa.json_()
            )
        return _storable(reduce(widen, kinds, schemas.type_of(leaves)))

    def _partition_values(self, index: int, name: str) -> list[str]:
        """What the group's folder names hold for a column that at least one of its files lacks."""
        entries = [entry for entry in self._looks[index].entries if entry.leaves or entry.bare]
        if fold(name) == "text" or all(match_name(entry.names, name) for entry in entries):
            return []
        scans = (self._looks[index], *self._surveys.get(index, ()))
        return [
            value for found in (self._folders[index], *(s.partitions for s in scans)) for value in found.get(name, ())
        ]

    def _class_names(self, path: tuple[str | None, ...]) -> tuple[str, ...]:
        """Of a ClassLabel."""
        found: dict[tuple[str, ...], str] = {}
        for _, file, entry in self._entries() if path else ():
            if entry.declared and (names := classes_in(entry.declared, names_in(path))) is not None:
                found.setdefault(names, file)
        return agreed_classes(found, spell(path))

    def _check_headers(self) -> None:
        """A CSV file without a header would lose its first row."""
        settings = self.settings
        if settings.column or settings.query or not has_text_column(settings):
            return
        for _, file, entry in self._entries():
            if not entry.header_line or match_name(entry.names, "text"):
                continue
            for (name,) in candidates(list(entry.leaves))[:1]:
                assert name is not None
                if len(name.split()) > 3 or name.endswith((".", "!")) or any(map(str.isdigit, entry.names)):
                    raise TokenmillError(
                        f"{file} seems to have no header: line {entry.header_line} looks like a row. Name its columns "
                        "with --column-names, or pass --format text --document line. If that line is the header, pass "
                        f"--column {name[:60]!r}."
                    )


def _with_rows(look: Scan, row_keys: frozenset[str]) -> Scan:
    """The look, with the objects that only seemed to be tables taken as rows."""
    entries = [
        FileColumns(entry.leaves_as_row) if entry.leaves_as_row and not row_keys.isdisjoint(entry.keys) else entry
        for entry in look.entries
    ]
    return replace(look, entries=entries, complete=look.complete and not row_keys)


def _spellings(files: Sequence[list[str]]) -> dict[str, str]:
    """For each column name, the first spelling of it. "Text" is "text", unless one file has both."""
    ambiguous = set()
    for names in files:
        first: dict[str, str] = {}
        ambiguous |= {fold(name) for name in names if first.setdefault(fold(name), name) != name}
    first = {"text": "text"} if any("text" in names for names in files) else {}
    return {
        name: first.setdefault(fold(name), name) for names in files for name in names if fold(name) not in ambiguous
    }


def _folder_values(group: FileGroup) -> dict[str, list[str]]:
    values: dict[str, set[str]] = {}
    for file in group.files:
        for key, value in partitions_of(file.name).items():
            values.setdefault(key, set()).add(value)
    return {key: sorted(found) for key, found in values.items()}


def _check_limits(leaves: Sequence[Leaf], column: str, source: str) -> None:
    if any(kind == TOO_DEEP for _, kind in leaves):
        problem = f"is nested over {MAX_NESTING} levels deep"
    elif len(leaves) > MAX_FIELDS // 2:
        problem = f"has over {MAX_FIELDS // 2:,} different keys"
    else:
        return
    raise TokenmillError(f'Column "{column}" of {source} {problem}, the limit. Flatten it, or leave it out.')


def _storable(kind: pa.DataType) -> pa.DataType:
    """Parquet cannot store an object that has no fields, so that becomes the text "{}"."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_storable(field.type)) for field in kind]) if kind.num_fields else pa.string()
    is_changed = schemas.is_list(kind) and _storable(kind.value_type) != kind.value_type
    return pa.list_(_storable(kind.value_type)) if is_changed else kind
