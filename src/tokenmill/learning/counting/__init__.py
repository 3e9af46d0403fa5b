"""From shards to the word table: every distinct word with its count."""
