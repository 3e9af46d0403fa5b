"""Moved to core/places. This goes with its last importer."""

from tokenmill.core.places.secrets import hide_secrets, is_url, scrub, without_secrets

__all__ = ["hide_secrets", "is_url", "scrub", "without_secrets"]
