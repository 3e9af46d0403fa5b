"""datatrove's filters, with its own word splitter, and its signatures."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import xxhash
from datatrove.data import Document
from datatrove.pipeline.filters import (
    C4QualityFilter,
    FineWebQualityFilter,
    GopherQualityFilter,
    GopherRepetitionFilter,
)
from datatrove.utils.word_tokenizers import WordTokenizer

# In the order of datatrove's examples/fineweb.py.
FILTERS = {
    "gopher_repetition": GopherRepetitionFilter,
    "gopher_quality": GopherQualityFilter,
    "c4": C4QualityFilter,
    "fineweb_quality": FineWebQualityFilter,
}


class SplitWords(WordTokenizer):
    """Far faster than spaCy, and nearer to the words of tokenmill's signatures."""

    def word_tokenize(self, text: str) -> list[str]:
        return text.split()

    sent_tokenize = span_tokenize = None


def filters(quality: str, **options: Any) -> list[Any]:
    """Each gets the options that it knows."""
    options = {"filter_no_terminal_punct": quality == "c4"} | options
    chosen = [kind for name, kind in FILTERS.items() if quality == "fineweb" or name.startswith(quality)]
    return [
        kind(**{name: options[name] for name in inspect.signature(kind).parameters if name in options})
        for kind in chosen
    ]


def verdict_of(text: str, steps: list[Any]) -> tuple[str | None, str | None]:
    """The reason for dropping a document, or else the text that stays."""
    document = Document(text, "")
    with warnings.catch_warnings(action="ignore"):  # the mean length of no words
        verdicts = (step.filter(document) for step in steps)
        return next(((verdict[1], None) for verdict in verdicts if verdict is not True), None) or (None, document.text)


def sign(texts: Iterable[str], folder: str) -> None:
    from datatrove.pipeline.dedup import MinhashDedupSignature

    step = MinhashDedupSignature(folder, language=SplitWords())
    # datatrove hands xxhash a str, which newer versions of xxhash refuse.
    step._hash_func = lambda shingle: xxhash.xxh64_intdigest(shingle.encode())
    for text in texts:
        if (shingles := step.get_shingles(text)).size:
            step.get_signature(shingles)
