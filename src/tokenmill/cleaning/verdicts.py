"""What the split stage makes of a document, as the byte that it stores for it."""

import numpy as np

GONE, UNSAMPLED, SAMPLED, VALIDATION, DUPLICATE, NEAR_DUPLICATE = range(6)  # GONE: an earlier stage dropped it
COPIES = {"duplicate": DUPLICATE, "near_duplicate": NEAR_DUPLICATE}


def stays(verdicts: np.ndarray) -> np.ndarray:
    return (verdicts >= UNSAMPLED) & (verdicts <= VALIDATION)
