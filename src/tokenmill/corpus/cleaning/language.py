"""The language of each document, by py3langid's model.

The model is an automaton that finds runs of bytes, and a weight for each run and language. A kernel applies it to the
whole document, and gives the answers of py3langid's own `classify`.
"""

import threading
import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.intrinsics import prefetch
from tokenmill.core.kernels.jit import kernel
from tokenmill.core.kernels.strings import Strings, signed, strings_of_texts, unsigned

UNKNOWN = "unknown"  # of a text in which the model finds nothing
# A code that ISO 639 gives to a group of languages keeps those that the model tells apart, too. It takes about a tenth
# of written Chinese for Cantonese or Wu.
VARIETIES = {"ar": ("ary", "arz"), "ku": ("sdh",), "no": ("nn",), "uz": ("uzs",), "zh": ("wuu", "yue")}
_LANES = 16
_AHEAD = 6  # how many runs earlier their weights are fetched
_CACHE_LINE_WEIGHTS = 16
_FACTORS = np.log1p(np.arange(256, dtype=np.float32))  # of a run's weights, by how often it occurs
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
    runs, languages = np.empty(len(prepared.data), np.int32), np.empty(len(texts), np.uint8)
    _find_runs(prepared, model, np.zeros((_LANES, 4), np.int64), runs)
    counts, found = np.zeros((2, len(model.weights) + 1), np.int32)
    _score(runs, prepared.offsets, model, counts, found, np.empty_like(model.priors), languages)
    return languages


@kernel
def _find_runs(texts: Strings, model: _Model, lanes: np.ndarray, runs: np.ndarray) -> None:
    """For each byte, the run that ends there, counted from 1.

    Each move waits for memory, so several texts take turns, each in a lane: its place, its end and its row.
    """
    started, busy = 0, 1
    while busy:
        busy = 0
        for lane in range(_LANES):
            index, end, row = lanes[lane, 0], lanes[lane, 1], lanes[lane, 2]
            if index < end:
                state = unsigned(model.moves[unsigned(row + texts.data[unsigned(index)])])
                runs[unsigned(index)] = model.states[state, 1] + 1
                lanes[lane, 0], lanes[lane, 2], busy = index + 1, model.states[state, 0], 1
            elif started + 1 < len(texts.offsets):
                lanes[lane, 0], lanes[lane, 1] = texts.offsets[started], texts.offsets[started + 1]
                lanes[lane, 2], started, busy = model.states[0, 0], started + 1, 1


@kernel
def _score(
    runs: np.ndarray,
    offsets: np.ndarray,
    model: _Model,
    counts: np.ndarray,
    found: np.ndarray,
    scores: np.ndarray,
    languages: np.ndarray,
) -> None:
    for text in range(len(languages)):
        distinct, counts[0] = 0, 1  # so that "no run" is never listed
        for index in range(offsets[text], offsets[text + 1]):
            run = unsigned(runs[unsigned(index)])
            found[unsigned(distinct)] = run
            distinct += counts[run] == 0
            counts[run] += 1
        for language in range(len(scores)):
            scores[language] = 0
        for item in range(distinct):
            ahead = (signed(found[min(item + _AHEAD, distinct - 1)]) - 1) * len(scores)
            for language in range(0, len(scores), _CACHE_LINE_WEIGHTS):
                prefetch(model.weights, ahead + language)
            count, weights = counts[found[item]], model.weights[found[item] - 1]
            factor = _FACTORS[count] if count < len(_FACTORS) else np.log1p(np.float32(count))
            counts[found[item]] = 0
            for language in range(len(scores)):
                scores[unsigned(language)] += factor * weights[unsigned(language)]
        best = 0
        for language in range(len(scores)):
            if scores[language] + model.priors[language] > scores[best] + model.priors[best]:
                best = language
        languages[text] = best if distinct else len(scores)
