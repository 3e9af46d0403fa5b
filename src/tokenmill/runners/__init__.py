"""Where steps run as Prefect tasks (on threads, Dask, Slurm or Ray), and the Prefect server."""

from tokenmill.runners.environment import switch_off_telemetry

switch_off_telemetry()
