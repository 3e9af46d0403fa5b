"""What a job makes of a tokenizer: the markers around each document, and the type of the ids."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.words.reference import build
from tokenmill.tokens.dataset.layout import TokenInfo

FIRST_TEXT, SECOND_TEXT = 2**32 - 1, 2**32 - 2  # they stand for the texts, in a trial of the post-processor


class Slot(NamedTuple):
    """One place of what the post-processor makes: a marker's id or a text, and its token type."""

    id: int
    type: int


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
    marked = [place.id for place in marked_places(base, True)] if job.add_special_tokens else [FIRST_TEXT]
    text_at = [place for place, number in enumerate(marked) if number == FIRST_TEXT] or [0]
    prefix, suffix = marked[: text_at[0]], marked[text_at[-1] + 1 :]
    if job.add_eos and roles["eos_id"] is None:
        raise TokenmillError(f"{base.name} has no EOS token. Leave out --add-eos, or set the tokenizer's eos_token.")
    added_eos = roles["eos_id"] if job.add_eos and suffix[-1:] != [roles["eos_id"]] else None
    highest = max([*ids.values(), *(number for number in marked if number != FIRST_TEXT)])
    layout = IdLayout(
        _dtype(job.dtype, highest, base.name),
        job.add_special_tokens,
        tuple(prefix),
        tuple(suffix),
        marked.count(FIRST_TEXT) != 1,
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


def marked_places(base: Base, add_special_tokens: bool, is_pair: bool = False) -> tuple[Slot, ...]:
    model = {"type": "WordLevel", "vocab": {"first": FIRST_TEXT, "second": SECOND_TEXT}, "unk_token": "first"}
    trial = build({"post_processor": base.spec["post_processor"]}, model)
    encoding = trial.encode("first", "second" if is_pair else None, add_special_tokens=add_special_tokens)
    return tuple(map(Slot, encoding.ids, encoding.type_ids))


def _dtype(wanted: str, highest: int, name: str) -> str:
    least = next(dtype for dtype in ("uint16", "int32", "int64") if highest <= np.iinfo(dtype).max)
    if wanted != "auto" and highest > np.iinfo(wanted).max:
        raise TokenmillError(f"{name} has ids up to {highest:,}, which do not fit {wanted}. Use --dtype {least}.")
    return least if wanted == "auto" else wanted
