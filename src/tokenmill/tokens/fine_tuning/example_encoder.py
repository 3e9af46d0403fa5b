"""From the texts of many examples to the dataset's columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.core.kernels.strings import Strings, offsets_of_lengths, strings, strings_of_texts
from tokenmill.tokens.dataset.layout import NO_LOSS, PREFERENCE_COLUMNS
from tokenmill.tokens.encoding.document_shards import CachingEncoder, ShardEncoder
from tokenmill.tokens.encoding.markers import FIRST_TEXT, SECOND_TEXT
from tokenmill.tokens.fine_tuning.example_layout import ExamplePlan
from tokenmill.tokens.fine_tuning.loss_masks import TokenMasks
from tokenmill.tokens.fine_tuning.ragged import Ragged, constant, shared_lengths, side_by_side
from tokenmill.tokens.fine_tuning.rendering import Rendered

_CHECKED_BYTES = 512  # of each batch


class Columns(NamedTuple):
    lists: dict[str, Ragged]  # by name, in the dataset's order
    lengths: np.ndarray  # for each example, how many tokens it counts as
    useless: np.ndarray  # for each example, whether it is dropped
    reason: str  # for that


class ExampleEncoder:
    """For one shard."""

    def __init__(self, plan: ExamplePlan, texts: ShardEncoder, masks: TokenMasks | None) -> None:
        self._plan, self._slow, self._masks = plan, texts.slow, masks
        self.fast = texts.fast()
        self._label_type = np.int64 if plan.layout.dtype == "int64" else np.int32
        self.fell_back = False  # the compiled encoder differed from `tokenizers`, and is not used any more

    def __call__(self, examples: Sequence[Rendered], memory: int) -> Columns:
        plan = self._plan
        texts = [_strings(column) for column in zip(*(example.texts for example in examples), strict=True)]
        encoded = [self._encode(column, memory) for column in texts]
        first, second = encoded[0], encoded[-1]
        if self._masks:
            learned = self._masks(texts[0], [example.spans for example in examples], first, memory)
            return self._with_loss(examples, first, learned)
        if plan.kind == "preference":
            return _preferences(*(side_by_side(self._parts(each, each, _are_plain(examples))) for each in encoded))
        if plan.kind == "target":
            ids, labels = (
                self._whole(first, first, plan.ends_all)[0],
                self._whole(second, second, plan.ends_texts)[0],
            )
            return Columns({"input_ids": ids, "labels": labels}, ids.lengths, labels.lengths == 0, "nothing_to_learn")
        ids, types = self._whole(first, second, plan.ends_all)
        lists = {"input_ids": ids} | ({"token_type_ids": types} if plan.has_token_types else {})
        return Columns(lists, ids.lengths, ids.lengths == 0, "empty")

    def _whole(self, first: Ragged, second: Ragged, adds_eos: bool) -> tuple[Ragged, Ragged]:
        """The ids with their markers, and their token types."""
        parts = self._parts(first, second, np.ones(len(first.lengths), np.bool_))
        parts.append(self._eos(side_by_side(parts), adds_eos))
        types = [place.type for place in self._plan.places]
        typed = [part.filled(type, np.int8) for part, type in zip(parts, [*types, types[-1]], strict=True)]
        return side_by_side(parts), side_by_side(typed)

    def _with_loss(self, examples: Sequence[Rendered], text: Ragged, learned: np.ndarray) -> Columns:
        parts = self._parts(text, text, _are_plain(examples))
        text_at = next(index for index, part in enumerate(parts) if part is text)
        # The markers after a completion end it, so they are learned. Those before the prompt are not.
        masks = [
            Ragged(learned, text.lengths)
            if part is text
            else part.filled(index > text_at or self._plan.loss == "all", np.bool_)
            for index, part in enumerate(parts)
        ]
        ids, mask = side_by_side(parts), side_by_side(masks)
        useless = _counts_after_first(mask) == 0
        eos = self._eos(ids, np.array([example.adds_eos for example in examples]))
        is_learned = np.array([example.learns_eos for example in examples])[eos.lengths > 0]
        ids, mask = side_by_side([ids, eos]), side_by_side([mask, Ragged(is_learned, eos.lengths)])
        labels = np.where(mask.values, ids.values.astype(self._label_type), self._label_type(NO_LOSS))
        return Columns(
            {"input_ids": ids, "labels": Ragged(labels, ids.lengths)}, ids.lengths, useless, "nothing_to_learn"
        )

    def _parts(self, first: Ragged, second: Ragged, marked: np.ndarray) -> list[Ragged]:
        texts = {FIRST_TEXT: first, SECOND_TEXT: second}
        return [texts.get(place.id) or constant([place.id], marked, first.values.dtype) for place in self._plan.places]

    def _eos(self, ids: Ragged, wanted: np.ndarray | bool) -> Ragged:
        eos = self._plan.eos
        return constant([] if eos is None else [eos], (ids.lasts() != eos) & wanted, ids.values.dtype)

    def _encode(self, texts: Strings, memory: int) -> Ragged:
        if self.fast and not self._agrees(self.fast, texts, memory):
            self.fast, self.fell_back = None, True
        ids, offsets, _ = (self.fast or self._slow)(texts, memory)
        return Ragged(ids.copy(), np.diff(offsets).astype(np.int64))

    def _agrees(self, fast: CachingEncoder, texts: Strings, memory: int) -> bool:
        start = int(texts.offsets[texts.size // 2])
        sample = strings_of_texts([texts.data[start : start + _CHECKED_BYTES].tobytes().decode(errors="ignore")])
        return np.array_equal(fast(sample, memory).ids, self._slow(sample, memory).ids)


def _strings(texts: Sequence[bytes]) -> Strings:
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return strings(np.frombuffer(b"".join(texts), np.uint8), offsets_of_lengths(lengths))


def _counts_after_first(mask: Ragged) -> np.ndarray:
    """Nothing predicts the first token, so its label has no loss."""
    offsets = mask.offsets
    running = np.concatenate(([0], np.cumsum(mask.values, dtype=np.int32)))
    return running[offsets[1:]] - running[np.minimum(offsets[:-1] + 1, offsets[1:])]


def _are_plain(examples: Sequence[Rendered]) -> np.ndarray:
    return ~np.fromiter((example.is_chat for example in examples), np.bool_, len(examples))


def _preferences(asking: Ragged, chosen: Ragged, rejected: Ragged) -> Columns:
    """As in TRL, the prompt ends where the ids of either whole chat part from those of the prompt alone."""
    length = np.minimum(shared_lengths(asking, chosen), shared_lengths(asking, rejected))
    parts = [asking.cut(0, length), chosen.cut(length, chosen.lengths), rejected.cut(length, rejected.lengths)]
    # A template that trims, or a normalizer, can make two answers the same.
    are_same = shared_lengths(chosen, rejected) == np.maximum(chosen.lengths, rejected.lengths)
    lengths = np.sum([part.lengths for part in parts], axis=0)
    return Columns(dict(zip(PREFERENCE_COLUMNS, parts, strict=True)), lengths, are_same, "same_answers")
