"""Datasets and tokenizers in the formats of other programs."""
