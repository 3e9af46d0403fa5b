"""From pieces of documents to the arrays of one batch."""

from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.dataset.documents import Documents
from tokenmill.dataset.shuffling import random_stream
from tokenmill.errors import TokenmillError
from tokenmill.loader.options import Options
from tokenmill.loader.rows import Pieces

IGNORED = -100  # the label that PyTorch's cross-entropy skips

Batch = dict[str, Any]


class Collator:
    def __init__(self, documents: Documents, options: Options) -> None:
        self._documents, self._options, self._info = documents, options, documents.info
        self._pad_id = next(token for token in (self._info.pad_id, self._info.eos_id, 0) if token is not None)
        # Padding on the left would shift a causal model's positions, and have it predict a token from padding.
        self._pad_left = self._info.padding_side == "left" and options.objective != "causal"
        self._columns = {} if options.pack else _column_types(documents, options)
        self._masker = Masker(documents, options) if options.objective == "masked" else None

    def padded(self, pieces: Pieces, prefix: list[int], suffix: list[int], key: tuple[int, ...]) -> Batch:
        """One row for each piece. `key` seeds the masked objective."""
        lengths = pieces.sizes + (len(prefix) + len(suffix))
        multiple = self._options.pad_to_multiple_of
        width = -(-int(lengths.max()) // multiple) * multiple
        margins = width - lengths if self._pad_left else 0
        shape = (len(lengths), width)
        bodies = np.arange(0, shape[0] * width, width) + (margins + len(prefix))
        ids = self._gathered(pieces, bodies, shape[0] * width).reshape(shape)
        for offset, marker in enumerate(prefix, -len(prefix)):
            ids.put(bodies + offset, marker)
        for offset, marker in enumerate(suffix):
            ids.put(bodies + pieces.sizes + offset, marker)
        # By length, not by id: the pad token may be a real EOS too. Rows are alike, so few columns have padding.
        shortest = int(lengths.min())
        is_padding = np.arange(shortest, width) >= lengths[:, None]
        mask = np.ones(shape, np.int64)
        (mask[:, ::-1] if self._pad_left else mask)[:, shortest:][is_padding] = 0
        batch: Batch = {"input_ids": ids, "attention_mask": mask}
        if self._masker:
            in_body = _spans(bodies % width, pieces.sizes, width)
            batch["labels"] = self._masker.mask(ids, in_body, random_stream(*key, "mask"))
        elif self._options.objective == "causal":
            batch["labels"] = labels = ids.copy()
            labels[:, shortest:][is_padding] = IGNORED
        return self._with_columns(batch, pieces.documents)

    def packed(self, pieces: Pieces, width: int) -> Batch:
        """The pieces end to end. transformers keeps them apart only with no attention mask and no cache."""
        tokens = int(pieces.sizes.sum())
        starts = np.cumsum(pieces.sizes) - pieces.sizes
        ids = self._gathered(pieces, starts, -(-tokens // width) * width)
        # What is left of the last row counts as one more document.
        origins = np.repeat(np.append(starts, tokens), np.append(pieces.sizes, len(ids) - tokens))
        arrays = {"input_ids": ids, "position_ids": np.arange(len(ids)) - origins}
        if self._options.objective == "causal":
            arrays["labels"] = labels = ids.copy()
            labels[starts] = labels[tokens:] = IGNORED
        return {**{name: array.reshape(-1, width) for name, array in arrays.items()}, "use_cache": False}

    def _gathered(self, pieces: Pieces, positions: np.ndarray, size: int) -> np.ndarray:
        """`size` ids: the pieces at `positions`, and padding between them."""
        target = np.full(size, self._pad_id, self._documents.dtype)
        stops = pieces.starts + pieces.sizes
        if self._options.add_eos:
            stored = self._documents.lengths[pieces.documents]
            target[(positions + pieces.sizes - 1)[stops > stored]] = self._info.eos_id
            stops = np.minimum(stops, stored)
        slices = self._documents.slices(pieces.documents, pieces.starts, stops)
        view = target.data
        for position, ids in zip(positions.tolist(), slices, strict=True):
            view[position : position + len(ids)] = ids
        return target.astype(np.int64, copy=False)

    def _with_columns(self, batch: Batch, documents: np.ndarray) -> Batch:
        for name, dtype in self._columns.items():
            values = self._documents.values(name, documents)
            batch[name] = values if dtype is None else np.array(values, dtype)
        if self._columns.get("label") and "labels" not in batch:
            batch["labels"] = batch["label"].copy()  # the name under which a model takes it
        return batch


class Masker:
    """BERT's recipe: of the chosen tokens, 80% become the mask token, 10% a random token, and 10% stay."""

    def __init__(self, documents: Documents, options: Options) -> None:
        info = documents.info
        if info.mask_id is None:
            raise TokenmillError(
                f"The masked objective needs a mask token, and the tokenizer of {documents.folder.parent} has none. "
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
        labels = np.where(chosen, ids, IGNORED)
        originals = ids[chosen]
        fates = random.random_sample(len(originals))
        strangers = random.choice(self._ordinary_ids, len(originals))
        ids[chosen] = np.where(fates < 0.8, self._mask_id, np.where(fates < 0.9, strangers, originals))
        return labels


def _spans(starts: np.ndarray, sizes: np.ndarray, width: int) -> np.ndarray:
    """For each row, True in `sizes` places from `starts` on."""
    places = np.arange(width, dtype=np.int32)
    spans = places < (starts + sizes).astype(np.int32)[:, None]
    return spans & (places >= starts[:, None]) if starts.any() else spans


def _column_types(documents: Documents, options: Options) -> dict[str, type | None]:
    """The columns to pass through, each with the type of its tensor, or None for a list."""
    kept = documents.kept_columns
    ours = {"attention_mask"} if options.objective == "none" else {"attention_mask", "labels"}
    types: dict[str, type | None] = {}
    for name in kept if options.columns is None else options.columns:
        if name not in kept:
            raise TokenmillError(
                f'{documents.folder} has no column "{name}". Its kept columns: {", ".join(kept) or "none"}. '
                f"Tokenize with --keep {name}."
            )
        if name in ours:
            raise TokenmillError(
                f'The column "{name}" of {documents.folder} would replace the batch\'s own. '
                "List the columns that you want, as in columns=[], or choose another objective."
            )
        types[name] = None if documents.has_nulls(name) else _tensor_type(kept[name])
    return types


def _tensor_type(column: pa.DataType) -> type | None:
    if pa.types.is_boolean(column) or (pa.types.is_integer(column) and column != pa.uint64()):
        return np.int64
    return np.float32 if pa.types.is_floating(column) or pa.types.is_decimal(column) else None
