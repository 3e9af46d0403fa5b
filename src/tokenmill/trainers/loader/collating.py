"""From spans of documents to the arrays of one batch."""

import warnings
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.tokens.dataset.layout import NO_LOSS, PREFERENCE_COLUMNS
from tokenmill.tokens.dataset.shuffling import random_stream
from tokenmill.tokens.dataset.stored_split import Documents, is_list
from tokenmill.trainers.loader.document_rows import Spans
from tokenmill.trainers.loader.example_rows import LABELS_PER_TOKEN, ExampleRows, Rows
from tokenmill.trainers.loader.options import Options

Batch = dict[str, Any]

_COLUMN_PADDING = {"labels": NO_LOSS, "special_tokens_mask": 1}
_BOUNDARIES_MULTIPLE = 16  # empty sequences fill the list up, so that a compiled model sees few shapes


class PackedRows(NamedTuple):
    """The sequences that fill some packed rows. A sequence is an example, or as much of a document as a row holds."""

    spans: Spans
    starts: np.ndarray  # of each sequence, counted through all the rows
    lengths: np.ndarray
    rows: int


class Collator:
    def __init__(self, documents: Documents, options: Options) -> None:
        self._documents, self._options, self._info = documents, options, documents.info
        self._pad_id = next(token for token in (self._info.pad_id, self._info.eos_id, 0) if token is not None)
        # Padding on the left would shift a causal model's positions, and have it predict a token from padding.
        self._pad_left = self._info.padding_side == "left" and options.objective != "causal"
        self._has_labels = self._info.kind in LABELS_PER_TOKEN
        self._masker = TokenMasker(documents, options) if options.objective == "masked" else None
        columns = [] if options.pack or not len(documents) else _chosen_columns(documents, options)
        self._per_token = {
            name: documents.has_number_lists(name)
            for name in columns
            if documents.is_per_token(name) and self._info.kind != "preference"
        }
        self._per_row = {name: _tensor_type(documents, name) for name in columns if name not in self._per_token}
        if options.objective == "none" and self._per_row.get("label", True) is None and self._info.kind != "preference":
            message = (
                f'The column "label" of {documents.name} is not a number in every row, so the batches have no labels. '
                "Tokenize with --label label, or call the Dataset's class_encode_column."
            )
            warnings.warn(message, TokenmillWarning, stacklevel=6)

    def padded(self, rows: Rows, numbers: np.ndarray, key: tuple[int, ...]) -> Batch:
        """The rows with these numbers. `key` seeds the masked objective."""
        if isinstance(rows, ExampleRows) and self._info.kind == "preference":
            return self._preferences(*rows.preference_spans(numbers))
        spans = rows.spans(numbers)
        lengths = spans.sizes if len(spans.sizes) == len(numbers) else rows.lengths[numbers].astype(np.int64)
        shape = count, width = len(lengths), self._width(lengths)
        margins = width - lengths if self._pad_left else 0
        row_starts = np.arange(0, count * width, width)
        places = _places(spans, row_starts + margins if self._pad_left else row_starts)
        ids = self._ids(spans, places, count * width).reshape(shape)
        # By length, not by id: the pad token may be a real EOS too. Rows are alike, so few columns have padding.
        shortest = int(lengths.min())
        is_padding = np.arange(shortest, width) >= lengths[:, None]
        mask = np.ones(shape, np.int64)
        (mask[:, ::-1] if self._pad_left else mask)[:, shortest:][is_padding] = 0
        batch: Batch = {"input_ids": ids, "attention_mask": mask}
        if self._masker:
            in_body = _ranges(np.broadcast_to(margins + rows.prefix, count), lengths - rows.prefix - rows.suffix, width)
            batch["labels"] = self._masker.mask(ids, in_body, random_stream(*key, "mask"))
        elif isinstance(rows, ExampleRows) and (targets := rows.target_spans(numbers)):
            batch["labels"] = self._targets(targets, count)
        elif self._has_labels:
            batch["labels"] = self._stored_labels(spans, places, ids.ravel()).reshape(shape)
        elif self._options.objective == "causal":
            batch["labels"] = labels = ids.copy()
            labels[:, shortest:][is_padding] = NO_LOSS
        for name, is_numeric in self._per_token.items():
            if is_numeric:
                batch[name] = self._gathered(name, spans, places, ids.size, _COLUMN_PADDING.get(name, 0)).reshape(shape)
            else:
                batch[name] = self._cut_lists(name, spans, count)
        if self._per_row:
            self._add_row_columns(batch, spans.documents[:: len(spans.documents) // count])
        return batch

    def packed(self, packed: PackedRows, width: int) -> Batch:
        size, stops = packed.rows * width, packed.starts + packed.lengths
        places = _places(packed.spans, packed.starts)
        ids = self._ids(packed.spans, places, size)
        # The padding after a sequence, if there is any, counts as one more sequence.
        edges = np.empty(2 * len(stops) + 1, np.int64)
        edges[:-1:2], edges[1::2], edges[-1] = packed.starts, stops, size
        is_end = edges[1:] > edges[:-1]
        batch = boundaries(edges[1:][is_end], width)
        batch["input_ids"] = ids.reshape(-1, width)
        if self._has_labels:
            labels = self._stored_labels(packed.spans, places, ids)
        elif self._options.objective == "causal":
            labels = ids.copy()
            for gap in is_end[1::2].nonzero()[0].tolist():
                labels[stops[gap] : edges[2 * gap + 2]] = NO_LOSS
        else:
            return batch
        if self._options.objective == "causal":
            labels[packed.starts] = NO_LOSS  # or it would be predicted from the sequence before
        batch["labels"] = labels.reshape(-1, width)
        return batch

    def _preferences(self, prompts: Spans, *answers: Spans) -> Batch:
        """As TRL's DPOTrainer takes them: each prompt with its chosen answer, and then each with its rejected one."""
        count, lengths = len(prompts.sizes), np.concatenate([prompts.sizes + answer.sizes for answer in answers])
        width = self._width(lengths)
        size, starts = count * width, np.arange(0, count * width, width)
        in_prompt = np.arange(width) < np.tile(prompts.sizes, 2)[:, None]
        ids = self._gathered(PREFERENCE_COLUMNS[0], prompts, starts, size, self._pad_id)
        rests = [
            self._gathered(column, answer, starts + prompts.sizes, size, self._pad_id)
            for column, answer in zip(PREFERENCE_COLUMNS[1:], answers, strict=True)
        ]
        attended = np.arange(width) < lengths[:, None]
        batch: Batch = {
            "input_ids": np.where(in_prompt, np.tile(ids, 2).reshape(-1, width), np.reshape(rests, (-1, width))),
            "attention_mask": attended.astype(np.int64),
            "completion_mask": (attended & ~in_prompt).astype(np.int64),
        }
        self._add_row_columns(batch, prompts.documents)
        return batch

    def _width(self, lengths: np.ndarray) -> int:
        multiple = self._options.pad_to_multiple_of
        return -(-int(lengths.max()) // multiple) * multiple

    def _ids(self, spans: Spans, places: np.ndarray, size: int) -> np.ndarray:
        ids = self._gathered("input_ids", spans, places, size, self._pad_id)
        if self._options.add_eos:
            past_the_end = spans.starts + spans.sizes > self._documents.lengths[spans.documents]
            ids[(places + spans.sizes - 1)[past_the_end]] = self._info.eos_id
        return ids

    def _stored_labels(self, spans: Spans, places: np.ndarray, ids: np.ndarray) -> np.ndarray:
        if masks := [self._gathered(name, spans, places, len(ids), 0) for name in self._documents.loss_masks]:
            return np.where(np.logical_and.reduce(masks), ids, NO_LOSS)
        return self._gathered("labels", spans, places, len(ids), NO_LOSS)

    def _targets(self, spans: Spans, count: int) -> np.ndarray:
        """Padded to their own longest, and always on the right, since a decoder reads them."""
        width = self._width(spans.sizes.reshape(count, -1).sum(axis=1))
        places = _places(spans, np.arange(0, count * width, width))
        return self._gathered("labels", spans, places, count * width, NO_LOSS).reshape(count, width)

    def _gathered(self, column: str, spans: Spans, places: np.ndarray, size: int, padding: int) -> np.ndarray:
        """`size` numbers: the spans of `column` at `places`, and padding between them."""
        stops = spans.starts + spans.sizes
        if self._options.add_eos and self._info.kind == "documents":
            stops = np.minimum(stops, self._documents.lengths[spans.documents])
        slices = self._documents.slices(spans.documents, spans.starts, stops, column)
        stored = self._documents.lists(column).dtype
        # Copying between memoryviews is fastest, but needs one type, and the stored one may not hold the padding.
        holds_padding = _holds(stored, padding)
        target = np.full(size, padding, stored if holds_padding else np.int64)
        view: Any = target.data if holds_padding else target
        for place, numbers in zip(places.tolist(), slices, strict=True):
            view[place : place + len(numbers)] = numbers
        return target.astype(np.float32 if stored.kind == "f" else np.int64, copy=False)

    def _cut_lists(self, column: str, spans: Spans, count: int) -> list[list[Any]]:
        """For a column that has a value for each token but makes no tensor, such as word ids with nulls."""
        documents = spans.documents[:: len(spans.documents) // count]
        starts = spans.starts.reshape(count, -1) + self._documents.margins(documents)[:, None]
        rows = zip(self._documents.values(column, documents), starts, spans.sizes.reshape(count, -1), strict=True)
        return [
            [value for start, size in zip(row_starts, sizes, strict=True) for value in values[start : start + size]]
            for values, row_starts, sizes in rows
        ]

    def _add_row_columns(self, batch: Batch, documents: np.ndarray) -> None:
        for name, dtype in self._per_row.items():
            values = self._documents.values(name, documents)
            batch[name] = values if dtype is None else np.array(values, dtype)
        if self._per_row.get("label") and "labels" not in batch:
            batch["labels"] = batch["label"].copy()  # the name under which a model takes it
            if self._info.label_names:
                batch["labels"][batch["labels"] < 0] = NO_LOSS  # a ClassLabel is -1 where the class is unknown


def boundaries(ends: np.ndarray, width: int) -> Batch:
    """What tells a model where the sequences of packed rows end. `ends` are counted through all the rows.

    Under sdpa, eager and flex attention, transformers reads `position_ids`, but only with no attention mask and no
    cache. FlashAttention needs `cu_seq_lens` if there is more than one row. Recurrent layers read `seq_idx`.
    """
    count, size = len(ends), int(ends[-1])
    edges = np.full(count + 1 + -(count + 1) % _BOUNDARIES_MULTIPLE, size, np.int32)
    edges[0], edges[1 : count + 1] = 0, ends
    sizes = ends - edges[:count]
    positions, longest = np.arange(size), int(sizes.max())
    positions -= (ends - sizes).repeat(sizes)
    return {
        "position_ids": positions.reshape(-1, width),
        "seq_idx": np.arange(count, dtype=np.int32).repeat(sizes).reshape(-1, width),
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), edges),
        **dict.fromkeys(("max_length_q", "max_length_k"), longest),
        "use_cache": False,
    }


class TokenMasker:
    """BERT's recipe: of the chosen tokens, 80% become the mask token, 10% a random token, and 10% stay."""

    def __init__(self, documents: Documents, options: Options) -> None:
        info = documents.info
        if info.mask_id is None:
            raise TokenmillError(
                f"The masked objective needs a mask token, and the tokenizer of {documents.name} has none. "
                "Tokenize with one that has, such as the bert preset."
            )
        self._mask_id, self._probability = info.mask_id, options.mask_probability
        self._is_special = np.zeros(info.vocab_size, bool)
        self._is_special[info.special_ids] = True
        self._ordinary_ids = np.flatnonzero(~self._is_special)

    def mask(self, ids: np.ndarray, in_body: np.ndarray, random: np.random.RandomState) -> np.ndarray:
        """Change `ids` in place, and return the labels."""
        # A draw is below 1 for an ordinary token, below 2 for a special one in the text, such as [UNK].
        draws = np.where(in_body, random.random_sample(ids.shape) + self._is_special[ids], 2)
        chosen = draws < self._probability
        chosen[np.arange(len(ids)), draws.argmin(axis=1)] = True  # with no label at all, the loss is NaN
        labels = np.where(chosen, ids, NO_LOSS)
        originals = ids[chosen]
        fates = random.random_sample(len(originals))
        strangers = random.choice(self._ordinary_ids, len(originals))
        ids[chosen] = np.where(fates < 0.8, self._mask_id, np.where(fates < 0.9, strangers, originals))
        return labels


@cache
def _holds(dtype: np.dtype, number: int) -> bool:
    return dtype.kind not in "iu" or np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def _places(spans: Spans, row_starts: np.ndarray) -> np.ndarray:
    """Where each span goes, given where each row starts."""
    if len(spans.sizes) == len(row_starts):
        return row_starts
    sizes = spans.sizes.reshape(len(row_starts), -1)
    return (row_starts[:, None] + np.cumsum(sizes, axis=1) - sizes).ravel()


def _ranges(starts: np.ndarray, sizes: np.ndarray, width: int) -> np.ndarray:
    """For each row, True in `sizes` places from `starts` on."""
    places = np.arange(width, dtype=np.int32)
    ranges = places < (starts + sizes).astype(np.int32)[:, None]
    return ranges & (places >= starts[:, None]) if starts.any() else ranges


def _chosen_columns(documents: Documents, options: Options) -> list[str]:
    """The columns to pass through. Those that a model needs of an example come along unasked."""
    kept, kind = documents.kept_columns, documents.info.kind
    chosen = list(kept if options.columns is None else options.columns)
    for name in chosen:
        if name not in kept:
            raise TokenmillError(
                f'{documents.name} has no column "{name}". Its kept columns: {", ".join(kept) or "none"}. '
                f"Tokenize with --keep {name}."
            )
    if kind in (*LABELS_PER_TOKEN, "target"):  # the collator makes their labels
        chosen = [name for name in chosen if name != "labels"]
    elif kind != "documents" and options.objective == "none":
        chosen += [name for name in ("label", "labels") if name in kept]
    if kind == "pair" and "token_type_ids" in kept:
        chosen.append("token_type_ids")
    ours = {"attention_mask"} if options.objective == "none" else {"attention_mask", "labels"}
    for name in ours.intersection(chosen):
        raise TokenmillError(
            f'The column "{name}" of {documents.name} would replace the batch\'s own. '
            "List the columns that you want, as in columns=[], or choose another objective."
        )
    return list(dict.fromkeys(chosen))


def _tensor_type(documents: Documents, name: str) -> type | None:
    """The type of the column's tensor, or None if it stays a list."""
    column = documents.kept_columns[name]
    if documents.has_nulls(name):
        return None
    if is_list(column):  # a multi-label classifier takes one float for each class
        is_label = name in ("label", "labels") and pa.types.is_floating(column.value_type)
        is_even = is_label and documents.has_number_lists(name) and np.ptp(documents.list_lengths(name)) == 0
        return np.float32 if is_even else None
    if pa.types.is_boolean(column) or (pa.types.is_integer(column) and column != pa.uint64()):
        return np.int64
    return np.float32 if pa.types.is_floating(column) or pa.types.is_decimal(column) else None
