"""A file that a setting names, such as a block list or a model. Like a source's, it is known by its content."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile, stamp_of, wait_until_stamps_tell
from tokenmill.corpus.sources.fingerprints import Hasher
from tokenmill.corpus.sources.folders import missing_path
from tokenmill.errors import TokenmillError


def named_file(name: str, option: str) -> SourceFile:
    path = Path(name).expanduser().absolute()
    if not path.exists():
        raise TokenmillError(f"{option}: {missing_path(name)}")
    if not path.is_file() or not os.access(path, os.R_OK):
        raise TokenmillError(f"{option}: {name} is not a file that can be read. Name one file, and check its rights.")
    stat = path.stat()
    wait_until_stamps_tell([stamp_of(stat)])
    return SourceFile(path, name, stat.st_size, 0, stamp=stamp_of(stat))


def content_hash(run: Run, file: SourceFile) -> str:
    with ThreadPoolExecutor(run.budget.workers, thread_name_prefix="hasher") as pool:
        return Hasher(run, pool).large_file(file, [(0, file.size)])
