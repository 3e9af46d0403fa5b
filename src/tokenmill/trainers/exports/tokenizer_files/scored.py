"""A tokenizer in SentencePiece's terms, which llama.cpp shares: tokens with scores, and ▁ for a space.

SentencePiece's BPE has no list of merges. It joins any two neighbours that spell a token, the best score first. So each
token gets the rank of its merge, negated, as its score.
"""

import base64
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from tokenmill.tokenizer.base import Base, TokenizerJson, components
from tokenmill.tokenizer.byte_level import BYTE_TOKENS
from tokenmill.tokenizer.merge_trees import find_builds
from tokenmill.trainers.exports.tokenizer_files.fitting import (
    Misfit,
    TokenType,
    check_plain_bpe,
    quoted,
    step_name,
    tokens_by_id,
)

SPACE_MARK = "▁"
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_PREPEND_MARK = {"type": "Prepend", "prepend": SPACE_MARK}
_SPACE_RUNS = ({"Regex": " {2,}"}, {"Regex": " +"})
_TABLE_STEPS = {"Nmt", "NFC", "NFKC", "Lowercase", "Precompiled"}
_LAST_CHANGED = 0x30000  # no normalizer changes a character from here on
_WHITESPACE = "\t\n\v\f\r\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


@dataclass(frozen=True)
class Spacing:
    """What a tokenizer does to a text before its model sees it."""

    table_steps: list[TokenizerJson]  # the normalizers that replace characters
    adds_prefix: bool
    joins_spaces: bool  # a run of spaces counts as one, and those at the ends as none
    splits_at_whitespace: bool  # every kind of whitespace counts as a space
    cuts_words: bool  # no token reaches across a space
    differences: list[str]


def read_spacing(base: Base) -> Spacing:
    kind = base.spec["model"]["type"]
    if kind not in ("BPE", "Unigram"):
        raise Misfit(f"its model is {kind}, not BPE or Unigram")
    if base.byte_level:
        raise Misfit("its ByteLevel step makes tokens of bytes, where SentencePiece has tokens of characters")
    normalizers, steps = components(base.spec["normalizer"]), components(base.spec["pre_tokenizer"])
    if normalizers in ([_MARK_SPACES], [_PREPEND_MARK, _MARK_SPACES]):
        for step in steps:  # Gemma splits at spaces when there are none left
            if step["type"] != "Split" or step["pattern"] != {"String": " "} or step["invert"]:
                raise Misfit(f"its pre-tokenizer has the step {step_name(step)}")
        return Spacing([], len(normalizers) == 2, False, False, False, [])
    table_steps = [step for step in normalizers if step["type"] in _TABLE_STEPS]
    for step in normalizers:
        if step not in table_steps and step["type"] != "Strip" and not _shortens_spaces(step):
            raise Misfit(f"its normalizer has the step {step_name(step)}")
    if len(table_steps) > 1 and any(step["type"] == "Precompiled" for step in table_steps):
        raise Misfit("its normalizer has other steps beside Precompiled")
    at_whitespace = bool(steps) and steps[0]["type"] == "WhitespaceSplit"
    last, *others = steps[at_whitespace:] or [{"type": "WhitespaceSplit" if steps else "none"}]
    if others or last["type"] != "Metaspace" or last["replacement"] != SPACE_MARK:
        named = step_name(others[0] if last["type"] == "Metaspace" and others else last)
        raise Misfit(f"its pre-tokenizer is {named}, not just a Metaspace step that writes a space as {SPACE_MARK}")
    if at_whitespace and last["prepend_scheme"] != "always":
        raise Misfit("its WhitespaceSplit step drops the spaces, and its Metaspace step does not mark them")
    adds_prefix, joins = last["prepend_scheme"] != "never", at_whitespace or any(map(_shortens_spaces, normalizers))
    differences = []
    if not at_whitespace and (adds_prefix or len(table_steps) < len(normalizers)):
        where = "begins or ends" if len(table_steps) < len(normalizers) else "begins"
        differences.append(f"Text that {where} with a space, which its Metaspace step marks differently.")
    if table_steps:
        differences.append(
            "Text with control characters, or with an unusual stack of marks on one letter: its normalizer "
            f"({', '.join(map(step_name, table_steps))}) becomes a table of replacements."
        )
    if kind == "Unigram":
        differences.append(
            "Text that its Unigram model can split in two ways with the same score, such as a row of dashes or zeros. "
            "The runtime rounds its sums differently, and may choose the other way."
        )
    return Spacing(table_steps, adds_prefix, joins, at_whitespace, at_whitespace or last["split"], differences)


