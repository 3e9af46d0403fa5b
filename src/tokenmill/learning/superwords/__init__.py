"""SuperBPE: ordinary merges from the word table, and then merges across spaces from a sample of the text."""
