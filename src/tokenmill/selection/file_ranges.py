"""A piece is a source file or a range of one. This opens pieces, and finds the reader for what they hold."""

import codecs
import io
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenmill.formats import columnar, csv_files, json_files, text
from tokenmill.formats.decoding import as_utf8
from tokenmill.formats.file_types import ARCHIVES, COLUMNAR, Format, format_of, signature
from tokenmill.formats.inputs import Input, Layout, Observer, identify
from tokenmill.formats.small_files import SMALL_FILE_BYTES, read_small
from tokenmill.formats.strings import is_utf8
from tokenmill.job import SelectSettings
from tokenmill.workspace.inputs import SourceFile

# Each has `layout_of` and `chunks`. Those that can be cut by bytes have `next_row`, and
# those whose files declare no types have `survey` and `with_types`.
READERS: dict[str, Any] = {
    "parquet": columnar,
    "arrow": columnar,
    "json": json_files,
    "csv": csv_files,
    "tsv": csv_files,
    "text": text,
}
_TEXT = Format("text")


@dataclass(frozen=True, slots=True)
class FileRange:
    file: SourceFile
    start: int = 0
    end: int | None = None
    layout: Layout | None = None  # settled once for all the ranges of a file


def open_piece(
    piece: FileRange, settings: SelectSettings, observer: Observer, position: int = 0, content: bytes | None = None
) -> Input:
    """`content` is the file's, if that has been read ahead."""
    file = piece.file
    input = Input(file.name, partial(open, file.path, "rb"), settings, observer, path=file.path, piece=position)
    format = format_of(file.path.name, settings.format)
    if file.size < SMALL_FILE_BYTES:
        input.content = content or read_small(file)
        input.open = partial(io.BytesIO, input.content)
    input = identify(input, format)
    input.start, input.end = piece.start, piece.end
    return input


def plain_text(piece: FileRange, settings: SelectSettings, content: bytes | None) -> bytes | None:
    """The content of a small text file in which there is nothing to decompress, decode or report."""
    file = piece.file
    if file.size >= SMALL_FILE_BYTES or settings.encoding or format_of(file.path.name, settings.format) != _TEXT:
        return None
    content = content or read_small(file)
    is_plain = content and 0 not in content and not content.startswith(codecs.BOM_UTF8) and not signature(content)
    return content if is_plain and is_utf8(content) else None


def decoded(input: Input) -> Input:
    return input if input.kind in COLUMNAR or input.kind in ARCHIVES else as_utf8(input)


def needs_survey(input: Input, layout: Layout) -> bool:
    return bool(layout.choice.typed) and hasattr(READERS[input.kind], "survey")
