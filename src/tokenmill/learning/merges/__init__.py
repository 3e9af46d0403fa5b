"""The compiled parts of `training.merges`."""
