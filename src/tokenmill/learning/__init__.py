"""From the word table to a tokenizer."""
