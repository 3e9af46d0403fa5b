"""For llama.cpp: a GGUF file that holds a vocabulary and no weights."""

import re
import tempfile
import unicodedata
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from gguf import GGUFWriter

from tokenmill.tokenizer.base import Base, components
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS
from tokenmill.tokenizer.merge_trees import find_builds
from tokenmill.trainers.exports.tokenizer_files.fitting import (
    Exported,
    Misfit,
    TokenType,
    added_token_differences,
    check_no_added_word,
    check_own_words,
    markers,
    quoted,
    tokens_by_id,
)
from tokenmill.trainers.exports.tokenizer_files.ranked import KNOWN_SPLITS, byte_level_differences, split_patterns
from tokenmill.trainers.exports.tokenizer_files.scored import read_spacing, replacement_table, scored_tokens

GGUF_NAME = "tokenizer.gguf"
_ARCHITECTURE = "llama"  # the file has to name one, but without weights it has no effect
# llama.cpp takes tokens that are spelled like these for special ones, whatever their type in the file.
_LOOKS_SPECIAL = re.compile(
    r"</s>|<eos>|[▁_]?<(EOT|MID|PAD|PRE|REPO|SUF)>|\[(EOS|EOT|PAD)\]|<\|\w+\|>|<(fim[-_]|end_of_|reponame)\w*>"
)
_SELECTORS = "\ufe0e\ufe0f\u20e3"  # marks that belong to emoji


def _is_cut_by_gpt_4o(text: str) -> bool:
    has_mark = any(unicodedata.category(letter)[0] == "M" and letter not in _SELECTORS for letter in text)
    return has_mark or any(first.isupper() and first > "Z" and "A" <= then <= "Z" for first, then in pairwise(text))


# The patterns that llama.cpp only approximates: the tokens that show it, the text that differs, and why.
_APPROXIMATED: dict[str, tuple[Callable[[str], object], str, str]] = {
    "gpt-4o": (
        _is_cut_by_gpt_4o,
        "Text with capitals outside A to Z inside a word, or with combining marks such as Indic vowel signs",
        "llama.cpp's gpt-4o cuts a word at a combining mark, and after a capital outside A to Z",
    ),
    "superbpe": (
        re.compile(r"[^\D0-9]{2}").search,
        "Numbers with digits other than 0 to 9, such as ٣",
        "llama.cpp splits only the digits 0 to 9 into threes",
    ),
}


def convert(base: Base) -> Exported:
    writer = GGUFWriter(None, _ARCHITECTURE)
    differences = _add_byte_level(writer, base) if base.byte_level else _add_scored(writer, base)
    if tokens := sorted(filter(_LOOKS_SPECIAL.fullmatch, base.token_ids().keys() - set(base.added_tokens))):
        differences.append(
            f"Text that holds {quoted(tokens[0])}, an ordinary token that it may take for a special one."
        )
    _add_roles(writer, base)
    if templates := base.config.get("chat_template"):
        named = isinstance(templates, dict) and [{"name": name, "template": text} for name, text in templates.items()]
        writer.add_chat_template(named or templates)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, GGUF_NAME)
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Exported({GGUF_NAME: path.read_bytes()}, differences)


def _add_byte_level(writer: GGUFWriter, base: Base) -> list[str]:
    model, name = base.spec["model"], _pattern_name(base)
    if not model["merges"]:
        raise Misfit("its BPE model has no merges, which llama.cpp requires")
    is_special = {token["content"]: token["special"] for token in base.spec["added_tokens"]}
    types = {token: TokenType.CONTROL if special else TokenType.USER_DEFINED for token, special in is_special.items()}
    tokens = tokens_by_id(base)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([token or f"[PAD{token_id}]" for token_id, token in enumerate(tokens)])
    writer.add_token_types([int(types.get(token, TokenType.NORMAL) if token else TokenType.UNUSED) for token in tokens])
    # Of a merge that is listed twice, `tokenizers` takes the last and llama.cpp the first.
    merges = dict.fromkeys(f"{left} {right}" for left, right in reversed(model["merges"]))
    writer.add_token_merges(list(reversed(merges)))
    differences = byte_level_differences(base, "llama.cpp does not merge across it")
    if name in _APPROXIMATED:
        shows_it, text, cause = _APPROXIMATED[name]
        check_own_words(base, shows_it, cause)
        differences.append(f"{text}: {cause}.")
    return differences


