"""The one cache: keys, records, locks, atomic publishing and timings."""
