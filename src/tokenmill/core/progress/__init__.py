"""Showing how far a run is."""
