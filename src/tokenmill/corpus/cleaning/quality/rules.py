"""The quality rules of Gopher, C4 and FineWeb, as decisions over stored signals.

The rules, their order, their reasons and the names of their thresholds are datatrove's.
"""

import difflib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from tokenmill.corpus.cleaning.quality.signal_names import LONGEST_LINE, LineRules, Signal
from tokenmill.errors import TokenmillError
from tokenmill.job import Source
from tokenmill.wording import install_extra

ENGLISH_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
SHORT_LINE_LENGTH = "short_line_length"
_SHORT_LINE_CHARACTERS = 30
_WORDS, _STOP_WORDS = "words", "different stop words"
_BINS = 40
_MOST_LINE_SETTING = 2**31 - 1
# C4's settings for lines, in the order of LineRules and as FineWeb set them.
_LINE_SETTINGS = {
    "min_words_per_line": 3,
    "max_word_length": 1000,
    "remove_citations": 1,
    "filter_no_terminal_punct": 0,
    "filter_javascript": 1,
    "filter_policy": 1,
}
# Their sentences do not end in one of . ? ! or have no spaces between their words.
_BEYOND_C4 = {"am", "as", "bn", "bo", "dz", "hi", "hy", "ja", "km", "lo", "my", "ne", "or", "pa", "sa", "th", "ur"}
_BEYOND_C4 |= {"wuu", "yue", "zh"}

Thresholds = Mapping[str, float | None]  # None turns a rule off


class Signals(NamedTuple):
    """Of the documents of one shard."""

    counts: np.ndarray  # a row for each Signal
    line_lengths: np.ndarray  # of the lines that are not blank, document after document
    left_line_lengths: np.ndarray  # the same in the text that C4 leaves


Measure = Callable[[Signals, Thresholds], np.ndarray]


@dataclass(frozen=True)
class Rule:
    reason: str
    threshold: str  # its name
    default: float
    meaning: str
    measure: Measure
    is_minimum: bool = False
    most: float = 1  # that the threshold can be
    zero_is_off: bool = True
    is_switch: bool = False  # its threshold is 1 or off, and any value above 0 drops a document

    def drops(self, values: np.ndarray, limit: float) -> np.ndarray:
        return values < limit if self.is_minimum else values > (0 if self.is_switch else limit)


def _count(signal: Signal) -> Measure:
    return lambda signals, _: signals.counts[signal]


def _ratio(part: Signal, whole: Signal) -> Measure:
    return lambda signals, _: signals.counts[part] / np.maximum(signals.counts[whole], 1)


def _mean_word_length(signals: Signals, _: Thresholds) -> np.ndarray:
    """A document without words has none, and passes."""
    with np.errstate(invalid="ignore"):
        return signals.counts[Signal.REAL_WORD_CHARACTERS] / signals.counts[Signal.REAL_WORDS]


def _lorem_ipsum(signals: Signals, thresholds: Thresholds) -> np.ndarray:
    """C4 goes from line to line, so a curly bracket in an earlier one is the reason instead."""
    stops_early = thresholds["filter_curly_bracket"]
    return signals.counts[Signal.EARLY_LOREM_IPSUM_LINES if stops_early else Signal.LOREM_IPSUM_LINES]


def _after_c4(measure: Measure) -> Measure:
    """Where C4's rules come first, FineWeb's see the text that they leave."""

    def of_what_is_left(signals: Signals, thresholds: Thresholds) -> np.ndarray:
        if removes_lines(thresholds):
            signals = signals._replace(
                counts=signals.counts[Signal.LEFT_CHARACTERS :], line_lengths=signals.left_line_lengths
            )
        return measure(signals, thresholds)

    return of_what_is_left


def _short_lines(signals: Signals, thresholds: Thresholds) -> np.ndarray:
    lines = signals.counts[Signal.FILLED_LINES]
    is_short = signals.line_lengths <= (thresholds[SHORT_LINE_LENGTH] or 0)
    short = np.zeros(len(lines), np.int32)
    short[lines > 0] = np.add.reduceat(is_short, (np.cumsum(lines) - lines)[lines > 0], dtype=np.int32)
    return short / np.maximum(lines, 1)


def _repeated_filled_lines(signals: Signals, _: Thresholds) -> np.ndarray:
    characters = signals.counts[Signal.CHARACTERS] - signals.counts[Signal.NEWLINES]
    return signals.counts[Signal.REPEATED_FILLED_CHARACTERS] / np.maximum(characters, 1)


