"""Real text, and text that splitters get wrong."""

import json
import random
from functools import cache
from pathlib import Path

from hypothesis import strategies as st

SAMPLE = Path(__file__).parents[1] / "data" / "sample.jsonl"

# fmt: off
AWKWARD = [
    " ", " ", " ", "  ", "\t", "\n", "\r", "\r\n", "\n\n", "\x0b", "\x0c", "\x1c", "\x85", "\xa0", "\u2000", "\u2028",
    "\u3000", "\u200b", "\u200d", "\ufeff", "\0", "\x7f", "\ufffd", "\U0010ffff", "\u0378",
    "a", "b", "s", "t", "e", "l", "the", "hello", "A", "L", "S", "RE", "Hello", "é", "ß", "ſ", "K", "İ", "Σ", "ǅ", "ʰ",
    "'", "'", "'s", "'ll", "'LL", "'ve", "’", "/", "//", ".", ",", "(", "=", "<", "_", "-", "$", "``", "#", "##", "▁",
    "1", "23", "4567", "²", "½", "٣", "Ⅳ", "\u0301", "\u0338", "\u0327", "\ufe0f", "\u0600", "\u0d4e", "¨", "ﬁ",
    "ｶ", "ﾞ", "中", "文", "豈", "あ", "ー", "。", "한", "ᄒ", "ᅡ", "ᆫ", "ਪੰਜਾਬੀ", "क़", "्", "ำ", "ж", "Ж", "ب",
    "🦙", "👍🏽", "🇮🇳",
]
# fmt: on


def awkward_texts(*more):
    pieces = st.sampled_from([*AWKWARD, *more, *more, *more]) | st.characters(exclude_categories=["Cs"])
    return st.lists(st.lists(pieces, min_size=1, max_size=14).map("".join), min_size=1, max_size=12)


def shuffled_awkward_texts(count, *more, seed=0):
    """Far more texts than Hypothesis can draw in the time."""
    chooser = random.Random(seed)
    pieces = [*AWKWARD, *more * 4]
    return ["".join(chooser.choices(pieces, k=chooser.randint(1, 12))) for _ in range(count)]


@cache
def sample_texts():
    with SAMPLE.open(encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]
