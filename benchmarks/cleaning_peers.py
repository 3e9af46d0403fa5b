"""datatrove's filters and signatures, with words as `str.split()` gives them."""

import warnings
from collections.abc import Iterable
from typing import Any

import xxhash
from datatrove.data import Document
from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter
from datatrove.utils.word_tokenizers import WordTokenizer

Options = dict[str, Any] | None


class SplitWords(WordTokenizer):
    def word_tokenize(self, text: str) -> list[str]:
        return text.split()

    sent_tokenize = span_tokenize = None


WORDS = SplitWords()


def filters(quality: str, repetition: Options = None, gopher: Options = None, fineweb: Options = None) -> list[Any]:
    """In the order of datatrove's FineWeb example."""
    made = {
        "gopher_repetition": GopherRepetitionFilter(language=WORDS, **repetition or {}),
        "gopher_quality": GopherQualityFilter(language=WORDS, **gopher or {}),
        "fineweb_quality": FineWebQualityFilter(language=WORDS, **fineweb or {}),
    }
    return [step for name, step in made.items() if quality == "fineweb" or name.startswith(quality)]


def reason_of(text: str, steps: list[Any]) -> str | None:
    """None for a document that stays."""
    with warnings.catch_warnings(action="ignore"):  # the mean length of no words
        verdicts = (step.filter(Document(text, "")) for step in steps)
        return next((verdict[1] for verdict in verdicts if verdict is not True), None)


def sign(texts: Iterable[str], folder: str) -> None:
    from datatrove.pipeline.dedup import MinhashDedupSignature

    step = MinhashDedupSignature(folder, language=WORDS)
    # datatrove hands xxhash a str, which newer versions of xxhash refuse.
    step._hash_func = lambda shingle: xxhash.xxh64_intdigest(shingle.encode())
    for text in texts:
        if (shingles := step.get_shingles(text)).size:
            step.get_signature(shingles)
