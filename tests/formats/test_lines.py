"""A long row is searched for its end piece by piece. That must find the ends that a search of the whole finds."""

import io
from functools import partial
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.corpus.formats import csv_files, json_values, text
from tokenmill.corpus.formats.csv_dialect import Syntax
from tokenmill.corpus.formats.inputs import Input
from tokenmill.corpus.formats.line_search import count_line_ends, find_line_ends
from tokenmill.corpus.formats.lines import blocks, count_lines, last_byte, last_line_end, line_ends
from tokenmill.settings import SelectSettings


def json_search(is_array):
    scanner = json_values._Scanner(is_array)
    scanner.depth = int(is_array)
    return scanner.boundary, json_values._shortened


def csv_search(padded):
    rows = csv_files._Rows(Syntax(",", padded=padded))
    return rows.boundary, rows.shortened


SEARCHES = {
    "lines": ("aaa\r\n", (last_line_end, last_byte)),
    "paragraphs": ("aa \t\r\n", (text._last_paragraph_end, text._shortened_paragraph)),
    "array": ('a"\\,{}[', json_search(True)),
    "objects": ('a"\\,{}[', json_search(False)),
    "csv": ('a"", \r\n', csv_search(False)),
    "padded csv": ('a"", \r\n', csv_search(True)),
}


@pytest.mark.parametrize("kind", SEARCHES)
@settings(max_examples=250)
@given(data=st.data(), size=st.integers(1, 4))
def test_shortening_moves_no_end(kind, data, size):
    alphabet, (boundary, shorten) = SEARCHES[kind]
    content = "".join(data.draw(st.lists(st.sampled_from(alphabet), min_size=8, max_size=30))).encode()

    def ends(shorten):
        input = Input("a", partial(io.BytesIO, content), SelectSettings())
        return list(accumulate(map(len, blocks(input, boundary, size=size, shorten=shorten))))

    assert ends(shorten) == ends(lambda start: start)


@pytest.mark.kernel
@given(st.lists(st.sampled_from([b"\n", b"\r", b"\x0b", b"a", b"\x8a" * 30]), min_size=1).map(b"".join))
def test_lines_end_where_python_ends_them(data):
    lines = data.splitlines(keepends=True)
    assert find_line_ends(data).tolist() == line_ends(data).tolist() == list(accumulate(map(len, lines)))
    assert count_line_ends(data) == count_lines(data) == sum(line.endswith((b"\n", b"\r")) for line in lines)
