"""Splitting on tiers 1 and 2: documents into segments, segments into chunks, and a chunk into its words."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tokenmill.core.kernels.characters import Characters
from tokenmill.core.kernels.strings import CODE_POINTS, Strings, gather
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS
from tokenmill.tokenizer.words.added_tokens import DOCUMENT_END, AddedTokens, Segments
from tokenmill.tokenizer.words.chunker import Block, Chunker
from tokenmill.tokenizer.words.normalizing import Normalizer
from tokenmill.tokenizer.words.pipelines import Family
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
    normalizer = Normalizer(splitting.early_normalizers) if splitting.early_normalizers else None
    return Segmenter(AddedTokens(base.spec["added_tokens"], special_as_text, normalizer), splitting.opening)


def chunker_and_scanner(family: Family, byte_characters: bool = False) -> tuple[AnyChunker, Scanner]:
    """With `byte_characters`, words are spelled as a byte-level model sees them."""
    prefix = np.frombuffer(bytearray(family.word_prefix.encode()), np.uint8)
    spelling = make_spelling(dict(enumerate(BYTE_CHARACTERS)) if byte_characters else family.spelling)
    chunker: AnyChunker
    if family.classify and family.safe_cuts:
        characters = Characters(family.classify)
        chunker, classes, plain = Chunker(characters, family.safe_cuts()), characters.classes, characters.plain
    else:
        from tokenmill.tokenizer.words.pattern_steps import chunker_of

        chunker, classes, plain = chunker_of(family.steps), np.zeros(0, np.uint8), np.ones(CODE_POINTS, np.bool_)
    return chunker, Scanner(family.scanner, family.digits, classes, plain, prefix, spelling)
