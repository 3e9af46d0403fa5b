"""Content hashes of source files, cheap also for very many small ones."""

import os
import time
from collections.abc import Sequence

import xxhash

from tokenmill.corpus.readers.inputs import explain_damage
from tokenmill.corpus.records import SourceFile
from tokenmill.workspace.files import explain_os_errors, write_atomically
from tokenmill.workspace.keys import make_key
from tokenmill.workspace.store import Workspace

# A file can change again within one tick of its file system's clock and keep its times.
_SETTLE_NS = 2 * 10**9


def hash_files(workspace: Workspace, files: Sequence[SourceFile]) -> str:
    """One hash for the files' contents, in order. A group of files shares one memo."""
    if len(files) == 1:
        return files[0].hash or workspace.content_hash(files[0].path)
    stats = [_identity(file) for file in files]
    identity = make_key(os.getcwd(), stats)
    memo = workspace.root / "hashes" / identity
    if not workspace.verify and memo.exists() and len(known := memo.read_text()) == len(identity):
        return known
    settled = time.time_ns() - max(changed for changed, *_ in stats) > _SETTLE_NS
    digest = make_key([file.hash or xxhash.xxh3_128_hexdigest(read_small(file)) for file in files])
    if settled:
        with explain_os_errors(workspace.root, "--workspace"):
            write_atomically(memo, digest.encode())
    return digest


def read_small(file: SourceFile) -> bytes:
    """With as few system calls as can be: each hands the interpreter to another thread."""
    try:
        descriptor = os.open(file.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            content = os.read(descriptor, file.size + 1)
            while len(content) != file.size and (more := os.read(descriptor, 1 << 20)):
                content += more
            return content
        finally:
            os.close(descriptor)
    except OSError:
        with explain_damage(file.name):
            raise


def _identity(file: SourceFile) -> tuple[int, str, int, int, int]:
    if file.hash:
        return 0, file.hash, 0, 0, 0
    try:
        stat = os.stat(file.path)
    except OSError:
        with explain_damage(file.name):
            raise
    return stat.st_ctime_ns, str(file.path), stat.st_size, stat.st_mtime_ns, stat.st_ino
