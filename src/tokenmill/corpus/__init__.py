"""From sources to clean documents and examples: sources, formats, selection, cleaning, splits."""
