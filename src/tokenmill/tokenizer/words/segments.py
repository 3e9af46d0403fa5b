"""Splitting on tiers 1 and 2: documents into segments, segments into chunks, and a chunk into its words."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from tokenmill.core.kernels.characters import Characters
from tokenmill.core.kernels.strings import CODE_POINTS, Strings, gather, offsets_of_lengths, strings
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS, spell_bytes
from tokenmill.tokenizer.words.added_tokens import DOCUMENT_END, AddedTokens, Segments
from tokenmill.tokenizer.words.chunker import Block, Chunker
from tokenmill.tokenizer.words.cluster_normalizer import ClusterNormalizer
from tokenmill.tokenizer.words.pipelines import SPACE_MARK, Family
from tokenmill.tokenizer.words.reference import unspelled
from tokenmill.tokenizer.words.scanners import Scanner, make_spelling
from tokenmill.tokenizer.words.tiers import DocumentStart, Splitting


class AnyChunker(Protocol):
    def blocks(self, segments: Strings) -> Iterator[Block]: ...


@dataclass(frozen=True)
class Segmenter:
    added: AddedTokens
    opening: DocumentStart | None

    def __call__(self, documents: Strings) -> Segments:
        texts, followers = segments = self.added(documents)
        if not self.opening or not len(texts.data):
            return segments
        starts, ends = texts.offsets[:-1], texts.offsets[1:]
        opened = (starts < ends) & (np.roll(followers, 1) == DOCUMENT_END if self.opening.first_only else True)
        for beginning in map(str.encode, self.opening.unless):
            first_bytes = texts.data.take(starts[:, None] + np.arange(len(beginning)), mode="clip")
            opened &= (first_bytes != list(beginning)).any(axis=1)
        return Segments(gather(texts.data, starts, ends, opened), followers)


def segmenter_for(base: Base, splitting: Splitting, special_as_text: bool = False) -> Segmenter:
    normalizer = ClusterNormalizer(splitting.early_normalizers) if splitting.early_normalizers else None
    return Segmenter(AddedTokens(base.spec["added_tokens"], special_as_text, normalizer), splitting.opening)


def chunker_and_scanner(family: Family, byte_characters: bool = False) -> tuple[AnyChunker, Scanner]:
    """With `byte_characters`, words are spelled as a byte-level model sees them."""
    if not (family.classify and family.safe_cuts):
        return _for_compiled_patterns(family, byte_characters)
    characters = Characters(family.classify)
    scanner = Scanner(
        family.scanner, family.digits, characters.classes, characters.plain, *_spelling_of(family, byte_characters)
    )
    return Chunker(characters, family.safe_cuts()), scanner


def _for_compiled_patterns(family: Family, byte_characters: bool) -> tuple[AnyChunker, Scanner]:
    from tokenmill.tokenizer.words.pattern_steps import chunker_of

    plain = np.ones(CODE_POINTS, np.bool_)
    plain[ord(SPACE_MARK)] = family.word_prefix != SPACE_MARK  # a word that begins with it gets no second one
    # Steps after ByteLevel see its characters, also where the caller wants bytes.
    unspells = bool(family.later_steps) and not family.spelling and not byte_characters
    recut = partial(_cut_again, chunker_of(family.later_steps), unspells) if family.later_steps else None
    spelling = _spelling_of(family, byte_characters or unspells)
    return chunker_of(family.steps), Scanner(family.scanner, 0, np.zeros(0, np.uint8), plain, *spelling, recut)


def _spelling_of(family: Family, byte_characters: bool) -> tuple[np.ndarray, np.ndarray]:
    """The prefix of a word, and the table for its bytes."""
    prefix = family.word_prefix.encode()
    prefix = spell_bytes(prefix).encode() if byte_characters else prefix
    changes = dict(enumerate(BYTE_CHARACTERS)) if byte_characters else family.spelling
    return np.frombuffer(bytearray(prefix), np.uint8), make_spelling(changes)


def _cut_again(chunker: AnyChunker, unspells: bool, words: Strings) -> tuple[Strings, np.ndarray]:
    data, lengths, firsts = [words.data[:0]], [words.lengths[:0]], [np.zeros(1, np.int64)]
    for parts, _, word_ends in chunker.blocks(words):
        firsts.append(sum(map(len, lengths)) + word_ends)
        data.append(parts.data[parts.offsets[0] : parts.offsets[-1]])
        lengths.append(parts.lengths)
    parts = strings(np.concatenate(data), offsets_of_lengths(np.concatenate(lengths)))
    return unspelled(parts) if unspells else parts, np.concatenate(firsts)
