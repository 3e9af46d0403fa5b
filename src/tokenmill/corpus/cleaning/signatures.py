"""MinHash signatures. Two documents agree in each of its values with a chance equal to their Jaccard similarity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from llvmlite import ir

from tokenmill.core.kernels.intrinsics import address_of, mix
from tokenmill.core.kernels.jit import cgutils, inlined, intrinsic, kernel, types
from tokenmill.core.kernels.strings import Strings, signed, unsigned
from tokenmill.corpus.cleaning.byte_search import ODD_FACTOR, spread
from tokenmill.corpus.cleaning.matching import HASHES, SHINGLE_WORDS
from tokenmill.corpus.cleaning.normalizing import Normalizer, WordHashes
from tokenmill.corpus.formats.arrow_strings import as_mask

_LANES = 16
_FACTORS = [xxhash.xxh32_intdigest(f"factor {number}".encode()) | 1 for number in range(HASHES)]
_SCRAMBLE = 0x9E3779B1
_OLDEST_FACTOR = np.uint64(pow(int(ODD_FACTOR), SHINGLE_WORDS - 1, 2**64))
_DIGEST_VALUES = 8
_ZERO = ord("0")


def signatures_of(words: WordHashes) -> tuple[np.ndarray, np.ndarray]:
    """A row of 16-bit values for each document, and whether it has the words for a signature at all."""
    signatures = np.empty((len(words.offsets) - 1, HASHES), np.uint16)
    _sign(words, signatures.ravel())
    return signatures, np.diff(words.offsets) >= SHINGLE_WORDS


def example_signatures(parts: Sequence[Strings], normalizer: Normalizer) -> np.ndarray:
    """The signatures of an example's input and answer, value by value in turns, so that each band has some of both.

    A part that is too short for a signature, such as a label, agrees only with the very same text.
    """
    signatures = np.empty((parts[0].size, HASHES, len(parts)), np.uint16)
    for at, texts in enumerate(parts):
        signatures[..., at], is_signed = signatures_of(normalizer.words(texts))
        short = texts.to_arrow().filter(as_mask(~is_signed)).to_pylist()
        digests = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, short)), np.uint16).reshape(-1, _DIGEST_VALUES)
        signatures[~is_signed, :, at] = np.tile(digests, HASHES // _DIGEST_VALUES)
    return signatures


@kernel
def _sign(words: WordHashes, signatures: np.ndarray) -> None:
    for text in range(len(words.offsets) - 1):
        start, end = words.offsets[text], words.offsets[text + 1]
        _chain_digits(words, start, end)
        _store_least(words.hashes, start, _hash_shingles(words.hashes, start, end), signatures, text * HASHES)


@inlined
def _chain_digits(words: WordHashes, start: int, end: int) -> None:
    """A lone digit's hash takes in the 15 before it. All large tables of 0 and 1 have the same 32 runs of five."""
    chain = unsigned(0)
    for word in range(start, end):
        digit = unsigned(words.characters[unsigned(word)] - _ZERO)
        chain = chain << unsigned(4) | digit + unsigned(1) if digit < unsigned(10) else unsigned(0)
        words.hashes[unsigned(word)] ^= signed(chain * ODD_FACTOR)


@inlined
def _hash_shingles(hashes: np.ndarray, start: int, end: int) -> int:
    """The hash of each run of words takes the place of its first word's. Gives where they end."""
    rolling = unsigned(0)
    for word in range(start, min(start + SHINGLE_WORDS - 1, end)):
        rolling = rolling * ODD_FACTOR + unsigned(hashes[unsigned(word)])
    for word in range(start, end - SHINGLE_WORDS + 1):
        run = rolling * ODD_FACTOR + unsigned(hashes[unsigned(word + SHINGLE_WORDS - 1)])
        rolling = run - unsigned(hashes[unsigned(word)]) * _OLDEST_FACTOR
        hashes[unsigned(word)] = mix(signed(run), SHINGLE_WORDS)
    return end - SHINGLE_WORDS + 1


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
