"""The tokenized dataset on disk, which encoding writes and the loader and the exports read."""
