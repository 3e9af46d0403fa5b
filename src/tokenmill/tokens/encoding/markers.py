"""What a job makes of a tokenizer: the markers around each document, and the type of the ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.words.reference import build
from tokenmill.tokens.dataset.layout import TokenInfo

_TEXT_ID = 2**32 - 1  # stands for the document, in a trial of the post-processor


@dataclass(frozen=True)
class IdLayout:
    """All that the ids depend on, beside the tokenizer.json."""

    dtype: str
    add_special_tokens: bool
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    repeats_text: bool  # the post-processor does more than add those two
    added_eos: int | None
    special_as_text: bool


def plan_layout(base: Base, job: Job) -> tuple[IdLayout, TokenInfo]:
    ids = base.token_ids()
    roles: dict[str, Any] = {
        f"{role}_id": ids.get(base.config.get(f"{role}_token", "")) for role in ("bos", "eos", "pad", "mask")
    }
    marked = _marked(base) if job.add_special_tokens else [_TEXT_ID]
    text_at = [place for place, number in enumerate(marked) if number == _TEXT_ID] or [0]
    prefix, suffix = marked[: text_at[0]], marked[text_at[-1] + 1 :]
    if job.add_eos and roles["eos_id"] is None:
        raise TokenmillError(f"{base.name} has no EOS token. Leave out --add-eos, or set the tokenizer's eos_token.")
    added_eos = roles["eos_id"] if job.add_eos and suffix[-1:] != [roles["eos_id"]] else None
    highest = max([*ids.values(), *(number for number in marked if number != _TEXT_ID)])
    layout = IdLayout(
        _dtype(job.dtype, highest, base.name),
        job.add_special_tokens,
        tuple(prefix),
        tuple(suffix),
        marked.count(_TEXT_ID) != 1,
        added_eos,
        job.split_special_tokens or base.config.get("split_special_tokens", False),
    )
    info = TokenInfo(
        tokenizer=base.name,
        vocab_size=highest + 1,
        special_ids=special_ids(base),
        prefix_ids=prefix,
        suffix_ids=suffix + ([] if added_eos is None else [added_eos]),
        padding_side=base.config.get("padding_side", "right"),
        model_max_length=base.config.get("model_max_length"),
        **roles,
    )
    return layout, info


def special_ids(base: Base) -> list[int]:
    return sorted(token["id"] for token in base.spec["added_tokens"] if token["special"])


def _marked(base: Base) -> list[int]:
    model = {"type": "WordLevel", "vocab": {"text": _TEXT_ID}, "unk_token": "text"}
    return build({"post_processor": base.spec["post_processor"]}, model).encode("text").ids


def _dtype(wanted: str, highest: int, name: str) -> str:
    least = next(dtype for dtype in ("uint16", "int32", "int64") if highest <= np.iinfo(dtype).max)
    if wanted != "auto" and highest > np.iinfo(wanted).max:
        raise TokenmillError(f"{name} has ids up to {highest:,}, which do not fit {wanted}. Use --dtype {least}.")
    return least if wanted == "auto" else wanted
