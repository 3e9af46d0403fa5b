"""From sources to shards: download, formats and selection."""
