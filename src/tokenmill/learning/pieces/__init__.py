"""The compiled parts of `training.unigram`."""
