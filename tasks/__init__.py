"""One thin Prefect task per stage; its cache key is the workspace's."""