def _pattern_name(base: Base) -> str:
    """The value of `tokenizer.ggml.pre`. llama.cpp cannot read a pattern from a file: it only knows some by name."""
    model, cuts = base.spec["model"], split_patterns(base)
    names = KNOWN_SPLITS[cuts].gguf_names if cuts in KNOWN_SPLITS else {}
    if not names:
        steps = f"its Split pattern {' and '.join(map(quoted, cuts))}" if cuts else "a ByteLevel step with no pattern"
        raise Misfit(f"llama.cpp knows patterns only by name, and has none for {steps}")
    if model["ignore_merges"] in names:
        return names[model["ignore_merges"]]
    added, is_spelled = set(base.added_tokens), frozenset(BYTE_CHARACTERS).issuperset
    for token, build in find_builds(model).items():
        if build.rank is None and build.length > 1 and token not in added and is_spelled(token):
            raise Misfit(
                f"its BPE model reaches {quoted(token)} only through ignore_merges, which {names[False]} lacks"
            )
    return names[False]


def _add_scored(writer: GGUFWriter, base: Base) -> list[str]:
    spacing, model = read_spacing(base), base.spec["model"]
    differences = [*spacing.differences, *added_token_differences(base)]
    if model["type"] == "BPE":
        if not model["byte_fallback"]:
            raise Misfit("its BPE model has neither a ByteLevel step nor byte fallback")
        if spacing.table_steps or spacing.joins_spaces:
            step = (spacing.table_steps or components(base.spec["normalizer"]) or [{"type": "WhitespaceSplit"}])[0]
            raise Misfit(f"it has the step {step['type']}, and llama.cpp does not normalize text for BPE")
    elif model["byte_fallback"] or base.unknown_token is None:
        raise Misfit("its Unigram model falls back to bytes or has no unknown token, unlike llama.cpp's")
    if spacing.adds_prefix and not spacing.splits_at_whitespace and base.spec["pre_tokenizer"] and base.added_tokens:
        check_no_added_word(base, base.added_tokens, "llama.cpp always puts a space after it")
        differences.append("Text that follows an added token, where llama.cpp always puts a space.")
    tokens, scores, types = zip(*scored_tokens(base, spacing), strict=True)
    writer.add_tokenizer_model("llama" if model["type"] == "BPE" else "t5")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(list(tokens))
    writer.add_token_scores([float(score) for score in scores])
    writer.add_token_types([int(kind) for kind in types])
    writer.add_add_space_prefix(spacing.adds_prefix)
    writer.add_remove_extra_whitespaces(spacing.joins_spaces)
    if table := replacement_table(spacing):
        writer.add_precompiled_charsmap(table)
    return differences


def _add_roles(writer: GGUFWriter, base: Base) -> None:
    """llama.cpp can put one BOS before a text and one EOS after it, so the markers decide which tokens those are."""
    ids, (prefix, suffix) = base.token_ids(), markers(base)
    if len(prefix) > 1 or len(suffix) > 1:
        raise Misfit("its post-processor puts several markers before or after a text")
    roles = {role: ids.get(base.config.get(f"{role}_token", "")) for role in ("bos", "eos", "unk", "pad", "mask")}
    roles["unk"] = ids.get(base.unknown_token or "", roles["unk"])
    roles["eos"] = suffix[0] if suffix else roles["eos"]
    # Without a BOS, llama.cpp would take an ordinary token for one.
    roles["bos"] = prefix[0] if prefix else roles["eos"] if roles["bos"] is None else roles["bos"]
    for role, token_id in roles.items():
        if token_id is not None:
            getattr(writer, f"add_{role}_token_id")(token_id)
    writer.add_add_bos_token(bool(prefix))
    writer.add_add_eos_token(bool(suffix))
