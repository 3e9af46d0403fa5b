"""Tokenizers as plain data: presets, loading, saving and chat templates."""
