"""How much text makes a match: with a benchmark, and between near copies."""

from typing import NamedTuple

# Kernels compile these values in. Because this file names tokenmill.core.kernels, an edit to it compiles them again.
RUN_WORDS, LEAST_WORDS = 13, 8  # a benchmark matches by so many words in a row, or by a whole field of so many
HASHES = 112
SHINGLE_WORDS = 5
LEAST_THRESHOLD = 0.3
SIGNATURES_NAME, SIGNED_NAME = "signatures.bin", "signed.bin"
_DEFAULT_WIDTH = 8
_AGREEMENT = 0.62


class Bands(NamedTuple):
    """How a Jaccard threshold cuts a signature. Documents that agree in a whole band are near copies."""

    number: int
    width: int

    @property
    def threshold(self) -> float:
        """Where the chance of being found rises most steeply."""
        return float((1 / self.number) ** (1 / self.width))

    @property
    def least_agreement(self) -> int:
        """In how many of all values a pair must agree too. It stops distant pairs that share one band by luck."""
        return round(_AGREEMENT * self.threshold * HASHES)


def bands_for(threshold: bool | float) -> Bands:
    if threshold is True:
        return Bands(HASHES // _DEFAULT_WIDTH, _DEFAULT_WIDTH)
    choices = (Bands(HASHES // width, width) for width in range(3, HASHES + 1))
    return min(choices, key=lambda bands: abs(bands.threshold - threshold))
