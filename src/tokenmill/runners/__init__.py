"""Where steps run as Prefect tasks, and the Prefect server. The workspace is their only cache."""

from tokenmill.runners.telemetry import switch_off_telemetry

switch_off_telemetry()
