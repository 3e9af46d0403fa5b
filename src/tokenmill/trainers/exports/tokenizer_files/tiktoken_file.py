"""For tiktoken: a file of ranks, and beside it the pattern and the special tokens.

tiktoken has no list of merges. It joins any two neighbours that spell a token, the lowest id first. That is the same as
following the merges if every token is reached by them, and the ids are in the order of the merges.
"""

import base64
import hashlib
import json
from itertools import pairwise

from tokenmill.tokenizer.base import Base, parse_backend
from tokenmill.tokenizer.byte_level import BYTE_CHARACTERS, unspell_bytes
from tokenmill.tokenizer.merge_trees import find_builds
from tokenmill.trainers.exports.tokenizer_files.fitting import (
    Exported,
    Misfit,
    check_own_words,
    is_word,
    markers,
    quoted,
)
from tokenmill.trainers.exports.tokenizer_files.ranked import KNOWN_SPLITS, byte_level_differences, split_patterns

RANKS_NAME = "tokenizer.tiktoken"
SETTINGS_NAME = "tokenizer.tiktoken.json"
SETTINGS_FORMAT = 1


def convert(base: Base) -> Exported:
    cuts = split_patterns(base)
    differences = byte_level_differences(base, "tiktoken fails on it")
    tokens = _ranks(base)
    if cuts in KNOWN_SPLITS:
        pattern = KNOWN_SPLITS[cuts].pattern
    elif len(cuts) == 1:
        # tiktoken drops what lies between the matches, so a second alternative takes that.
        pattern = rf"(?:{cuts[0]})|(?:(?!{cuts[0]})[\s\S])+"
        _check_in_tiktoken(base, pattern, tokens)
        differences.append(
            f"Possibly other text than words: its Split pattern {quoted(cuts[0])} is not one that tokenmill knows, and "
            "tiktoken has another engine for regular expressions. Compare the ids on your own text."
        )
    else:
        raise Misfit(f"its pre-tokenizer splits {len(cuts)} times, first by {quoted(cuts[0])}, and tiktoken only once")
    ranks = b"".join(b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in sorted(tokens.items()))
    prefix, suffix = markers(base)
    settings = {
        "format_version": SETTINGS_FORMAT,
        "pat_str": pattern,
        "special_tokens": {token["content"]: token["id"] for token in base.spec["added_tokens"]},
        "prefix_ids": prefix,
        "suffix_ids": suffix,
        "sha256": hashlib.sha256(ranks).hexdigest(),
    }
    return Exported({RANKS_NAME: ranks, SETTINGS_NAME: f"{json.dumps(settings, indent=2)}\n".encode()}, differences)


def _check_in_tiktoken(base: Base, pattern: str, tokens: dict[int, bytes]) -> None:
    import tiktoken

    backend, ranks = parse_backend(base.json), {token: rank for rank, token in tokens.items()}
    cause = "tiktoken reads its Split pattern in another way"
    try:
        runtime = tiktoken.Encoding("export", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    except ValueError as error:
        raise Misfit(f"{cause} ({error})") from None

    def differs(text: str) -> bool:
        return is_word(text) and runtime.encode_ordinary(text) != backend.encode(text, add_special_tokens=False).ids

    check_own_words(base, differs, cause)


def _ranks(base: Base) -> dict[int, bytes]:
    """A token that `tokenizers` never gives is left out, since tiktoken would give it."""
    model, added, is_spelled = base.spec["model"], set(base.added_tokens), frozenset(BYTE_CHARACTERS).issuperset
    vocab, ranks, merged = model["vocab"], {}, []
    for token, build in find_builds(model).items():
        if token in added or not token or not is_spelled(token):
            continue
        if build.rank is not None:
            merged.append((build.rank, token))
        elif build.length > 1 and not model["ignore_merges"]:
            continue
        elif len(build.parts) == 2:
            raise Misfit(f"its BPE model has no merge for the token {quoted(token)}, and tiktoken would make one")
        ranks[vocab[token]] = unspell_bytes(token)
    for (_, earlier), (_, later) in pairwise(sorted(merged)):
        if vocab[earlier] > vocab[later]:
            raise Misfit(
                f"its BPE model merges {quoted(earlier)} before {quoted(later)}, which has a lower id, and tiktoken "
                "merges in the order of the ids"
            )
    return ranks
