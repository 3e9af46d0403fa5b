"""Splitting a chunk into its words, character by character. It happens once for each distinct chunk.

Each scanner follows its pattern in `tokenizer.patterns` alternative by alternative, and gives the end of the word
that begins at `start`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.kernels import characters as kinds
from tokenmill.core.kernels.jit import inlined, inner, kernel
from tokenmill.core.kernels.strings import Strings, character_before, copy_bytes, decode, signed, strings, unsigned

# The families. WHOLE: a chunk is a word. NONE: there is no scanner.
GPT2, LLAMA3, O200K, DELIMITED, WHOLE, NONE = range(6)


def _set(*classes: int) -> Any:
    """Not a Python int, for each of which Numba would compile a function anew."""
    return signed(sum(1 << kind for kind in classes))


_WHITESPACE = _set(*kinds.WHITESPACE)
_LETTERS = _set(*kinds.LETTERS)
_DIGITS = _set(kinds.DIGIT)
_SYMBOLS = _set(*kinds.SYMBOLS, kinds.MARK)
_LINE_ENDS = _set(kinds.LINE_END)
_LINE_ENDS_AND_SLASHES = _set(kinds.LINE_END, kinds.SLASH)
_UPPER = _set(kinds.UPPER, kinds.CASELESS, kinds.MARK)
_LOWER = _set(kinds.LOWER, kinds.CASELESS, kinds.MARK)
_NOT_LEADING = _LETTERS | _DIGITS | _LINE_ENDS
# As numbers, since a string in a kernel makes Numba compile its support for Unicode.
_SPACE, _LINE_FEED, _RETURN, _APOSTROPHE, _S, _T, _M, _D, _E, _R, _V, _L = b" \n\r'stmdervl"
_THIS_CASE, _ANY_CASE = signed(0), signed(0x20)


class Scanner(NamedTuple):
    family: int
    digits: int  # the most in one word
    classes: np.ndarray
    plain: np.ndarray
    prefix: np.ndarray  # the bytes that are put before each word that does not begin with a space
    spelling: np.ndarray  # for each byte: how many bytes it becomes, then those bytes
    # Cuts the spelled words further. It gives the parts, and the offsets of each word's.
    recut: Callable[[Strings], tuple[Strings, np.ndarray]] | None = None


class Words(NamedTuple):
    words: Strings
    firsts: np.ndarray  # the words of chunk `i` are those from `firsts[i]` up to `firsts[i + 1]`
    unscanned: np.ndarray  # whether a chunk is left to `tokenizers`. It has no words here.


def make_spelling(changes: dict[int, str]) -> np.ndarray:
    spelling = np.zeros((256, 4), np.uint8)
    for byte in range(256):
        spelled = changes[byte].encode() if byte in changes else bytes([byte])
        spelling[byte, : len(spelled) + 1] = (len(spelled), *spelled)
    return spelling


def scan(scanner: Scanner, chunks: Strings) -> Words:
    """The chunker must have seen the chunks' characters."""
    size = int(chunks.offsets[-1] - chunks.offsets[0])
    data = np.empty(size * (len(scanner.prefix) + int(scanner.spelling[:, 0].max())), np.uint8)
    offsets, firsts = np.empty(size + 1, np.int32), np.empty(chunks.size + 1, np.int32)
    unscanned = np.empty(chunks.size, np.bool_)
    count = _scan(scanner._replace(recut=None), chunks, data, offsets, firsts, unscanned)
    words = strings(data[: offsets[count]], offsets[: count + 1])
    if scanner.recut:
        words, first_parts = scanner.recut(words)
        firsts = first_parts[firsts]
    return Words(words, firsts, unscanned)


@kernel
def _scan(
    scanner: Scanner, chunks: Strings, out: np.ndarray, offsets: np.ndarray, firsts: np.ndarray, unscanned: np.ndarray
) -> int:
    data, count, used = chunks.data, 0, 0
    offsets[0] = firsts[0] = 0
    for chunk in range(len(unscanned)):
        start, end = signed(chunks.offsets[chunk]), signed(chunks.offsets[chunk + 1])
        unscanned[chunk] = scanner.family == NONE or not _all_plain(scanner.plain, data, start, end)
        while start < end and not unscanned[chunk]:
            stop = _word_end(scanner.family, scanner.digits, scanner.classes, data, start, end)
            if scanner.family != DELIMITED or not _peek(scanner.classes, data, start, end)[0] & _WHITESPACE:
                before = 0 if data[unsigned(start)] == _SPACE else len(scanner.prefix)
                copy_bytes(scanner.prefix, 0, out, used, before)
                used = _spell(scanner.spelling, data, start, stop, out, used + before)
                count += 1
                offsets[count] = used
            start = stop
        firsts[chunk + 1] = count
    return count


@inlined
def _all_plain(plain: np.ndarray, data: np.ndarray, index: int, end: int) -> bool:
    while index < end:
        code, index = decode(data, index, end)
        if not plain[unsigned(code)]:
            return False
    return True


@inlined
def _spell(spelling: np.ndarray, data: np.ndarray, start: int, end: int, out: np.ndarray, used: int) -> int:
    for index in range(start, end):
        byte = data[unsigned(index)]
        length = signed(spelling[byte, 0])
        out[unsigned(used)] = spelling[byte, 1]
        for step in range(1, length):
            out[unsigned(used + step)] = spelling[byte, unsigned(step + 1)]
        used += length
    return used


