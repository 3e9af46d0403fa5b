"""What a run leaves: its files, the trace of its rows, and its report."""
