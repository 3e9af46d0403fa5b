"""From token ids to training batches."""
