"""Deciding which documents stay, and in which split."""
