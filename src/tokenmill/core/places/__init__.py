"""Where files lie: folders, buckets and the Hub, and which files there are ours."""
