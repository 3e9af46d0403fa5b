"""Tracing each row of an output, kept or dropped, back to its source, file and row."""
