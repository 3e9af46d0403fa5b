"""Splitting text into the words that a tokenizer's model sees."""

WORDS_VERSION = 2  # raise it when anything in this package, or in counting, changes a result
