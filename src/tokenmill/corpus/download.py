"""The download stage: from sources to files on a local disk."""

from pathlib import Path
from typing import Any

from tokenmill.corpus.folders import local_files
from tokenmill.corpus.records import SourceFile
from tokenmill.job import Job
from tokenmill.workspace.run import Run


def download(run: Run, job: Job, sources: list[Any], hub_token: str | None = None) -> list[SourceFile]:
    with run.stage("download"):
        return [
            SourceFile(Path(file.path).absolute(), file.path, file.size, position)
            for position, source in enumerate(sources)
            for file in local_files(run, job, source)
        ]
