"""A `datasets.Dataset` that the user tokenized, read in place.

It has no tokenmill.json, so its columns tell what kind of rows it holds, and its rows tell the tokenizer's markers.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.tokens.dataset.layout import INFO_NAME, NO_LOSS, RowKind, TokenInfo, read_info
from tokenmill.tokens.dataset.stored_split import Documents, first_true, id_columns, is_list

LOSS_MASKS = ("completion_mask", "assistant_masks")  # as TRL and `apply_chat_template` name them
_SAMPLED_ROWS = 256
_ROWS_TO_TELL_MARKERS = 8  # fewer rows may start with the same word by chance


class ForeignDocuments(Documents):
    """`select`, `filter` and `shuffle` leave a table as it is and add a list of its rows, which this class follows.

    Padding that an `attention_mask` shows is left out.
    """

    def __init__(self, dataset: Any, name: str, info: TokenInfo | None) -> None:
        self.name, self.sources = name, []
        table = dataset.data.table
        for column in id_columns(table.column_names):
            _check_ids(table, column, name)
        if dataset.format["type"] == "custom":
            raise TokenmillError(
                f"The loader reads the stored rows of {name}, so its transform would not be applied. "
                "Apply it with `map`, or remove it with `with_format(None)`."
            )
        self._shown = dataset.format["columns"]
        # No public part gives the order of a shuffled or selected Dataset. pyproject.toml caps the version.
        self._order = None if dataset._indices is None else dataset._indices.column(0).to_numpy().astype(np.int64)
        self._take_chunks(table.to_batches())
        self._margins: np.ndarray | None = None  # how many pad tokens each stored row starts with
        self._target_column: str | None = None
        stored_lengths = self.lengths
        if self._chunks and {"input_ids", "attention_mask"} <= set(table.column_names):
            self._leave_out_padding()
        self.info = (info or _info_beside(dataset) or TokenInfo(tokenizer="", vocab_size=0)).model_copy()
        if self._chunks:
            self.info.kind = self._kind(padded=not np.array_equal(stored_lengths, self.lengths))
        self.info.label_names = getattr(dataset.features.get("label", dataset.features.get("labels")), "names", None)
        self.lengths = self._in_order(self.lengths)
        self.info.prefix_ids, self.info.suffix_ids = self._markers(at_end=False), self._markers(at_end=True)
        if self.info.kind == "labelled" and self._has_separators():
            self.info.kind = "pair"
        self.fingerprint = self._content_hash()

    @property
    def kept_columns(self) -> dict[str, pa.DataType]:
        return {
            name: kind
            for name, kind in super().kept_columns.items()
            if name != "attention_mask" and (self._shown is None or name in self._shown)
        }

    def list_lengths(self, column: str) -> np.ndarray:
        """A target that was padded with -100 ends at its last label."""
        lengths = super().list_lengths(column)
        if column == self._target_column:
            padding = [
                first_true((values != NO_LOSS)[::-1], offsets[-1] - offsets[::-1])[::-1]
                for values, offsets in self.lists(column).chunks()
            ]
            lengths -= np.concatenate(padding).astype(np.uint32)
        return self._in_order(lengths)

    def slices(
        self, documents: np.ndarray, starts: np.ndarray, stops: np.ndarray, column: str = "input_ids"
    ) -> list[memoryview]:
        if self._margins is not None and column != self._target_column:
            margins = self._margins[self._stored(documents)]
            starts, stops = starts + margins, stops + margins
        return super().slices(documents, starts, stops, column)

    def margins(self, documents: np.ndarray) -> np.ndarray:
        return super().margins(documents) if self._margins is None else self._margins[self._stored(documents)]

    def first_learned(self, skip: int) -> np.ndarray:
        places = super().first_learned(skip) - (0 if self._margins is None else self._margins)
        return np.minimum(self._in_order(places), self.lengths)

    def _stored_skips(self, skip: int) -> np.ndarray:
        return super()._stored_skips(skip) if self._margins is None else self._margins + skip

    def _locate(self, documents: np.ndarray) -> tuple[list[int], list[int]]:
        return super()._locate(self._stored(documents))

    def _stored(self, documents: np.ndarray) -> np.ndarray:
        return documents if self._order is None else self._order[documents]

    def _in_order(self, stored: np.ndarray) -> np.ndarray:
        return stored if self._order is None else stored[self._order]

    def _leave_out_padding(self) -> None:
        if not (self.has_number_lists("attention_mask") and self.is_per_token("attention_mask")):
            raise TokenmillError(
                f"In {self.name}, attention_mask is not as long as input_ids. Remove that column with remove_columns."
            )
        margins, lengths = [], []
        for mask, offsets in self.lists("attention_mask").chunks():
            attended = mask != 0
            margins.append(first_true(attended, offsets))
            stops = first_true(~attended, offsets, margins[-1])
            if (first_true(attended, offsets, stops) < np.diff(offsets)).any():
                raise TokenmillError(
                    f"In {self.name}, an attention_mask has zeros between its ones. Tokenize again without padding."
                )
            lengths.append(stops - margins[-1])
        self.lengths = np.concatenate(lengths).astype(np.uint32)
        if any(part.any() for part in margins):
            self._margins = np.concatenate(margins)

    def _kind(self, padded: bool) -> RowKind:
        columns = self.kept_columns
        if len(self.id_columns) > 1:
            return "preference"
        if "labels" in columns and is_list(columns["labels"]) and pa.types.is_integer(columns["labels"].value_type):
            if not self.has_number_lists("labels"):
                raise TokenmillError(f"In {self.name}, labels has nulls. Write {NO_LOSS} where there is no label.")
            if self.is_per_token("labels") and not (padded and self._has_labels_on_padding()):
                return "completion"
            self._target_column = "labels"
            return "target"
        self.loss_masks = [name for name in LOSS_MASKS if name in columns and self._numbers_per_token(name)]
        if self.loss_masks:
            return "completion"
        has_types = "token_type_ids" in columns and self._numbers_per_token("token_type_ids")
        if has_types and any(types.any() for types, _ in self.lists("token_type_ids").chunks()):
            return "pair"
        return "labelled" if {"label", "labels"} & columns.keys() else "documents"

    def _numbers_per_token(self, column: str) -> bool:
        return self.has_number_lists(column) and self.is_per_token(column)

    def _has_labels_on_padding(self) -> bool:
        """If so, the labels are a target that was padded to the length of the ids."""
        columns = (self.lists(name).chunks() for name in ("input_ids", "attention_mask", "labels"))
        return any(
            ((mask == 0) & (labels != NO_LOSS) & (labels != ids)).any()
            for (ids, _), (mask, _), (labels, _) in zip(*columns, strict=True)
        )

    def _markers(self, at_end: bool) -> list[int]:
        """The special tokens that every row starts or ends with. Without a tokenizer, the one token that they share."""
        known = bool(self.info.tokenizer)
        if not len(self) or self.info.kind == "preference" or not (known or len(self) >= _ROWS_TO_TELL_MARKERS):
            return []
        markers: list[int] = []
        for depth in range(min(2 if known else 1, (int(self.lengths.min()) + (known and at_end)) // 2)):
            token = self._shared_token(self.lengths.astype(np.int64) - 1 - depth if at_end else depth)
            if token is None or (known and token not in self.info.special_ids):
                break
            markers.insert(0 if at_end else depth, token)
        return markers

    def _shared_token(self, places: np.ndarray | int) -> int | None:
        """The id that every row has at its place, if they all have the same."""
        stored_places = np.full(self._firsts[-1], -1)
        stored_places[slice(None) if self._order is None else self._order] = places
        found: set[int] = set()
        for first, (ids, offsets) in zip(self._firsts, self.lists("input_ids").chunks(), strict=False):
            rows = slice(first, first + len(offsets) - 1)
            at = offsets[:-1] + stored_places[rows] + (0 if self._margins is None else self._margins[rows])
            found.update(np.unique(ids[at[stored_places[rows] >= 0]]).tolist())
            if len(found) > 1:
                return None
        return found.pop()

    def _has_separators(self) -> bool:
        """RoBERTa gives a pair no token types, but each row has the closing marker between its texts too."""
        suffix = self.info.suffix_ids if self.info.tokenizer else []
        return bool(suffix) and all(suffix[0] in ids[: -len(suffix)] for ids in self._sample())

    def _sample(self) -> list[memoryview]:
        rows = np.arange(0, len(self), 1 + len(self) // _SAMPLED_ROWS)
        column = self.id_columns[-1]
        lengths = self.lengths if column == "input_ids" else self.list_lengths(column)
        return self.slices(rows, np.zeros_like(rows), lengths[rows], column)

    def _content_hash(self) -> str:
        """A Dataset's own fingerprint is random after a `map` whose function cannot be hashed, so none could resume."""
        digest = xxhash.xxh3_64(np.ascontiguousarray(self.lengths).data)
        for ids in self._sample():
            digest.update(np.array(ids, "<i8").data)
        return digest.hexdigest()


