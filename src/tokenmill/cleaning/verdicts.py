"""What the split stage makes of a document, as the byte that it stores for it."""

import numpy as np

# GONE: an earlier stage dropped it.
GONE, UNSAMPLED, SAMPLED, VALIDATION, DUPLICATE, NEAR_DUPLICATE, HELD_OUT_INPUT = range(7)
COPIES = {"duplicate": DUPLICATE, "held_out_input": HELD_OUT_INPUT, "near_duplicate": NEAR_DUPLICATE}


def stays(verdicts: np.ndarray) -> np.ndarray:
    return (verdicts >= UNSAMPLED) & (verdicts <= VALIDATION)
