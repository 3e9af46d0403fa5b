"""Fitting a transformers model to a tokenizer that was extended or pruned."""
