"""MinHash signatures. Two documents agree in each of its values with a chance equal to their Jaccard similarity."""

from typing import Any

import numpy as np
import xxhash
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from tokenmill.cleaning.bands import HASHES, SHINGLE_WORDS
from tokenmill.cleaning.normalizing import WordHashes, runs_of
from tokenmill.cleaning.scanning import spread
from tokenmill.kernels.intrinsics import address_of
from tokenmill.kernels.jit import borrowing

_LANES = 16
_FACTORS = [xxhash.xxh32_intdigest(f"factor {number}".encode()) | 1 for number in range(HASHES)]
_SCRAMBLE = 0x9E3779B1


def signatures_of(words: WordHashes) -> tuple[np.ndarray, np.ndarray]:
    """A row of 16-bit values for each document, and whether it has the words for a signature at all."""
    shingles = runs_of(words, SHINGLE_WORDS)
    signatures = np.empty((len(words.offsets) - 1, HASHES), np.uint16)
    _sign(shingles, signatures.ravel())
    return signatures, np.diff(shingles.offsets) > 0


@borrowing
def _sign(shingles: WordHashes, signatures: np.ndarray) -> None:
    for text in range(len(shingles.offsets) - 1):
        _store_least(shingles.hashes, shingles.offsets[text], shingles.offsets[text + 1], signatures, text * HASHES)


@intrinsic
def _store_least(typing_context: Any, hashes: Any, start: Any, end: Any, out: Any, out_index: Any) -> Any:
    """For each factor, 16 bits of the least `low * factor + high` over the halves of `hashes[start:end]`.

    Both halves count, or else among millions of short documents, some would share a signature by chance.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, stored = ir.VectorType(ir.IntType(32), _LANES), ir.VectorType(ir.IntType(16), _LANES)
        number = ir.IntType(64)
        groups = {
            first: cgutils.alloca_once_value(builder, vector([-1] * _LANES)) for first in range(0, HASHES, _LANES)
        }
        with cgutils.for_range_slice(builder, arguments[1], arguments[2], number(1)) as (index, _):
            value = builder.load(address_of(context, builder, signature.args[0], arguments[0], index, 1))
            low, high = spread(builder, value, vector), spread(builder, builder.lshr(value, number(32)), vector)
            for first, least in groups.items():
                new = builder.add(builder.mul(low, vector(_FACTORS[first : first + _LANES])), high)
                old = builder.load(least)
                builder.store(builder.select(builder.icmp_unsigned("<", new, old), new, old), least)
        for first, least in groups.items():
            bits = builder.lshr(builder.mul(builder.load(least), vector([_SCRAMBLE] * _LANES)), vector([16] * _LANES))
            index = builder.add(arguments[4], number(first))
            address = address_of(context, builder, signature.args[3], arguments[3], index, _LANES)
            builder.store(builder.trunc(bits, stored), builder.bitcast(address, stored.as_pointer()), align=2)

    return types.void(hashes, types.int64, types.int64, out, types.int64), generate
