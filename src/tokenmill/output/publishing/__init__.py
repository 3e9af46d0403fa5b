"""Outputs at any place: a folder, an object store or the Hub. `destinations` is the way in."""
