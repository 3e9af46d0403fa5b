"""The commands; the one part that imports the flows."""
