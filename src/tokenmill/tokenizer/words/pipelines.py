"""The families of pipelines. Each has its classes of characters, its safe cuts and, on tier 1, its scanner."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from string import ascii_uppercase

import numpy as np

from tokenmill.core.kernels import characters as kinds
from tokenmill.core.kernels.characters import Classify, by_patterns, combining
from tokenmill.tokenizer.base import TokenizerJson
from tokenmill.tokenizer.words import safe_cuts, scanners
from tokenmill.tokenizer.words.reference import WordFinder, normalizing_with

SPACE_MARK = "▁"
_MARKED_SPACES = {ord(" "): SPACE_MARK}
_PATTERN_CLASSES = {
    kinds.SPACE: " ",
    kinds.LINE_END: r"[\r\n]",
    kinds.BLANK: r"\s",
    kinds.DIGIT: r"\p{N}",
    kinds.APOSTROPHE: "'",
}
_O200K_CLASSES = _PATTERN_CLASSES | {
    kinds.SLASH: "/",
    kinds.LOWER: r"\p{Ll}",
    kinds.UPPER: r"[\p{Lu}\p{Lt}]",
    kinds.CASELESS: r"\p{L}",
    kinds.MARK: r"\p{M}",
}
_FREE_CLASSES = (6, 7, 8, 9, 10, 12, 13, 14, 15)  # those that the cuts of SentencePiece take for scripts
_SCRIPTS = (
    r"\p{Latin}",
    r"[\p{Han}\p{Hiragana}\p{Katakana}\x{30FC}]",
    r"\p{Cyrillic}",
    r"\p{Greek}",
    r"\p{Arabic}",
    r"\p{Hebrew}",
    r"\p{Hangul}",
    r"\p{Devanagari}",
    r"\p{L}",  # all the others, as one
)
_SENTENCEPIECE_CLASSES = {
    kinds.SPACE: f"[ {SPACE_MARK}]",
    kinds.BLANK: r"[\t\r\n]",
    kinds.DIGIT: r"\p{Nd}",
    kinds.MARK: r"[\p{M}\x{200C}\x{200D}]",
    kinds.SYMBOL: r"\P{L}",
} | dict(zip(_FREE_CLASSES, _SCRIPTS, strict=True))


@dataclass(frozen=True)
class Family:
    name: str
    classify: Classify | None
    safe_cuts: Callable[[], np.ndarray] | None
    scanner: int = scanners.NONE
    digits: int = 0
    word_prefix: str = ""
    spelling: dict[int, str] = field(default_factory=dict)  # what the normalizer makes of ASCII characters
    steps: list[TokenizerJson] = field(default_factory=list)  # for a `PatternChunker`, in place of classes and cuts
    later_steps: list[TokenizerJson] = field(default_factory=list)  # for one that cuts the spelled words again


def gpt2() -> Family:
    classify = partial(_all_plain, _PATTERN_CLASSES | {kinds.LOWER: r"\p{L}"}, kinds.SYMBOL)
    return Family("GPT-2 pattern", classify, safe_cuts.gpt2, scanners.GPT2)


def llama3(digits: int, letter: str = r"\p{L}") -> Family:
    classify = partial(_all_plain, _PATTERN_CLASSES | {kinds.LOWER: letter}, kinds.SYMBOL)
    return Family("Llama 3 pattern", classify, partial(safe_cuts.llama3, digits), scanners.LLAMA3, digits)


def o200k() -> Family:
    classify = partial(_all_plain, _O200K_CLASSES, kinds.SYMBOL)
    return Family("o200k pattern", classify, safe_cuts.o200k, scanners.O200K, 3)


def compiled_patterns(steps: list[TokenizerJson], rest: list[TokenizerJson] | None) -> Family:
    """`rest` is None if `tokenizers` does it. Else its first step only spells, and the others are compiled too."""
    family = Family("compiled pattern", None, None, scanners.NONE if rest is None else scanners.WHOLE, steps=steps)
    if not rest:
        return family
    if rest[0]["type"] == "ByteLevel":
        return replace(family, word_prefix=" " * rest[0]["add_prefix_space"], later_steps=rest[1:])
    prefix = SPACE_MARK * (rest[0]["prepend_scheme"] == "always")
    return replace(family, word_prefix=prefix, spelling=_MARKED_SPACES, later_steps=rest[1:])


def sentencepiece(marks_spaces: bool) -> Family:
    spelling = _MARKED_SPACES if marks_spaces else {}
    classify = partial(_all_plain, _SENTENCEPIECE_CLASSES, kinds.LOWER)
    return Family("SentencePiece words", classify, safe_cuts.sentencepiece, scanners.WHOLE, spelling=spelling)


def metaspace() -> Family:
    classify = partial(_all_plain, {kinds.SPACE: f"[ {SPACE_MARK}]"}, kinds.LOWER)
    return Family(SPACE_MARK, classify, safe_cuts.before_each_space, scanners.WHOLE, spelling=_MARKED_SPACES)


def _all_plain(patterns: dict[int, str], default: int, characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
    return by_patterns(patterns, default, characters), np.ones(len(characters), np.bool_)


def delimited(name: str, pipeline: TokenizerJson, word_prefix: str) -> Family:
    """For a normalizer that works on each character, and a pre-tokenizer that drops whitespace."""
    find_words = WordFinder(pipeline)
    lowers = find_words.lists(["A"]) == [[f"{word_prefix}a".encode()]]
    spelling = {ord(capital): capital.lower() for capital in ascii_uppercase} if lowers else {}
    classify = partial(_by_trial, find_words, word_prefix, spelling)
    return Family(name, classify, safe_cuts.delimited, scanners.DELIMITED, word_prefix=word_prefix, spelling=spelling)


def _by_trial(
    find_words: WordFinder, prefix: str, spelling: dict[int, str], characters: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Tries each character between two letters, and before a space."""

    def words(*texts: str) -> list[bytes]:
        return [(prefix + text.translate(spelling)).encode() for text in texts]

    between, before_space, alone = (
        find_words.lists([form.format(c) for c in characters]) for form in ("a{}b", "{} b", "{}")
    )
    classes = []
    for index, (character, combines) in enumerate(zip(characters, combining(characters), strict=True)):
        if before_space[index] != alone[index] + words("b"):
            classes.append(kinds.STICKY)
        elif character in " \t\r\n" and between[index] == words("a", "b"):
            classes.append(kinds.SPACE)
        elif combines or alone[index] != words(character):
            classes.append(kinds.UNSURE)
        elif between[index] == words(f"a{character}b"):
            classes.append(kinds.LOWER)
        else:
            classes.append(kinds.SYMBOL if between[index] == words("a", character, "b") else kinds.UNSURE)
    return np.array(classes), np.isin(classes, (kinds.SPACE, kinds.LOWER, kinds.SYMBOL))


def at_whitespace(normalizer: TokenizerJson | None) -> Family:
    """Tier 2, where the first pre-tokenizer drops whitespace."""
    find_words = WordFinder({"normalizer": normalizer, "pre_tokenizer": {"type": "WhitespaceSplit"}})
    return Family("cuts at whitespace", partial(_by_trial, find_words, "", {}), safe_cuts.delimited)


def before_spaces(normalizers: list[TokenizerJson]) -> Family:
    """Tier 2, where a space that follows a word begins another."""
    classify = partial(_by_what_stays, normalizing_with(normalizers))
    return Family("cuts before spaces", classify, safe_cuts.between_word_and_space)


def _by_what_stays(normalize: Callable[[str], str], characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
    classes = []
    for character, combines in zip(characters, combining(characters), strict=True):
        normalized = normalize(character)
        ends_word = normalized[-1:].strip(f" {SPACE_MARK}").strip() != ""
        if character == " ":
            classes.append(kinds.SPACE)
        elif not ends_word or normalize(f"{character} b") != normalized + normalize(" b"):
            classes.append(kinds.UNSURE)
        else:
            classes.append(kinds.MARK if combines else kinds.LOWER)
    return np.array(classes), np.zeros(len(characters), np.bool_)
