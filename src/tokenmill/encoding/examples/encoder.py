"""From the texts of many examples to the dataset's columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.encoding.examples.masks import TokenMasks
from tokenmill.encoding.examples.plan import FIRST_TEXT, SECOND_TEXT, ExamplePlan
from tokenmill.encoding.examples.ragged import Ragged, constant, side_by_side
from tokenmill.encoding.examples.rows import Example
from tokenmill.encoding.shards import CachingEncoder, ShardEncoder
from tokenmill.kernels.strings import Strings, offsets_of_lengths, strings, strings_of_texts

NO_LOSS = -100
_CHECKED_BYTES = 512  # of each batch


class Columns(NamedTuple):
    lists: dict[str, Ragged]  # `input_ids` first
    learned: np.ndarray | None  # for each example, how many of its tokens have a loss


class ExampleEncoder:
    """For one thread at a time. It stays warm from shard to shard."""

    def __init__(self, plan: ExamplePlan, texts: ShardEncoder, masks: TokenMasks | None) -> None:
        self._plan, self._slow, self._masks = plan, texts.slow, masks
        self._fast = texts.fast()
        self._label_type = np.int64 if plan.layout.dtype == "int64" else np.int32
        self.fell_back = False  # the compiled encoder differed from `tokenizers`, and is not used any more

    def __call__(self, examples: Sequence[Example], memory: int) -> Columns:
        plan = self._plan
        texts = _strings([example.text for example in examples])
        first = self._encode(texts, memory)
        if self._masks:
            learned = self._masks(texts, [example.spans for example in examples], first, memory)
            return self._with_loss(examples, first, learned)
        second = (
            first if plan.kind == "labelled" else self._encode(_strings([each.second for each in examples]), memory)
        )
        if plan.kind == "target":
            labels = self._whole(second, second)[0]
            return Columns({"input_ids": self._whole(first, first)[0], "labels": labels}, labels.lengths)
        ids, types = self._whole(first, second)
        return Columns({"input_ids": ids} | ({"token_type_ids": types} if plan.has_token_types else {}), None)

    def _whole(self, first: Ragged, second: Ragged) -> tuple[Ragged, Ragged]:
        """The ids with their markers, and their token types."""
        parts = self._parts(first, second, np.ones(len(first.lengths), np.bool_))
        parts.append(self._eos(side_by_side(parts), True))
        types = [place.type for place in self._plan.places]
        typed = [part.filled(type, np.int8) for part, type in zip(parts, [*types, types[-1]], strict=True)]
        return side_by_side(parts), side_by_side(typed)

    def _with_loss(self, examples: Sequence[Example], text: Ragged, learned: np.ndarray) -> Columns:
        is_plain = ~np.fromiter((example.is_chat for example in examples), np.bool_, len(examples))
        parts = self._parts(text, text, is_plain)
        text_at = next(index for index, part in enumerate(parts) if part is text)
        # The markers after a completion end it, so they are learned. Those before the prompt are not.
        masks = [
            Ragged(learned, text.lengths)
            if part is text
            else part.filled(index > text_at or self._plan.loss == "all", np.bool_)
            for index, part in enumerate(parts)
        ]
        ids, mask = side_by_side(parts), side_by_side(masks)
        counts = _counts_after_first(mask)
        if self._plan.eos is not None:
            eos = self._eos(ids, ~np.array([example.ends_with_eos for example in examples]))
            # After a user's turn, or one that opted out, the model is not to learn to stop.
            is_learned = np.array([_ends_learned(example) for example in examples]) & (eos.lengths > 0)
            ids, mask = side_by_side([ids, eos]), side_by_side([mask, Ragged(is_learned[eos.lengths > 0], eos.lengths)])
            counts = np.where(counts > 0, counts + is_learned, 0)
        labels = np.where(mask.values, ids.values.astype(self._label_type), self._label_type(NO_LOSS))
        return Columns({"input_ids": ids, "labels": Ragged(labels, ids.lengths)}, counts)

    def _parts(self, first: Ragged, second: Ragged, marked: np.ndarray) -> list[Ragged]:
        texts = {FIRST_TEXT: first, SECOND_TEXT: second}
        return [texts.get(place.id) or constant([place.id], marked, first.values.dtype) for place in self._plan.places]

    def _eos(self, ids: Ragged, wanted: np.ndarray | bool) -> Ragged:
        eos = self._plan.eos
        return constant([] if eos is None else [eos], (ids.lasts() != eos) & wanted, ids.values.dtype)

    def _encode(self, texts: Strings, memory: int) -> Ragged:
        if self._fast and not self._agrees(self._fast, texts, memory):
            self._fast, self.fell_back = None, True
        ids, offsets, _ = (self._fast or self._slow)(texts, memory)
        return Ragged(ids.copy(), np.diff(offsets).astype(np.int64))

    def _agrees(self, fast: CachingEncoder, texts: Strings, memory: int) -> bool:
        start = int(texts.offsets[texts.size // 2])
        sample = strings_of_texts([texts.data[start : start + _CHECKED_BYTES].tobytes().decode(errors="ignore")])
        return np.array_equal(fast(sample, memory).ids, self._slow(sample, memory).ids)


def _strings(texts: list[bytes]) -> Strings:
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return strings(np.frombuffer(b"".join(texts), np.uint8), offsets_of_lengths(lengths))


def _counts_after_first(mask: Ragged) -> np.ndarray:
    """Nothing predicts the first token, so its label has no loss."""
    offsets = mask.offsets
    running = np.concatenate(([0], np.cumsum(mask.values, dtype=np.int32)))
    return running[offsets[1:]] - running[np.minimum(offsets[:-1] + 1, offsets[1:])]


def _ends_learned(example: Example) -> bool:
    return bool(example.spans) and not example.text.decode()[example.spans[-1][1] :].strip()
