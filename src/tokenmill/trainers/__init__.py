"""Handing over to training: batches, other programs' formats, and a model's embeddings."""
