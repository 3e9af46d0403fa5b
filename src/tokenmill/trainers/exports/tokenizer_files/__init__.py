"""A tokenizer in the formats of tiktoken, SentencePiece and llama.cpp."""
