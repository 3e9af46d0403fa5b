"""Choosing the cluster that a job asks for. Its library is imported only then."""

import shutil
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec

from tokenmill.core.workspace.store import Workspace
from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.runners.workers import Cluster, requirements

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
    with _signal_handlers_kept():
        module = import_module(f"tokenmill.runners.{kind}")
    with requirements(workspace, job.paths) as required, ExitStack() as stack:
        with _signal_handlers_kept():
            cluster = stack.enter_context(module.connect(job, required))
        yield cluster


@contextmanager
def _signal_handlers_kept() -> Iterator[None]:
    """dask-jobqueue takes over Ctrl-C when it is imported, and exits with status 0. Ray takes over SIGTERM."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def _kinds(job: Job) -> list[str]:
    wanted = {"dask": job.dask, "ray": job.ray, "slurm": job.slurm or job.cluster}
    return [kind for kind, setting in wanted.items() if setting]
