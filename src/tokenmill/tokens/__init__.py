"""From documents and examples to the ids of a dataset."""