def _repetition(name: str, default: float, meaning: str, part: Signal, whole: Signal = Signal.CHARACTERS) -> Rule:
    return Rule(name, name, default, meaning, _ratio(part, whole))


def _word_runs(name: str, default: float, meaning: str, signal: str) -> Rule:
    # Runs can overlap, so their characters can outnumber the document's.
    return Rule(name, name, default, meaning, _ratio(Signal[signal], Signal.CHARACTERS), most=4, zero_is_off=False)


# fmt: off
_GOPHER_REPETITION = (
    _repetition("dup_para_frac", 0.3, "share of repeated paragraphs", Signal.REPEATED_PARAGRAPHS, Signal.PARAGRAPHS),
    _repetition("dup_para_char_frac", 0.2, "share of text in repeated paragraphs",
                Signal.REPEATED_PARAGRAPH_CHARACTERS),
    _repetition("dup_line_frac", 0.3, "share of repeated lines", Signal.REPEATED_LINES, Signal.SPLIT_LINES),
    _repetition("dup_line_char_frac", 0.2, "share of text in repeated lines", Signal.REPEATED_LINE_CHARACTERS),
    *(
        _word_runs(f"top_{n}_gram", default, f"share of text in the commonest {n} words", f"TOP_{n}_WORDS")
        for n, default in enumerate((0.2, 0.18, 0.16), 2)
    ),
    *(
        _word_runs(f"duplicated_{n}_n_grams", default, f"share of text in repeated runs of {n} words",
                   f"REPEATED_{n}_WORDS")
        for n, default in enumerate((0.15, 0.14, 0.13, 0.12, 0.11, 0.10), 5)
    ),
)
_GOPHER_QUALITY = (
    Rule("gopher_short_doc", "min_doc_words", 50, _WORDS, _count(Signal.REAL_WORDS), is_minimum=True, most=math.inf),
    Rule("gopher_long_doc", "max_doc_words", 100_000, _WORDS, _count(Signal.REAL_WORDS), most=math.inf),
    Rule("gopher_below_avg_threshold", "min_avg_word_length", 3, "mean word length", _mean_word_length,
         is_minimum=True, most=math.inf),
    Rule("gopher_above_avg_threshold", "max_avg_word_length", 10, "mean word length", _mean_word_length,
         most=math.inf),
    Rule("gopher_too_many_hashes", "max_symbol_word_ratio", 0.1, "# signs per word",
         _ratio(Signal.HASHES, Signal.WORDS), most=math.inf),
    Rule("gopher_too_many_ellipsis", "max_symbol_word_ratio", 0.1, "ellipses per word",
         _ratio(Signal.ELLIPSES, Signal.WORDS), most=math.inf),
    Rule("gopher_too_many_bullets", "max_bullet_lines_ratio", 0.9, "share of lines with a bullet",
         _ratio(Signal.BULLET_LINES, Signal.LINES)),
    Rule("gopher_too_many_end_ellipsis", "max_ellipsis_lines_ratio", 0.3, "share of lines that end in an ellipsis",
         _ratio(Signal.ELLIPSIS_LINES, Signal.LINES)),
    Rule("gopher_below_alpha_threshold", "max_non_alpha_words_ratio", 0.8, "share of words with a letter",
         _ratio(Signal.WORDS_WITH_LETTER, Signal.WORDS), is_minimum=True),
    Rule("gopher_enough_stop_words", "min_stop_words", 2, _STOP_WORDS, _count(Signal.STOP_WORDS),
         is_minimum=True, most=math.inf),
)
_C4 = (
    Rule("lorem_ipsum", "filter_lorem_ipsum", 1, "lines with lorem ipsum", _lorem_ipsum, is_switch=True),
    Rule("curly_bracket", "filter_curly_bracket", 1, "lines with a curly bracket", _count(Signal.CURLY_LINES),
         is_switch=True),
    Rule("too_few_sentences", "min_num_sentences", 5, "sentences", _count(Signal.LEFT_SENTENCES), is_minimum=True,
         most=math.inf),
)
# datatrove calls it `empty`, which here is the reason of a row that never had text.
_ANY_LINE = Rule("too_few_lines", "min_lines", 1, "lines", _after_c4(_count(Signal.FILLED_LINES)), is_minimum=True,
                 most=math.inf)
