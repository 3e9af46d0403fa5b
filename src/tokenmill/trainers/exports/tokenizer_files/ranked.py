"""Byte-level BPE, which tiktoken and llama.cpp hold: how it splits text, and what its vocabulary lacks."""

import re
from typing import NamedTuple

from tokenmill.tokenizer import patterns
from tokenmill.tokenizer.base import Base, TokenizerJson, components
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS
from tokenmill.trainers.exports.tokenizer_files.fitting import (
    Misfit,
    added_token_differences,
    check_own_words,
    check_plain_bpe,
    step_name,
)


class KnownSplit(NamedTuple):
    pattern: str  # one regular expression whose matches are the words
    # llama.cpp's name for it, by whether that name also takes a word that is a token as it is (`ignore_merges`).
    gguf_names: dict[bool, str]


_DIGIT, _NUMBER = r"\p{N}", r"\p{N}+"
_THOUSANDS = r"(?=(\d{3})+(?!\d))"
_QWEN_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A digit ends the text as far as the second step can see, so spaces before one stay together.
_DIGITS_THEN_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"
_LLAMA3_NAMES = {True: "llama-bpe", False: "smaug-bpe"}

# By the patterns that a tokenizer cuts with, one after the other.
KNOWN_SPLITS: dict[tuple[str, ...], KnownSplit] = {
    (patterns.GPT2,): KnownSplit(patterns.GPT2, {False: "gpt-2"}),
    (patterns.LLAMA3,): KnownSplit(patterns.LLAMA3, _LLAMA3_NAMES),
    (patterns.CL100K,): KnownSplit(patterns.CL100K, _LLAMA3_NAMES),
    (patterns.QWEN,): KnownSplit(patterns.QWEN, {False: "qwen2"}),
    (_QWEN_WITH_MARKS,): KnownSplit(_QWEN_WITH_MARKS, {False: "qwen35"}),
    (patterns.O200K,): KnownSplit(patterns.O200K, {False: "gpt-4o"}),
    (patterns.MULTILINGUAL,): KnownSplit(patterns.MULTILINGUAL, {}),
    (_DIGIT, patterns.GPT2): KnownSplit(_DIGITS_THEN_GPT2, {False: "smollm"}),
    (_NUMBER, _THOUSANDS): KnownSplit(r"\P{N}+|\p{N}(?:(?!(?:\d{3})+(?!\d))\p{N})*", {False: "superbpe"}),
    (): KnownSplit(r"[\s\S]+", {}),
}
# Keyboards for Devanagari, Bengali, Gurmukhi and Odia give a letter with its nukta as one character, which NFC splits.
# Hebrew's dagesh and Arabic's shadda are typed before the vowel, and NFC puts them after it.
_TYPED_OTHERWISE = re.compile(r"[\u093c\u09bc\u0a3c\u0b3c\u05bc\u0651]")
_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}


def split_patterns(base: Base) -> tuple[str, ...]:
    """The patterns that cut text into words, in their order. Refuses any other step, and any other kind of model."""
    model, steps = base.spec["model"], components(base.spec["pre_tokenizer"])
    if model["type"] != "BPE":
        raise Misfit(f"its model is {model['type']}, not byte-level BPE")
    if not base.byte_level:
        raise Misfit("its BPE model works on characters, with no ByteLevel step")
    check_plain_bpe(model)
    for step in components(base.spec["normalizer"]):
        if step["type"] != "NFC":
            raise Misfit(f"its normalizer has the step {step_name(step)}")
    if steps[-1]["type"] != "ByteLevel":
        raise Misfit(f"its pre-tokenizer has the step {step_name(steps[-1])} after ByteLevel")
    if steps[-1]["add_prefix_space"]:
        raise Misfit("its ByteLevel step puts a space before the text (add_prefix_space)")
    return (*map(_pattern_of, steps[:-1]), *[patterns.GPT2] * steps[-1]["use_regex"])


def _pattern_of(step: TokenizerJson) -> str:
    if step["type"] == "Digits":
        return _DIGIT if step["individual_digits"] else _NUMBER
    if step["type"] == "Split" and (pattern := step["pattern"].get("Regex")):
        # Keeping only the matches is the same as isolating them if they cover the text, as the known patterns do.
        keeps_matches = (step["behavior"], step["invert"]) == ("Removed", True) and (pattern,) in KNOWN_SPLITS
        if step["behavior"] == "Isolated" or keeps_matches:
            return pattern
    raise Misfit(f"its pre-tokenizer has the step {step_name(step)}")


def byte_level_differences(base: Base, on_missing_byte: str) -> list[str]:
    """`on_missing_byte` says what the runtime does with a byte that has no token."""
    found = added_token_differences(base)
    if components(base.spec["normalizer"]):
        check_own_words(base, _TYPED_OTHERWISE.search, "they are not typed in NFC, and the runtime has no normalizer")
        found.append('Text that its NFC normalizer would change. Apply unicodedata.normalize("NFC", text) first.')
    vocab = base.spec["model"]["vocab"]
    if missing := [byte for byte in range(256) if BYTE_CHARACTERS[byte] not in vocab and byte not in _NEVER_IN_UTF8]:
        listed = " ".join(f"{byte:02X}" for byte in missing[:12]) + " …" * (len(missing) > 12)
        found.append(f"Text with one of the bytes that have no token ({listed}): {on_missing_byte}.")
    return found
