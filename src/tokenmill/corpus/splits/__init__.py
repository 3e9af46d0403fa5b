"""Which copies go, and which split each row is in."""