_FINEWEB_QUALITY = (
    _ANY_LINE,
    Rule("line_punct_ratio", "line_punct_thr", 0.12, "share of lines that end a sentence",
         _after_c4(_ratio(Signal.PUNCTUATED_LINES, Signal.FILLED_LINES)), is_minimum=True),
    Rule("short_line_ratio", "short_line_thr", 0.67, "share of short lines", _after_c4(_short_lines),
         zero_is_off=False),
    Rule("char_dup_ratio", "char_duplicates_ratio", 0.01, "share of text in repeated, non-blank lines",
         _after_c4(_repeated_filled_lines), zero_is_off=False),
    Rule("list_ratio", "new_line_ratio", 0.3, "line ends per word", _after_c4(_ratio(Signal.NEWLINES, Signal.WORDS)),
         most=math.inf, zero_is_off=False),
)
# fmt: on

RULES = (*_GOPHER_REPETITION, *_GOPHER_QUALITY, *_C4, *_FINEWEB_QUALITY)  # in the order in which they apply
RULE_SETS = {
    "gopher": (*_GOPHER_REPETITION, *_GOPHER_QUALITY),
    "c4": (*_C4, _ANY_LINE),
    "fineweb": RULES,
    "gopher_repetition": _GOPHER_REPETITION,
    "gopher_quality": _GOPHER_QUALITY,
    "fineweb_quality": _FINEWEB_QUALITY,
}


def check_quality(sources: Sequence[Source]) -> None:
    """A job's settings reach all its sources, so a threshold only has to take effect in one."""
    used: set[str] = set()
    for source in sources:
        try:
            used.update(thresholds := thresholds_for(source))
            _check_language(source, thresholds)
        except TokenmillError as error:
            raise TokenmillError(f"Source {source.name}: {error}" if len(sources) > 1 else str(error)) from None
    for source in sources:
        given = {name: name for name in source.quality_thresholds}
        for name, threshold in (given | ({"stop_words": "min_stop_words"} if source.stop_words else {})).items():
            if threshold not in used:
                thresholds_of("fineweb", source.quality_thresholds)  # refuses a name that no rules have
                fitting = [rules for rules in RULE_SETS if threshold in thresholds_of(rules, {})]
                raise TokenmillError(
                    f"{name} has no effect, because no source has the quality rules that use it. "
                    f"Set --quality to one of {', '.join(fitting)}, or remove it."
                )
    if used and not find_spec("spacy"):
        raise TokenmillError(f"--quality needs spaCy. {install_extra('quality')}")


def _check_language(source: Source, thresholds: Thresholds) -> None:
    others = [language for language in map(str.lower, source.language) if language != "en"]
    least, given = thresholds.get("min_stop_words") or 0, len(set(source.stop_words))
    if 0 < given < least:
        raise TokenmillError(
            f"A document needs {least:g} different stop words, but stop_words has {given}. "
            "Give more, or lower min_stop_words in --quality-thresholds."
        )
    if least and others and not given:
        raise TokenmillError(
            f"The {source.quality} rules look for English stop words, so they would drop the text in "
            f"{', '.join(others)}. Give common words of that text, like --stop-words der,die,und, "
            "or set --quality-thresholds min_stop_words=off."
        )
    beyond = [language for language in others if language in _BEYOND_C4]
    if beyond and thresholds.get("filter_no_terminal_punct"):
        raise TokenmillError(
            "C4's rules keep only lines of three or more words that end like an English sentence, so they would drop "
            f"the text in {', '.join(beyond)}. Set --quality-thresholds filter_no_terminal_punct=off, and for a script "
            "without spaces also min_words_per_line=off."
        )


def thresholds_for(source: Source) -> Thresholds:
    return thresholds_of(source.quality, source.quality_thresholds) if source.quality else {}


def stop_words_for(source: Source) -> list[str]:
    """English keeps its own beside other languages, unless the given ones include some."""
    given, languages = source.stop_words, {language.lower() for language in source.language}
    lacks_english = "en" in languages and len(languages) > 1 and not set(given) & set(ENGLISH_STOP_WORDS)
    return sorted({*given, *(ENGLISH_STOP_WORDS if lacks_english or not given else ())})


