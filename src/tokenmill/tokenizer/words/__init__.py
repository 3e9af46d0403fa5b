"""Splitting text into the words that a tokenizer's model sees."""
