"""Finding and fetching files: folders, URLs, the Hub, object stores and Python objects."""
