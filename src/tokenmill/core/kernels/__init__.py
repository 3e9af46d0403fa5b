"""Building blocks that the compiled loops share."""
