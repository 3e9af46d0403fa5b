"""Many small files are read in a kernel, and give what they give one by one."""

import gzip
import os

import pytest

from tests.selection.selecting import select, write
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.corpus.formats import small_files
from tokenmill.corpus.formats.small_files import SMALL_FILE_BYTES, read_ahead


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr(small_files, "_MANY_FILES", 2)


@pytest.mark.kernel
@pytest.mark.parametrize("batch_bytes", [1, 10, 10**6])
def test_only_whole_and_unchanged_files_are_read_ahead(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(small_files, "_BATCH_BYTES", batch_bytes)
    cases = {  # the content, the size when it was listed, and whether it is read
        "plain": (b"one\0two", 7, True),
        os.fsdecode(b"caf\xe9 [1]*"): (b"odd name", 8, True),
        "empty": (b"", 0, True),
        "grown": (b"longer now", 3, False),
        "shrunk": (b"ab", 3, False),
        "large": (bytes(SMALL_FILE_BYTES), SMALL_FILE_BYTES, False),
        "last": (b"end", 3, True),
    }
    files = [SourceFile(write(tmp_path / name, content), name, size, 0) for name, (content, size, _) in cases.items()]
    unreadable = [SourceFile(tmp_path / "gone", "gone", 0, 0), SourceFile(tmp_path, "a folder", 0, 0)]
    descriptors = os.listdir("/dev/fd")
    assert [*read_ahead(unreadable + files)] == [None, None, *(c if read else None for c, _, read in cases.values())]
    assert os.listdir("/dev/fd") == descriptors


def test_files_of_every_kind_give_their_documents(tmp_path):
    kinds = [
        ("txt", lambda text: text),
        ("txt", lambda text: text.encode("utf-16")),
        ("txt.gz", lambda text: gzip.compress(text.encode())),
        ("jsonl", lambda text: f'{{"text": "{text}"}}'),
        ("csv", lambda text: f"id,text\n1,{text}\n"),
    ]
    texts = [f"café {number}" for number in range(60)]
    paths = [write(tmp_path / f"{n}.{kinds[n % 5][0]}", kinds[n % 5][1](text)) for n, text in enumerate(texts)]
    selected = select(*paths, workers=2)
    assert selected.texts() == texts
    assert any(" more" in label for label in selected.redone)
