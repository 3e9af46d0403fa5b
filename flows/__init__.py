"""The order of the stages (chain.py), and the Prefect flows around it (pipeline.py)."""

import tokenmill.runners  # noqa: F401  (switches telemetry off before Prefect is imported)
