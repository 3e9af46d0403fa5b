"""Prefect reads these settings once, when it is imported, so our packages set them before that."""

import os

_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}


def switch_off_telemetry() -> None:
    default_environment(_DEFAULTS)


def default_environment(defaults: dict[str, str]) -> None:
    """Set the variables that the user has not set."""
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
