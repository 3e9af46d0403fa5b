"""The SQL of `where` and `query`, which DuckDB runs."""
