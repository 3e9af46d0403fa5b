"""Splitting on tiers 1 and 2: documents into segments, segments into chunks, and a chunk into its words."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.characters import Characters
from tokenmill.core.kernels.strings import Strings, gather
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS
from tokenmill.tokenizer.words.added_tokens import AddedTokens
from tokenmill.tokenizer.words.chunker import Chunker
from tokenmill.tokenizer.words.pipelines import Family
from tokenmill.tokenizer.words.scanners import Scanner, make_spelling
from tokenmill.tokenizer.words.tiers import DocumentStart, Splitting


class Segments(NamedTuple):
    texts: Strings
    followers: np.ndarray  # for each segment: the id of the added token after it, or DOCUMENT_END


@dataclass(frozen=True)
class Segmenter:
    added: AddedTokens
    opening: DocumentStart | None

    def __call__(self, documents: Strings) -> Segments:
        starts, ends, followers = self.added.spans(documents).T
        if len(starts) == documents.size and not self.opening:
            return Segments(documents, followers.copy())
        return Segments(gather(documents.data, starts, ends, self._opened(documents, starts, ends)), followers.copy())

    def _opened(self, documents: Strings, starts: np.ndarray, ends: np.ndarray) -> np.ndarray | None:
        if not self.opening or not len(documents.data):
            return None
        opened = (starts < ends) & (np.isin(starts, documents.offsets) if self.opening.first_only else True)
        for beginning in map(str.encode, self.opening.unless):
            first_bytes = documents.data.take(starts[:, None] + np.arange(len(beginning)), mode="clip")
            opened &= (first_bytes != list(beginning)).any(axis=1)
        return opened


def segmenter_for(base: Base, splitting: Splitting, special_as_text: bool = False) -> Segmenter:
    return Segmenter(AddedTokens(base.spec["added_tokens"], special_as_text), splitting.opening)


def chunker_and_scanner(family: Family, byte_characters: bool = False) -> tuple[Chunker, Scanner]:
    """With `byte_characters`, words are spelled as a byte-level model sees them."""
    characters = Characters(family.classify)
    prefix = np.frombuffer(bytearray(family.word_prefix.encode()), np.uint8)
    spelling = make_spelling(dict(enumerate(BYTE_CHARACTERS)) if byte_characters else family.spelling)
    scanner = Scanner(family.scanner, family.digits, characters.classes, characters.plain, prefix, spelling)
    return Chunker(characters, family.safe_cuts()), scanner
