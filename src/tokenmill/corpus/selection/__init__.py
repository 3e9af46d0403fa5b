"""From the rows of a source to shards of documents."""
