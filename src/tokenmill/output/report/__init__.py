"""What a run measured, and how good its tokenizer is."""
