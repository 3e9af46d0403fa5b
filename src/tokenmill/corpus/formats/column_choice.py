"""What passes between the readers and selection: the columns that a file has, and those to read from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from tokenmill.corpus.formats.schemas import FieldPath, Leaf

# The type of a CSV column that is text and holds no words, such as dates. It is never guessed to be the document.
WORDLESS = pa.large_string()


@dataclass
class FileColumns:
    """What a reader saw of a file's columns. In JSON, one field can have several shapes, and then several leaves."""

    leaves: dict[Leaf, None] = field(default_factory=dict)  # a set that keeps its order
    declared: pa.Schema | None = None  # of Parquet and Arrow
    complete: bool = True  # False if more rows could show more columns or wider types
    bare: bool = False  # the file has texts and no columns: it is plain text, or JSON strings
    header_line: int = 0  # of CSV
    kind: str = ""  # of the file; empty for the members of an archive that were not seen
    words: dict[str, int] = field(default_factory=dict)  # in the first rows, by field, if the text may be guessed
    # A JSON file that is a single object may be one row or a whole table. If it seems to be a table, `leaves` are the
    # table's, `leaves_as_row` the object's, and `keys` hold the table. If it is clearly one row, `keys` are its keys
    # with lists or objects, which show that the same keys hold no table in the source's other files either.
    keys: tuple[str, ...] = ()
    leaves_as_row: dict[Leaf, None] | None = None

    @property
    def names(self) -> list[str]:
        return top_names(self.leaves)


@dataclass(frozen=True)
class Survey:
    """What to find out from all the rows of a file."""

    typed: frozenset[str] = frozenset()  # the folded names of the columns whose types are needed; "*" is all
    all_columns: bool = False
    row_keys: frozenset[str] = frozenset()  # as in `FileLayout`

    def needs_type(self, name: str) -> bool:
        return "*" in self.typed or name.strip().casefold() in self.typed


@dataclass(frozen=True)
class ColumnChoice:
    """The columns that a source's settings mean."""

    texts: tuple[FieldPath, ...] = ()  # joined into the document
    kept: tuple[tuple[str, FieldPath], ...] = ()  # by the name that each gets
    tested: tuple[str, ...] = ()  # the top-level columns that a condition or a query names
    examples: tuple[tuple[str, FieldPath], ...] = ()  # by role. The role "text" is in `texts`.
    guessed: bool = False  # nobody named the text column, so a list in it is not joined

    @property
    def paths(self) -> list[FieldPath]:
        return [*self.texts, *(path for _, path in (*self.kept, *self.examples)), *((name,) for name in self.tested)]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(str(path[0]) for path in self.paths))

    @property
    def typed_paths(self) -> list[FieldPath]:
        """The fields that need one type in all the source's files. A text is read as text, whatever it looks like."""
        labels = [path for role, path in self.examples if role == "label"]
        return [*(path for _, path in self.kept), *((name,) for name in self.tested), *labels]

    @property
    def plain_text(self) -> str | None:
        """The text column, if the document is just that."""
        return self.texts[0][0] if len(self.texts) == 1 and len(self.texts[0]) == 1 else None


@dataclass(frozen=True)
class FileLayout:
    """What to read from each file of a source. A column that a file lacks is null there."""

    choice: ColumnChoice
    schema: pa.Schema = pa.schema([])  # of the columns in `choice.typed_paths`
    spellings: tuple[tuple[str, tuple[str, ...]], ...] = ()  # JSON keys that mean a column, as "Text" for "text"
    row_keys: frozenset[str] = frozenset()  # a JSON object with one of these keys is a row, never a table
    extractor: str = ""  # the version of the library that finds the text of pages, if there are any


def top_names(leaves: Iterable[Leaf]) -> list[str]:
    return list(dict.fromkeys(str(path[0]) for path, _ in leaves))
