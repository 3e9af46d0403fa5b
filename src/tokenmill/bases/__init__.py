"""The tokenizer that a job starts from: presets, loading and saving."""
