"""Safe cuts for BPE without a pre-tokenizer: between two characters that no merge joins.

Each ASCII character has a class of its own. The others share theirs, which costs some cuts and makes none unsafe.
"""

import re
from functools import partial
from typing import Any

import numpy as np

from tokenmill.encoding.models.bpe import byte_fallback_ids, is_compilable
from tokenmill.splitting import scanners
from tokenmill.splitting.characters import EDGE
from tokenmill.splitting.families import SPACE_MARK, Family

_UNKNOWN = 255  # the model drops such a character, or fuses it with its like, so its neighbours may meet
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def unjoined(model: dict[str, Any]) -> Family | None:
    """None where the model's tokens are more than their characters."""
    if model["type"] != "BPE" or model["ignore_merges"] or not is_compilable(model):
        return None
    parts = {part for merge in model["merges"] for part in merge}
    if model["unk_token"] in parts or (model["byte_fallback"] and any(map(_BYTE_TOKEN.fullmatch, parts))):
        return None
    safe = np.ones((256, 256), np.uint8)
    safe[[EDGE, _UNKNOWN], :] = safe[:, [EDGE, _UNKNOWN]] = 0
    for left, right in {(left[-1], right[0]) for left, right in model["merges"]}:
        safe[_class_of(left), _class_of(right)] = 0
    known = None if byte_fallback_ids(model) else model["vocab"]
    spelling = {ord(" "): SPACE_MARK}
    return Family(
        "cuts that no merge crosses", partial(_classify, known), lambda: safe, scanners.WHOLE, spelling=spelling
    )


def _class_of(character: str) -> int:
    code = ord(character.replace(SPACE_MARK, " "))
    return 1 + code if code < 128 else 129 + code % 126


def _classify(known: dict[str, int] | None, characters: list[str]) -> tuple[np.ndarray, np.ndarray]:
    classes = [_class_of(c) if known is None or c.replace(" ", SPACE_MARK) in known else _UNKNOWN for c in characters]
    return np.array(classes), np.ones(len(characters), np.bool_)
