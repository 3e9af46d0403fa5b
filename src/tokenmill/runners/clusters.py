"""Choosing the cluster that a job asks for. Its library is imported only then."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.runners.workers import Cluster, requirements
from tokenmill.workspace.store import Workspace

# For each option, which is also the name of its module here and of its extra: the packages that it needs.
_PACKAGES = {"dask": ["prefect-dask"], "ray": ["prefect-ray"], "slurm": ["prefect-dask", "dask-jobqueue"]}


def check_cluster_settings(job: Job) -> None:
    kinds = _kinds(job)
    if len(kinds) > 1:
        raise TokenmillError(f"A run uses one cluster, but this job asks for {' and '.join(kinds)}. Keep one.")
    for kind in kinds:
        if missing := [name for name in _PACKAGES[kind] if not find_spec(name.replace("-", "_"))]:
            raise TokenmillError(
                f"--{kind} needs tokenmill's `{kind}` extra. Install it with `pip install {' '.join(missing)}`."
            )
    if "slurm" in kinds and not shutil.which("sbatch"):
        raise TokenmillError("--slurm needs Slurm's `sbatch`, which is not on the PATH. Run this on a login node.")


@contextmanager
def connect(job: Job, workspace: Workspace) -> Iterator[Cluster]:
    [kind] = _kinds(job)
    module = import_module(f"tokenmill.runners.{kind}")
    with requirements(workspace, job.paths) as required, module.connect(job, required) as cluster:
        yield cluster


def _kinds(job: Job) -> list[str]:
    wanted = {"dask": job.dask, "ray": job.ray, "slurm": job.slurm or job.cluster}
    return [kind for kind, setting in wanted.items() if setting]
