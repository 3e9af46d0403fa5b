"""From shards to the word table: splitting, counting and merging."""