@inner
def _word_end(family: int, digits: int, classes: np.ndarray, data: np.ndarray, start: int, end: int) -> int:
    if family == WHOLE:
        return end
    kind, second = _peek(classes, data, start, end)
    if family == DELIMITED:
        return second if kind & _SYMBOLS else _skip(classes, data, start, end, kind)
    if family == GPT2:
        return _gpt2_end(classes, data, start, end)
    if family == LLAMA3:
        stop, tail = _llama3_letters_end(classes, data, start, end), _LINE_ENDS
    else:
        stop, tail = _o200k_letters_end(classes, data, start, end), _LINE_ENDS_AND_SLASHES
    return stop if stop > start else _no_letters_end(classes, data, start, end, digits, tail)


@inlined
def _gpt2_end(classes: np.ndarray, data: np.ndarray, start: int, end: int) -> int:
    stop = _contraction_end(data, start, end, _THIS_CASE)
    if stop > start:
        return stop
    index = start + (data[start] == _SPACE)
    kind, _ = _peek(classes, data, index, end)
    for group in (_LETTERS, _DIGITS, _SYMBOLS):
        if kind & group:
            return _skip(classes, data, index, end, group)
    return _blanks_end(data, start, _skip(classes, data, start, end, _WHITESPACE), end)


@inlined
def _llama3_letters_end(classes: np.ndarray, data: np.ndarray, start: int, end: int) -> int:
    stop = _contraction_end(data, start, end, _ANY_CASE)
    if stop > start:
        return stop
    kind, second = _peek(classes, data, start, end)
    index = start if kind & _NOT_LEADING else second
    stop = _skip(classes, data, index, end, _LETTERS)
    return stop if stop > index else start


@inlined
def _o200k_letters_end(classes: np.ndarray, data: np.ndarray, start: int, end: int) -> int:
    kind, second = _peek(classes, data, start, end)
    first = start if kind & _NOT_LEADING else second
    stop = _lower_end(classes, data, first, end)
    if stop == first and not kind & _LOWER:  # a leading mark is a word as it is; else try for capitals alone
        stop = _skip(classes, data, first, end, _UPPER)
        if stop == first:
            return start
    return _contraction_end(data, stop, end, _ANY_CASE)


@inlined
def _lower_end(classes: np.ndarray, data: np.ndarray, index: int, end: int) -> int:
    """UPPER* LOWER+. Some classes are in both, so with no small letter it ends after the last of those."""
    stop = index
    while True:
        kind, after = _peek(classes, data, index, end)
        if not kind & _UPPER:
            return _skip(classes, data, index, end, _LOWER) if kind & _LOWER else stop
        index = after
        if kind & _LOWER:
            stop = index


@inlined
def _no_letters_end(classes: np.ndarray, data: np.ndarray, start: int, end: int, digits: int, tail: int) -> int:
    index = start
    for _ in range(digits):
        kind, after = _peek(classes, data, index, end)
        if not kind & _DIGITS:
            break
        index = after
    if index > start:
        return index
    index += data[start] == _SPACE
    stop = _skip(classes, data, index, end, _SYMBOLS)
    if stop > index:
        return _skip(classes, data, stop, end, tail)
    stop = _skip(classes, data, start, end, _WHITESPACE)
    for index in range(stop, start, -1):
        if data[index - 1] == _LINE_FEED or data[index - 1] == _RETURN:
            return index
    return _blanks_end(data, start, stop, end)


@inlined
def _blanks_end(data: np.ndarray, start: int, stop: int, end: int) -> int:
    """Of the whitespace from `start` to `stop`, the last character is left for what follows."""
    last = character_before(data, start, stop)
    return last if stop < end and last > start else stop


@inner
def _contraction_end(data: np.ndarray, start: int, end: int, case_bit: int) -> int:
    if start + 1 >= end or data[start] != _APOSTROPHE:
        return start
    first = data[start + 1] | case_bit
    second = data[start + 2] | case_bit if start + 2 < end else 0
    if first == _S or first == _T or first == _M or first == _D:  # noqa: SIM109  (`in` compiles to a loop)
        return start + 2
    if (second == _E and (first == _R or first == _V)) or (first == second == _L):  # noqa: SIM109
        return start + 3
    is_long_s = start + 2 < end and data[start + 1] == 0xC5 and data[start + 2] == 0xBF
    return start + 3 if is_long_s and case_bit else start  # ſ is an s, where case is ignored


@inner
def _skip(classes: np.ndarray, data: np.ndarray, index: int, end: int, wanted: int) -> int:
    while index < end:
        code, after = decode(data, index, end)
        if not 1 << signed(classes[unsigned(code)]) & wanted:
            break
        index = after
    return index


@inner
def _peek(classes: np.ndarray, data: np.ndarray, index: int, end: int) -> tuple[int, int]:
    """The class at `index`, as a set of one, and where the next character begins."""
    if index >= end:
        return 0, end
    code, after = decode(data, index, end)
    return 1 << signed(classes[unsigned(code)]), after
