"""The models, compiled: each turns words into the ids that `tokenizers` gives them."""
