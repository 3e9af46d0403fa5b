"""One thin Prefect task per stage, and the executors that submit them. The workspace is their only cache."""

from tokenmill.tasks.telemetry import switch_off_telemetry

switch_off_telemetry()
