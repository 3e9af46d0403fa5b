"""Tokenizing examples for fine-tuning: chats, prompts with completions, pairs, translations and labelled texts."""
