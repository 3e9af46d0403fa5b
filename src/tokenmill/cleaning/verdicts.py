"""What becomes of a document, as the byte that a mask stores for it. The codes never change."""

import numpy as np

from tokenmill.cleaning.quality import RULES

DUPLICATE, UNSAMPLED, SAMPLED, VALIDATION, NEAR_DUPLICATE, LANGUAGE, CONTAMINATED = range(7)
FIRST_QUALITY_RULE = 16

# In the order in which they apply. A document counts for the first one that does.
REASONS = {
    LANGUAGE: "language",
    **{code: rule.reason for code, rule in enumerate(RULES, FIRST_QUALITY_RULE)},
    CONTAMINATED: "contaminated",
    DUPLICATE: "duplicate",
    NEAR_DUPLICATE: "near_duplicate",
}


def stays(verdicts: np.ndarray) -> np.ndarray:
    return (verdicts >= UNSAMPLED) & (verdicts <= VALIDATION)


def count_reasons(verdicts: np.ndarray) -> dict[str, int]:
    counts = np.bincount(verdicts[~stays(verdicts)], minlength=256)
    return {reason: int(counts[code]) for code, reason in REASONS.items() if counts[code]}
