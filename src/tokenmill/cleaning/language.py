"""The language of each document, by py3langid's model.

The model is an automaton that finds runs of bytes, and a weight for each run and language. A kernel applies it to the
whole document, and gives the answers of py3langid's own `classify`.
"""

import threading
import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np

from tokenmill.kernels.jit import borrowing
from tokenmill.kernels.strings import Strings, signed, strings_of_texts, unsigned

UNKNOWN = "unknown"  # of a text in which the model finds nothing
_loading = threading.Lock()


class _Model(NamedTuple):
    moves: np.ndarray  # for each row and byte, the next state
    states: np.ndarray  # for each state, where its row starts and the run that it has found, or -1
    weights: np.ndarray  # by run and language
    priors: np.ndarray


@cache
def _load() -> tuple[_Model, list[str]]:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    loaded = LanguageIdentifier.from_model_file(MODEL_FILE)
    states = np.column_stack((np.asarray(loaded.tk_row, np.int32) << 8, np.asarray(loaded.tk_output, np.int32)))
    model = _Model(np.asarray(loaded.tk_nextmove), states, loaded.nb_ptc.astype(np.float32), loaded.nb_pc)
    return model, [*loaded.nb_classes, UNKNOWN]


def language_codes() -> list[str]:
    """What the numbers from `identify` stand for. A language with two scripts has two."""
    with _loading:
        return _load()[1]


def identify(texts: list[str]) -> np.ndarray:
    with _loading:
        model = _load()[0]
    prepared = strings_of_texts([unicodedata.normalize("NFC", t.lower() if t.isupper() else t) for t in texts])
    languages = np.empty(len(texts), np.uint8)
    counts, found = np.zeros((2, len(model.weights) + 1), np.int32)
    _identify(prepared, model, counts, found, np.empty_like(model.priors), languages)
    return languages


@borrowing
def _identify(
    texts: Strings, model: _Model, counts: np.ndarray, found: np.ndarray, scores: np.ndarray, languages: np.ndarray
) -> None:
    for text in range(len(languages)):
        row, distinct = signed(model.states[0, 0]), 0
        counts[0] = 1  # of the states that have found no run, which are thus never listed
        for index in range(texts.offsets[text], texts.offsets[text + 1]):
            state = unsigned(model.moves[unsigned(row + texts.data[unsigned(index)])])
            row, run = signed(model.states[state, 0]), unsigned(model.states[state, 1] + 1)
            found[unsigned(distinct)] = run
            distinct += counts[run] == 0
            counts[run] += 1
        for language in range(len(scores)):
            scores[language] = 0
        for item in range(distinct):
            weights, factor = model.weights[found[item] - 1], np.log1p(np.float32(counts[found[item]]))
            counts[found[item]] = 0
            for language in range(len(scores)):
                scores[language] += factor * weights[language]
        best = 0
        for language in range(len(scores)):
            if scores[language] + model.priors[language] > scores[best] + model.priors[best]:
                best = language
        languages[text] = best if distinct else len(scores)
