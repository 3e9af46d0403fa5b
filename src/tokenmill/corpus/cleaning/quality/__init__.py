"""The quality rules of Gopher, C4 and FineWeb."""