def _check_ids(table: pa.Table, column: str, name: str) -> None:
    if column not in table.column_names:
        raise TokenmillError(
            f'{name} has no column "input_ids". Its columns: {", ".join(table.column_names) or "none"}. '
            "Tokenize it first, with `tokenmill.tokenize` or `Dataset.map`."
        )
    ids = table[column]
    if not is_list(ids.type) or not pa.types.is_integer(ids.type.value_type):
        raise TokenmillError(
            f"In {name}, {column} has the type {ids.type}, and each row must be one flat list of integers. "
            "If `map` called the tokenizer with return_tensors, leave that out."
        )
    if ids.null_count or any(chunk.values.null_count for chunk in ids.chunks):
        raise TokenmillError(f"In {name}, {column} has nulls. Remove those rows with `filter`, then `flatten_indices`.")


def _info_beside(dataset: Any) -> TokenInfo | None:
    """What tokenmill recorded of the tokenizer, if `dataset` still reads the files that tokenmill wrote."""
    files = [Path(file["filename"]) for file in dataset.cache_files]
    if files and not files[0].name.startswith("cache-") and (files[0].parents[1] / INFO_NAME).exists():
        return read_info(files[0].parents[1])
    return None


def tokenizer_info(tokenizer: Any) -> TokenInfo:
    """What the loader needs of a transformers tokenizer, or of the one with this name."""
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    if isinstance(tokenizer, str | Path):
        try:
            tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        except (OSError, ValueError) as error:
            raise TokenmillError(f'Cannot load the tokenizer "{tokenizer}". Give its folder or its Hub id.') from error
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise TokenmillError(f"tokenizer cannot be a {type(tokenizer).__name__}. Give a transformers tokenizer.")
    return TokenInfo(
        tokenizer=tokenizer.name_or_path or type(tokenizer).__name__,
        vocab_size=max(tokenizer.get_vocab().values()) + 1,
        special_ids=tokenizer.all_special_ids,
        padding_side=tokenizer.padding_side,
        model_max_length=tokenizer.model_max_length if tokenizer.model_max_length < 2**40 else None,
        **{f"{role}_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "mask")},
    )
