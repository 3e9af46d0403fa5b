"""From the bytes of a file to Arrow batches, with one reader for each format."""
