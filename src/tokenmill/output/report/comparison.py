"""Measured tokenizers in words and table cells, for the terminal and the page alike."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Final

from tokenmill.output.report.facts import Extent, Measures, Quality
from tokenmill.units import format_bytes
from tokenmill.wording import counted, format_share, shorten

MEASURES = {
    "Bytes/token": "UTF-8 bytes of text per token. Higher is better: the same text costs fewer tokens.",
    "Tokens/word": "Tokens per run of characters between spaces. It means little for a script without spaces.",
    "Unknown": "The share of tokens that are the unknown token, each of which loses text.",
    "Byte fallback": "The share of tokens that are raw bytes, not whole characters.",
    "Round trip": "The share of documents that decode to exactly their text.",
    "Unused": "The share of the vocabulary that the sample never uses. It falls as the sample grows.",
    "Length": "Tokens per document: median, 90th and 99th percentile. A long document's is estimated from its start.",
}
MEASURE_COLUMNS = (*list(MEASURES)[:-1], "Length p50", "Length p90", "Length p99")
_LOSSY_UNKNOWN_SHARE = 0.01
_LEAST_ROUND_TRIP_SHARE = 0.99
_GENERIC_NAMES = ("", "tokenizer", "tokenizer.json")


def is_lossy(measures: Measures) -> bool:
    """One unknown token can stand for a whole sentence, so such a tokenizer's few tokens are no merit."""
    return measures["unknown_share"] >= _LOSSY_UNKNOWN_SHARE


def changes_text(measures: Measures) -> bool:
    """Dropping capitals, accents or spaces saves tokens too."""
    return measures["round_trip_share"] < _LEAST_ROUND_TRIP_SHARE


def is_best(measures: Measures, group: Sequence[Measures]) -> bool:
    fair = [other["bytes_per_token"] for other in group if not is_lossy(other)]
    return not (is_lossy(measures) or changes_text(measures)) and measures["bytes_per_token"] == max(fair) > min(fair)


def verdict(quality: Quality) -> str:
    named = zip((tokenizer["overall"] for tokenizer in quality["tokenizers"]), tokenizer_names(quality), strict=True)
    ranked = sorted((entry for entry in named if not is_lossy(entry[0])), key=lambda entry: entry[0]["tokens"])
    several = len(quality["tokenizers"]) > 1
    if not ranked:
        return f"{'Each' if several else 'The'} tokenizer loses text to unknown tokens."
    (best, name), *others = ranked
    warning = ""
    if changes_text(best):
        warning = f" But it is lossy: {format_share(best['round_trip_share'])} of the documents survive a round trip."
    if not others and several:
        return f"Only {name} has under {_LOSSY_UNKNOWN_SHARE:.0%} unknown tokens.{warning}"
    if not others:
        return f"{name} gets {best['bytes_per_token']:.2f} bytes per token.{warning}"
    runner_up, other_name = others[0]
    if best["tokens"] == runner_up["tokens"]:
        return f"{name} and {other_name} need the same number of tokens."
    saved = format_share(1 - best["tokens"] / runner_up["tokens"], 1)
    return f"{name} needs {saved} fewer tokens than {other_name}.{warning}"


def provenance(quality: Quality) -> str:
    size = _extent(quality["overall"])
    if quality["held_out"]:
        return f"Measured on {size} of held-out text."
    if quality.get("split") == "validation":
        return f"Measured on {size} of the validation split, held out by any run with the same --validation and --seed."
    if quality["held_out"] is None:
        return f"Measured on {size}. If a tokenizer was trained on these sources, repeat that run's --validation here."
    return f"Measured on {size} of training text, which flatters a tokenizer. Use --validation 0.01 to hold text out."


def groups(quality: Quality) -> list[tuple[str, str, Sequence[Measures]]]:
    """For each source, after all of them together: its name, the size of its sample, and each tokenizer's measures."""
    tokenizers = quality["tokenizers"]
    found: list[tuple[str, str, Sequence[Measures]]] = [
        (source["name"], _extent(source), [tokenizer["sources"][index] for tokenizer in tokenizers])
        for index, source in enumerate(quality["sources"])
    ]
    together = ("All sources", _extent(quality["overall"]), [tokenizer["overall"] for tokenizer in tokenizers])
    return [together, *found] if len(found) > 1 else found


def tokenizer_names(quality: Quality) -> list[str]:
    names = _fitted([tokenizer["name"] for tokenizer in quality["tokenizers"]], 32)
    return [
        f"{name} ({tokenizer['vocab_size']:,})" for name, tokenizer in zip(names, quality["tokenizers"], strict=True)
    ]


def short_names(quality: Quality) -> list[str]:
    """The last part of each path or Hub id, where that tells the tokenizers apart."""
    names = [tokenizer["name"] for tokenizer in quality["tokenizers"]]
    tails = [PurePath(name).name for name in names]
    telling = [tails.count(tail) == 1 and tail not in _GENERIC_NAMES for tail in tails]
    return _fitted([tail if tells else name for name, tail, tells in zip(names, tails, telling, strict=True)], 28)


def _fitted(names: list[str], most: int) -> list[str]:
    """Names of at most `most` characters. Each keeps the place where it departs from the name that is most like it."""
    fitted = []
    for name in names:
        shared = max((len(os.path.commonprefix([name, other])) for other in names if other != name), default=0)
        # It starts at a folder if the difference then still shows, and else at a word.
        starts = [match.end() for mark in (r"[/\\]", r"[\W_]") for match in re.finditer(mark, name[:shared])]
        start = next((start for start in starts if shared - start < most // 2), max(shared - most // 4, 0))
        if len(name) <= most or not start:
            fitted.append(shorten(name, most))
        else:
            rest = name[start:]
            fitted.append(f"…{rest}" if len(rest) < most else f"…{rest[: most - 2]}…")
    return fitted


def measure_cells(measures: Measures) -> list[str]:
    shares: Final = ("unknown_share", "byte_fallback_share", "round_trip_share", "unused_share")
    return [
        f"{measures['bytes_per_token']:.2f}",
        f"{measures['tokens_per_word']:.2f}",
        *(format_share(measures[share], 1) for share in shares),
        *(f"{length:,}" for length in measures["length_percentiles"].values()),
    ]


def _extent(sample: Extent) -> str:
    return f"{format_bytes(sample['bytes'])} from {counted(sample['documents'], 'document')}"
