"""One reader per format, over one way of opening files."""