def _shortens_spaces(step: TokenizerJson) -> bool:
    return step["type"] == "Replace" and step["pattern"] in _SPACE_RUNS and step["content"] in (" ", SPACE_MARK)


def scored_tokens(base: Base, spacing: Spacing) -> list[tuple[str, float, TokenType]]:
    """By id. Every special token is of the type CONTROL."""
    model = base.spec["model"]
    types = dict.fromkeys(BYTE_TOKENS if model["byte_fallback"] else [], TokenType.BYTE)
    if missing := types.keys() - base.token_ids().keys():
        raise Misfit(f"its model falls back to bytes, but has no token {min(missing)}")
    for token in base.spec["added_tokens"]:
        types[token["content"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if base.unknown_token is not None:
        types[base.unknown_token] = TokenType.UNKNOWN
    scores = _merge_scores(model, types) if model["type"] == "BPE" else dict(model["vocab"])
    entries = []
    for token_id, token in enumerate(tokens_by_id(base)):
        if token is None:
            entries.append((f"<unused id {token_id}>", 0.0, TokenType.UNUSED))
        elif token in types:
            entries.append((token, 0.0, types[token]))
        elif spacing.cuts_words and SPACE_MARK in token[1:]:
            raise Misfit(f"its Metaspace step cuts at spaces, yet the token {quoted(token)} reaches across one")
        else:
            entries.append((token, scores[token], TokenType.NORMAL))
    return entries


def _merge_scores(model: TokenizerJson, types: dict[str, TokenType]) -> dict[str, float]:
    check_plain_bpe(model)
    if not model["byte_fallback"] and not model["fuse_unk"]:
        raise Misfit("its BPE model gives an unknown token for each unknown character, not one for a run (fuse_unk)")
    if any(types.get(part) in (TokenType.BYTE, TokenType.UNKNOWN) for merge in model["merges"] for part in merge):
        raise Misfit("its BPE model merges byte tokens or the unknown token")
    scores = {}
    for token, build in find_builds(model).items():
        if build.rank is None and build.length > 1 and types.get(token, TokenType.BYTE) == TokenType.BYTE:
            if len(build.parts) == 2:
                raise Misfit(
                    f"its BPE model has no merge for the token {quoted(token)}, and the runtime would make one"
                )
            if model["ignore_merges"] and token not in types:
                raise Misfit(f"its BPE model reaches the token {quoted(token)} only through ignore_merges")
        scores[token] = -float(len(model["merges"]) if build.rank is None else build.rank)
    return scores


def replacement_table(spacing: Spacing) -> bytes:
    """The normalizer as SentencePiece stores it: a compiled table from characters, or short runs of them, to text."""
    import sentencepiece
    from sentencepiece.sentencepiece_model_pb2 import NormalizerSpec  # type: ignore[attr-defined]

    from tokenmill.tokenizer.words.reference import build

    steps = spacing.table_steps
    if steps and steps[0]["type"] == "Precompiled":
        return base64.b64decode(steps[0]["precompiled_charsmap"] or "")
    if not steps and not spacing.splits_at_whitespace:
        return b""
    sentencepiece.set_min_log_level(2)
    pipeline = {"normalizer": {"type": "Sequence", "normalizers": steps}}
    normalize = build(pipeline, {"type": "BPE", "vocab": {}, "merges": []}).normalizer.normalize_str
    # SentencePiece's own table for NFKC lists the runs of characters that compose.
    runs = [old for old, _ in sentencepiece.SentencePieceNormalizer(rule_name="nfkc").Decompile() if len(old) > 1]
    characters = map(chr, [*range(1, 0xD800), *range(0xE000, _LAST_CHANGED)])
    spaces = dict.fromkeys(map(ord, _WHITESPACE), " ") if spacing.splits_at_whitespace else {}
    olds = dict.fromkeys([*characters, *runs, *_stacked_marks()])
    changes = [(old, new) for old in olds if (new := normalize(old).translate(spaces)) != old]
    compiled = sentencepiece.SentencePieceNormalizer(norm_map=changes).serialized_normalizer_spec()
    return NormalizerSpec.FromString(compiled).precompiled_charsmap


def _stacked_marks() -> Iterator[str]:
    """A normalizer sorts the marks on a letter, and people type them in any order: Arabic's shadda before its vowel."""
    for start in range(0x580, 0x1080, 0x80):  # the scripts from Hebrew to Myanmar
        yield from map("".join, permutations(filter(unicodedata.combining, map(chr, range(start, start + 0x80))), 2))
    hebrew_points = filter(unicodedata.combining, map(chr, range(0x5B0, 0x5C3)))
    yield from map("".join, permutations(hebrew_points, 3))
