"""Reading small files whole.

Each system call from Python hands the interpreter to another thread, which costs more than the call does: two workers
were slower than one. So many files are read in one kernel. On two threads, a cached file of 0.5 to 4 kB then takes
2 µs, where plain Python takes 11 µs.
"""

import os
from collections.abc import Iterator, Sequence

import numpy as np

from tokenmill.core.kernels.jit import External, kernel
from tokenmill.core.kernels.strings import offsets_of_lengths
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.corpus.formats.inputs import explain_damage
from tokenmill.units import MB

SMALL_FILE_BYTES = 1 * MB
_MANY_FILES = 200  # fewer do not repay loading the kernel
_BATCH_BYTES = 1 * MB
_READ_ONLY = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)

_open = External("open", "intc", "uintp", "intc")
_read = External("read", "intp", "intc", "uintp", "intp")
_close = External("close", "intc", "intc")


def read_small(file: SourceFile) -> bytes:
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


def read_ahead(files: Sequence[SourceFile]) -> Iterator[bytes | None]:
    """For each file its content, or None: for one that is large, unreadable or changed, and for all of a few."""
    if len(files) < _MANY_FILES or os.name != "posix":
        yield from [None] * len(files)
        return
    # A byte more shows a file that has grown.
    rooms = np.array([file.size + 1 if file.size < SMALL_FILE_BYTES else 0 for file in files], np.int64)
    cuts = np.flatnonzero(np.diff(np.cumsum(rooms) // _BATCH_BYTES)) + 1
    for first, stop in zip([0, *cuts], [*cuts, len(files)], strict=True):
        paths = [os.fsencode(file.path) + b"\0" for file in files[first:stop]]
        names, name_offsets = np.frombuffer(b"".join(paths), np.uint8), offsets_of_lengths(np.array([*map(len, paths)]))
        offsets = offsets_of_lengths(rooms[first:stop])
        data, is_read = np.empty(offsets[-1], np.uint8), np.zeros(len(paths), np.bool_)
        _read_files(names.ctypes.data, name_offsets, data.ctypes.data, offsets, is_read)
        content, ends = data.tobytes(), offsets.tolist()
        for position, succeeded in enumerate(is_read.tolist()):
            yield content[ends[position] : ends[position + 1] - 1] if succeeded else None


@kernel
def _read_files(names: int, name_offsets: np.ndarray, data: int, offsets: np.ndarray, is_read: np.ndarray) -> None:
    """`names` and `data` are addresses."""
    for file in range(len(is_read)):
        room = offsets[file + 1] - offsets[file]
        descriptor = _open(names + name_offsets[file], _READ_ONLY) if room else -1
        if descriptor >= 0:
            is_read[file] = _read(descriptor, data + offsets[file], room) == room - 1
            _close(descriptor)
