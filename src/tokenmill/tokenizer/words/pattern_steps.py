"""The steps of a pre-tokenizer as patterns, and a chunker for as many of the first ones as compile."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

import numpy as np

from tokenmill.tokenizer import patterns
from tokenmill.tokenizer.base import TokenizerJson, dump_spec
from tokenmill.tokenizer.words.bimachines import PatternStep
from tokenmill.tokenizer.words.pattern_chunker import PatternChunker
from tokenmill.tokenizer.words.reference import WordFinder, build
from tokenmill.tokenizer.words.regex_syntax import (
    Choice,
    OneOf,
    OutsideSubset,
    Repeat,
    Series,
    literal,
    named_characters,
    parse,
)

_KINDS = ("Split", "Digits", "Punctuation", "WhitespaceSplit", "Whitespace", "BertPreTokenizer", "CharDelimiterSplit")
_JOINED, _ALONE, _DROPPED = range(3)


@dataclass(frozen=True)
class _Tried(OneOf):
    """The characters that meet one fate between letters, under the pre-tokenizer `source`, a JSON text.

    Steps without a pattern go by Rust's Unicode tables, which are not Oniguruma's.
    """

    fate: int = _ALONE

    def holds(self, characters: Sequence[str]) -> np.ndarray:
        cut = build({"pre_tokenizer": json.loads(self.source)}, {"type": "BPE", "vocab": {}, "merges": []})
        fates = np.full(3 * len(characters) + 2, _DROPPED)
        for _, (start, end) in cut.pre_tokenizer.pre_tokenize_str("aa".join(["", *characters, ""])):
            fates[start:end] = _ALONE if end - start == 1 else _JOINED
        return fates[2::3] == self.fate


def compiled_steps(steps: list[TokenizerJson]) -> tuple[list[TokenizerJson], list[TokenizerJson], str]:
    """The first steps, which `chunker_of` takes; the rest; and the reason, if a pattern was refused."""
    steps = [part for step in steps for part in _apart(step)]
    reason = ""
    for count in range(len(list(takewhile(lambda step: step["type"] in _KINDS, steps))), 0, -1):
        try:
            chunker_of(steps[:count])
        except OutsideSubset as error:
            reason = f"its pattern {error}"
        else:
            return steps[:count], steps[count:], reason
    return [], steps, reason


def _apart(step: TokenizerJson) -> list[TokenizerJson]:
    """A step that both cuts and spells, as one that cuts and one that spells."""
    if step["type"] == "ByteLevel" and step["use_regex"] and not step["add_prefix_space"]:
        return [_split(patterns.GPT2, "Isolated"), step | {"use_regex": False}]
    if step["type"] == "Metaspace" and step["split"]:
        return [_split(f"[ {literal(step['replacement']).source}]", "MergedWithNext"), step | {"split": False}]
    return [step]


def _split(pattern: str, behavior: str) -> TokenizerJson:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def chunker_of(steps: list[TokenizerJson]) -> PatternChunker:
    return _shared_chunker(dump_spec({"steps": steps}))


@lru_cache(maxsize=4)
def _shared_chunker(spec: str) -> PatternChunker:
    steps = json.loads(spec)["steps"]
    named = [name for step in steps for text in step.get("pattern", {}).values() for name in named_characters(text)]
    find_words = WordFinder({"normalizer": None, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}})
    return PatternChunker([cut for step in steps for cut in _cuts_of(step)], named, find_words)


def _cuts_of(step: TokenizerJson) -> list[PatternStep]:
    def tried(fate: int, **changes: object) -> _Tried:
        return _Tried(dump_spec(step | changes), fate=fate)

    match step:
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            return [PatternStep(parse(pattern), step["behavior"], step["invert"])]
        case {"type": "Split", "pattern": {"String": text}}:
            return [PatternStep(Series(tuple(map(literal, text))), step["behavior"], step["invert"])]
        case {"type": "CharDelimiterSplit"}:
            return [PatternStep(literal(step["delimiter"]), "Removed")]
        case {"type": "Digits"}:
            return [PatternStep(tried(_ALONE), "Isolated" if step["individual_digits"] else "Contiguous")]
        case {"type": "Punctuation"}:
            return [PatternStep(tried(_ALONE, behavior="Isolated"), step["behavior"])]
        case {"type": "Whitespace"}:
            runs = Choice((Repeat(tried(_JOINED), 1, None), Repeat(tried(_ALONE), 1, None)))
            return [PatternStep(runs, "Removed", invert=True)]
    return [
        PatternStep(tried(_DROPPED), "Removed"),
        *[PatternStep(tried(_ALONE))] * (step["type"] == "BertPreTokenizer"),
    ]
