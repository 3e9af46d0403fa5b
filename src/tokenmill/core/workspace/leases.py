"""A running job holds a lease, and pruning spares whatever was used since the oldest lease began.

A lease is a marker file beside a lock. The system frees the lock when its holder dies, so none outlives its run.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tokenmill.core.workspace.files import explain_os_errors


@contextmanager
def lease(root: Path) -> Iterator[None]:
    marker = root / "leases" / f"{uuid.uuid4().hex}.started"
    lock = FileLock(marker.with_suffix(".lock"), thread_local=False)
    try:
        with explain_os_errors(root, "--workspace"):
            marker.parent.mkdir(exist_ok=True)
            lock.acquire()
            marker.touch()
        yield
    finally:
        lock.release()
        _forget(marker)


def running_since(root: Path) -> list[int]:
    """When each running job began, in nanoseconds on the clock of the workspace's file system."""
    starts = []
    for marker in (root / "leases").glob("*.started"):
        try:
            with FileLock(marker.with_suffix(".lock"), blocking=False):
                _forget(marker)
        except Timeout:
            with suppress(FileNotFoundError):
                starts.append(marker.stat().st_mtime_ns)
    return starts


def _forget(marker: Path) -> None:
    with suppress(OSError):
        marker.unlink(missing_ok=True)
        marker.with_suffix(".lock").unlink()
