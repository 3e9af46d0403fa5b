"""datatrove's filters and normalization, with words as `str.split()` gives them."""

import warnings

from datatrove.data import Document
from datatrove.pipeline.filters import FineWebQualityFilter, GopherQualityFilter, GopherRepetitionFilter
from datatrove.utils.word_tokenizers import WordTokenizer


class SplitWords(WordTokenizer):
    def word_tokenize(self, text):
        return text.split()

    sent_tokenize = span_tokenize = None


WORDS = SplitWords()


def filters(quality, repetition=None, gopher=None, fineweb=None):
    made = {
        "gopher_repetition": GopherRepetitionFilter(language=WORDS, **repetition or {}),
        "gopher_quality": GopherQualityFilter(language=WORDS, **gopher or {}),
        "fineweb_quality": FineWebQualityFilter(language=WORDS, **fineweb or {}),
    }
    return [step for name, step in made.items() if quality == "fineweb" or name.startswith(quality)]


def reason_of(text, steps):
    """None for a document that stays."""
    with warnings.catch_warnings(action="ignore"):  # the mean length of no words
        verdicts = (step.filter(Document(text, "")) for step in steps)
        return next((verdict[1] for verdict in verdicts if verdict is not True), None)