def thresholds_of(quality: str, given: Thresholds) -> dict[str, float | None]:
    """Every threshold of a rule set. Those of `given` that belong to other sets are left out."""
    if quality not in RULE_SETS:
        raise TokenmillError(f'There are no quality rules "{quality}". Choose from: {", ".join(RULE_SETS)}.')
    defaults = {rule.threshold: rule.default for rule in RULE_SETS[quality]}
    if "short_line_thr" in defaults:
        defaults[SHORT_LINE_LENGTH] = _SHORT_LINE_CHARACTERS
    if removes_lines(defaults):
        defaults |= _LINE_SETTINGS | {"filter_no_terminal_punct": int(quality == "c4")}
    for name, value in given.items():
        _check_threshold(name, value, list(defaults))
    thresholds = {name: given.get(name, default) for name, default in defaults.items()}
    for subject in ("doc_words", "avg_word_length"):
        least, most = thresholds.get(f"min_{subject}"), thresholds.get(f"max_{subject}")
        if least and most and least > most:
            raise TokenmillError(
                f"min_{subject} ({least:g}) is above max_{subject} ({most:g}), so no document would stay. "
                "Change one of them."
            )
    return thresholds


def _check_threshold(name: str, value: float | None, choices: list[str]) -> None:
    limits = {rule.threshold: rule.most for rule in RULES} | {SHORT_LINE_LENGTH: LONGEST_LINE - 1}
    limits |= {setting: _MOST_LINE_SETTING if usual > 1 else 1 for setting, usual in _LINE_SETTINGS.items()}
    if name not in limits:
        by_reason = [rule.threshold for rule in RULES if rule.reason == name]
        nearest = (by_reason or difflib.get_close_matches(name, choices, n=1, cutoff=0))[0]
        raise TokenmillError(
            f'There is no quality threshold "{name}". Did you mean "{nearest}"? Choose from: {", ".join(choices)}.'
        )
    if value is not None and not (0 <= value <= limits[name] and math.isfinite(value)):
        allowed = "of 0 or more" if limits[name] == math.inf else f"from 0 to {limits[name]:g}"
        raise TokenmillError(f"The quality threshold {name} cannot be {value:g}. Give a number {allowed}, or off.")
    if name == _ANY_LINE.threshold and not value:
        raise TokenmillError(f"{name} cannot be turned off, since a document needs some text. Give 1 or more.")
    if value and value % 1 and (name in _LINE_SETTINGS or name.startswith("filter_")):
        raise TokenmillError(f"The quality threshold {name} cannot be {value:g}. Give a whole number, or off.")


def removes_lines(thresholds: Thresholds) -> bool:
    """Whether C4's rules are among them."""
    return "min_num_sentences" in thresholds


def line_rules_of(thresholds: Thresholds) -> LineRules:
    """Sets without C4's rules are measured with FineWeb's, so that a change between them reads no text."""
    return LineRules._make(int(thresholds.get(name, usual) or 0) for name, usual in _LINE_SETTINGS.items())


def active_rules(thresholds: Thresholds) -> list[tuple[Rule, float]]:
    """The rules that are on, each with its limit."""
    limits = [(rule, thresholds.get(rule.threshold)) for rule in RULES]
    return [(rule, limit) for rule, limit in limits if limit is not None and (limit or not rule.zero_is_off)]


def first_broken_rules(signals: Signals, thresholds: Thresholds) -> np.ndarray:
    """For each document, the place in RULES of the first rule that drops it, or -1."""
    broken = np.full(signals.counts.shape[1], -1, np.int8)
    for rule, limit in reversed(active_rules(thresholds)):
        broken[rule.drops(rule.measure(signals, thresholds), limit)] = RULES.index(rule)
    return broken


def histogram_edges(thresholds: Thresholds) -> dict[str, np.ndarray]:
    """The bins of each signal that a rule looks at. They show its thresholds, and the last takes all that is above."""
    highest: dict[str, float] = {}
    for rule, limit in active_rules(thresholds):
        highest[rule.meaning] = max(highest.get(rule.meaning, 0), limit, rule.default)
    whole_shares = {rule.meaning for rule in RULES if rule.most == 1 and (rule.is_minimum or rule.default >= 0.25)}
    small_counts = {_STOP_WORDS, *(rule.meaning for rule in RULE_SETS["c4"])}
    edges = {}
    for meaning, limit in highest.items():
        if meaning == _WORDS:
            edges[meaning] = np.geomspace(1, 10 ** math.ceil(math.log10(2 * limit)), _BINS + 1)
        elif meaning in small_counts:
            edges[meaning] = np.linspace(0, most := max(2 * math.ceil(limit), 10), min(most, _BINS) + 1)
        else:
            top = 1 if meaning in whole_shares else 4 * limit if limit < 1 else 2 * limit
            edges[meaning] = np.linspace(0, top, _BINS + 1)
    return edges
