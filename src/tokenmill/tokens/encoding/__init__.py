"""From shards to token ids on disk."""
