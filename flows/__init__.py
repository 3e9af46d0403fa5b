"""Prefect flows: the order of the stages, and what connects them to Prefect."""

import tokenmill.runners  # noqa: F401  (switches telemetry off before Prefect is imported)
