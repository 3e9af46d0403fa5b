"""Writing files so that nobody sees half of one, and saying why a write failed."""

import errno
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.errors import TokenmillError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def explain_os_errors(folder: Path, option: str) -> Iterator[None]:
    """Turn a failure to write in `folder`, which the user chose with `option`, into a message."""
    try:
        yield
    except OSError as error:
        if error.errno in _FULL:
            raise TokenmillError(
                f"The disk that holds {folder} is full. Free some space, or choose another {option}, "
                "and run again: finished shards are kept."
            ) from error
        path = Path(error.filename) if isinstance(error.filename, str | Path) else None
        if path and (path.is_relative_to(folder) or folder.is_relative_to(path)):
            raise TokenmillError(f"Cannot write to {folder}: {error.strerror}. Choose another {option}.") from error
        raise
