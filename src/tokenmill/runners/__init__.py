"""Where steps run as Prefect tasks (on threads, Dask, Slurm or Ray), and the Prefect server."""
