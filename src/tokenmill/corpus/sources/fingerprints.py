"""Content hashes of source files: on all workers for a large file, and cheap for very many small ones."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import xxhash

from tokenmill.core.workspace.files import explain_os_errors, write_atomically
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.store import Workspace
from tokenmill.corpus.formats.inputs import explain_damage
from tokenmill.corpus.formats.small_files import read_ahead, read_small
from tokenmill.units import KB, MB

# A file can change again within one tick of its file system's clock and keep its times.
_SETTLE_NS = 2 * 10**9
_SEGMENT_BYTES = 16 * MB  # part of every key
_BLOCK_BYTES = 256 * KB  # stays in the CPU cache between the read and the hash

Span = tuple[int, int]  # of bytes: start and end


@dataclass(frozen=True)
class Hasher:
    """A hash is remembered until the size, a time or the inode of one of its files changes.

    The run's log gets the hash of each file, for the output's record of its inputs.
    """

    run: Run
    pool: Executor

    def large_file(self, file: SourceFile, spans: Sequence[Span]) -> str:
        """The hash of those bytes of the file that can reach a document."""
        segments = [
            (offset, min(offset + _SEGMENT_BYTES, end))
            for start, end in spans
            for offset in range(start, end, _SEGMENT_BYTES)
        ]
        digests = self._remembered([file], spans, lambda: list(self.pool.map(partial(_hash_span, file), segments)))
        key = make_key(digests)
        if list(spans) != [(0, file.size)]:
            self.run.log.hashes[file] = f"xxh3-columns:{key}"
        else:
            self.run.log.hashes[file] = f"xxh3:{digests[0]}" if len(digests) == 1 else f"xxh3-segments:{key}"
        return key

    def small_files(self, files: Sequence[SourceFile]) -> str:
        """One hash for the files' contents, in order."""
        digests = self._remembered(files, (), partial(_hash_small, files))
        self.run.log.hashes.update({file: f"xxh3:{digest}" for file, digest in zip(files, digests, strict=True)})
        return make_key(digests)

    def _remembered(
        self, files: Sequence[SourceFile], spans: Sequence[Span], compute: Callable[[], list[str]]
    ) -> list[str]:
        workspace, memo = self.run.workspace, _memo(self.run.workspace, files, spans)
        with suppress(OSError, ValueError):
            checksum, *known = memo.read_text().split()
            if not workspace.verify and checksum == make_key(known):
                return known
        workspace.before_hashing(files)
        settled = time.time_ns() - max(_identity(file)[0] for file in files) > _SETTLE_NS
        digests = compute()
        if settled:
            with explain_os_errors(workspace.root, "--workspace"):
                write_atomically(memo, " ".join([make_key(digests), *digests]).encode())
                _memo(workspace, files, ()).touch()
        return digests


def hashed_before(workspace: Workspace, files: Sequence[SourceFile]) -> bool:
    """Whether a run has hashed this large file, or this group of small ones, as they are now."""
    return all(file.hash for file in files) or _memo(workspace, files, ()).exists()


def _memo(workspace: Workspace, files: Sequence[SourceFile], spans: Sequence[Span]) -> Path:
    stats = [_identity(file) for file in files]
    return workspace.root / "hashes" / make_key(stats, spans, "" if files[0].path.is_absolute() else os.getcwd())


def _hash_small(files: Sequence[SourceFile]) -> list[str]:
    return [
        file.hash or xxhash.xxh3_128_hexdigest(content or read_small(file))
        for file, content in zip(files, read_ahead(files), strict=True)
    ]


def _hash_span(file: SourceFile, span: Span) -> str:
    digest = xxhash.xxh3_128()
    left = span[1] - span[0]
    block = memoryview(bytearray(min(left, _BLOCK_BYTES)))
    with explain_damage(file.name), open(file.path, "rb", buffering=0) as stream:
        stream.seek(span[0])
        while size := stream.readinto(block[:left]):
            digest.update(block[:size])
            left -= size
    return digest.hexdigest()


def _identity(file: SourceFile) -> tuple[int, str, int, int, int]:
    if file.hash:
        return 0, file.hash, 0, 0, 0
    assert file.stamp, "a file has a hash or a stamp"
    return file.stamp.changed_ns, str(file.path), file.size, file.stamp.modified_ns, file.stamp.inode
