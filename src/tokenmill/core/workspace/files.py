"""Writing files so that nobody sees half of one, and saying why a write failed."""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenmill.errors import TokenmillError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# DuckDB and Arrow put the system's words in their own exceptions, and NumPy says only that a write fell short.
_FULL_IN_WORDS = re.compile("|".join([*map(os.strerror, _FULL), r"^\d+ requested and \d+ written"]))
_IO_ERRORS = {"OSError", "IOException", "FatalException"}


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.touch(mode)
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def make_private_folder(path: Path) -> None:
    """Only its owner can enter it, also if it was there before. The files in it keep the modes of the umask."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
        path.chmod(mode & ~0o077)


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # another run may remove it
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


@contextmanager
def explain_os_errors(folder: Path, option: str) -> Iterator[None]:
    """Turn a failure to write in `folder`, which the user chose with `option`, into a message."""
    try:
        yield
    except Exception as error:
        if _is_full_disk(error):
            raise TokenmillError(
                f"The disk that holds {folder} is full. Free some space, or choose another {option}, "
                "and run again: finished shards are kept."
            ) from error
        if not isinstance(error, OSError):
            raise
        path = Path(error.filename) if isinstance(error.filename, str | Path) else None
        if path and (path.absolute().is_relative_to(folder.absolute()) or path in folder.parents):
            raise TokenmillError(f"Cannot write to {folder}: {error.strerror}. Choose another {option}.") from error
        raise


def _is_full_disk(error: BaseException | None) -> bool:
    """Looks at the causes too: a stage may have taken a failed write for a fault of the file that it was reading."""
    if isinstance(error, TokenmillError) and str(error).startswith("The disk that holds"):
        return False  # explained already, and perhaps of another folder
    while error:
        is_of_io = any(kind.__name__ in _IO_ERRORS for kind in type(error).__mro__)
        if is_of_io and (getattr(error, "errno", None) in _FULL or _FULL_IN_WORDS.search(str(error))):
            return True
        error = error.__cause__ or error.__context__
    return False
