"""datatrove's filters, its signatures, and FineWeb's steps from a crawl to clean text."""

import inspect
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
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


def sign(texts: Iterable[str], folder: str, words: Any = None) -> None:
    from datatrove.pipeline.dedup import MinhashDedupSignature

    step = MinhashDedupSignature(folder, language=words or SplitWords())
    # datatrove hands xxhash a str, which newer versions of xxhash refuse.
    step._hash_func = lambda shingle: xxhash.xxh64_intdigest(shingle.encode())
    for text in texts:
        if (shingles := step.get_shingles(text)).size:
            step.get_signature(shingles)


def recipe_seconds(crawl: Path, extractor: str, every: int) -> dict[str, float]:
    """The CPU time of each step. After reading, only every so many pages go on, and their time is scaled up.

    Choosing the English pages costs datatrove nothing here, since its model would have to be downloaded. Nor does
    it pay for its imports, for the process in which it guards the extractor, for comparing signatures, or for writing.
    """
    import py3langid
    from datatrove.pipeline.extractors import Trafilatura
    from datatrove.pipeline.formatters import PIIFormatter
    from datatrove.pipeline.readers import WarcReader
    from resiliparse.extract.html2text import extract_plain_text

    seconds, steps = {}, filters("fineweb")
    extract = Trafilatura().extract if extractor == "trafilatura" else partial(extract_plain_text, main_content=True)
    verdict_of(extract("<html><body><p>This loads the extractor and spaCy.</p></body></html>") or "Or this.", steps)

    def timed(name: str, work: Callable[[], Any], scale: int = every) -> Any:
        start = time.process_time()
        result = work()
        seconds[name] = round((time.process_time() - start) * scale, 1)
        return result

    pages = timed("read", lambda: [page.text for page in islice(WarcReader(str(crawl)).run(), 0, None, every)], 1)
    texts = timed("extract", lambda: list(filter(None, map(extract, pages))))
    english = [text for text in texts if py3langid.classify(text)[0] == "en"]
    kept = timed("quality", lambda: list(filter(None, (verdict_of(text, steps)[1] for text in english))))
    with tempfile.TemporaryDirectory() as folder:
        timed("sign", lambda: sign(kept, folder, "eng"))
    timed("mask", lambda: list(map(PIIFormatter().format, kept)))
    return seconds
