"""How examples become rows. An example is never split: one that is too long is cut or left out."""

import warnings
from itertools import pairwise

import numpy as np

from tokenmill.errors import TokenmillError, TokenmillWarning
from tokenmill.tokens.dataset.layout import PREFERENCE_COLUMNS
from tokenmill.tokens.dataset.mixing import Mix
from tokenmill.tokens.dataset.shuffling import index_type
from tokenmill.tokens.dataset.stored_split import Documents
from tokenmill.trainers.loader.document_rows import Counts, DocumentRows, Spans, check_room, spans_of
from tokenmill.trainers.loader.options import Options
from tokenmill.wording import counted, printable

LABELS_PER_TOKEN = ("chat", "completion")


class ExampleRows:
    def __init__(self, documents: Documents, options: Options) -> None:
        info, limit = documents.info, options.longest_row
        self._documents, self._limit = documents, limit
        # A causal model must not learn to stop where an example was cut, so only other models keep the suffix.
        causal = options.objective == "causal"
        self.prefix, self.suffix = (0, 0) if causal else (len(info.prefix_ids), len(info.suffix_ids))
        check_room(limit, self.prefix + self.suffix)
        self._target_lengths = documents.list_lengths("labels") if info.kind == "target" else None
        sides = [documents.lengths] if self._target_lengths is None else [documents.lengths, self._target_lengths]
        widths = documents.lengths
        if info.kind == "preference":
            self._parts = prompt, *answers = [documents.list_lengths(column) for column in PREFERENCE_COLUMNS]
            sides = [prompt + answer for answer in answers]
            widths = np.maximum(*sides)
        excess = sum(np.maximum(side.astype(np.int64) - limit, 0) for side in sides) if limit else 0
        is_long = np.broadcast_to(np.greater(excess, 0), len(documents))
        most = min(limit or 2**31, 2**31)
        lengths = np.minimum(widths, most)
        fits = np.ones(len(documents), bool) if options.truncate else ~is_long
        kept = fits & self._has_something_to_learn(lengths, causal)
        self._examples = np.flatnonzero(kept).astype(index_type(len(documents)))
        self.longest = int(lengths[kept].max(initial=0))
        self.lengths = lengths[kept].astype(np.min_scalar_type(self.longest))
        self.tokens = self.lengths  # of each row, as a mix counts them
        if info.kind == "preference":
            self.tokens = np.add(*(np.minimum(side[kept], most) for side in sides))
        self.source_bounds = self._examples.searchsorted(documents.source_bounds)
        self._too_long = [int(np.count_nonzero((is_long & ~kept)[a:b])) for a, b in pairwise(documents.source_bounds)]
        rows, cut = len(self.lengths), int(np.sum(excess, where=kept)) if limit else 0
        self.counts = Counts(len(documents), rows, len(documents) - rows, int(is_long.sum()), cut)
        self._report_left_out(too_long=int(np.count_nonzero(~fits)))

    def _report_left_out(self, too_long: int) -> None:
        reasons = []
        if too_long:
            reasons.append(
                f"{too_long:,} for having more than {self._limit:,} tokens (raise max_length, or cut them with "
                "truncate=True)"
            )
        if unlearned := self.counts.rows_left_out - too_long:
            reasons.append(f"{unlearned:,} for having nothing to learn" + (" within max_length" if self._limit else ""))
        if reasons:
            examples = counted(self.counts.documents, "example")
            message = f"Of the {examples} of {self._documents.name}, the loader leaves out {' and '.join(reasons)}."
            if not self.counts.rows:
                raise TokenmillError(f"{message} No row is left.")
            warnings.warn(message, TokenmillWarning, stacklevel=8)

    def check_mix(self, mix: Mix) -> None:
        """The few examples that are left of a source would be repeated until they fill its share."""
        for number, (source, too_long) in enumerate(zip(self._documents.sources, self._too_long, strict=False)):
            if 2 * too_long > source.rows and any(phase.shares and phase.shares[number] for phase in mix.phases):
                raise TokenmillError(
                    f"A row has at most {self._limit:,} tokens, which leaves out {too_long:,} of the "
                    f'{source.rows:,} examples of "{printable(source.name)}". The rest would be repeated to fill its '
                    "share. Raise max_length, give it the share 0 in mix, or take each example once with mix=False."
                )

    def documents(self, rows: np.ndarray) -> np.ndarray:
        return self._examples[rows].astype(np.int64)

    def preference_spans(self, rows: np.ndarray) -> list[Spans]:
        """Of the prompts, the chosen answers and the rejected ones."""
        examples = self.documents(rows)
        prompt, *answers = (lengths[examples].astype(np.int64) for lengths in self._parts)
        sizes = [prompt, *(np.minimum(answer, self.lengths[rows] - prompt) for answer in answers)]
        return [Spans(examples, np.zeros_like(own), own) for own in sizes]

    def spans(self, rows: np.ndarray) -> Spans:
        examples, lengths = self.documents(rows), self.lengths[rows].astype(np.int64)
        whole = self._documents.lengths[examples].astype(np.int64)
        if self._documents.info.kind != "pair" or (lengths == whole).all():
            return self._without_ends(examples, whole, lengths)
        cuts = [self._pair_cut(*row) for row in zip(examples.tolist(), whole.tolist(), lengths.tolist(), strict=True)]
        first_stop, middle, second_stop = np.array(cuts).T
        ranges = (0, first_stop), (middle, second_stop - middle), (whole - self.suffix, self.suffix)
        return spans_of(examples, *ranges)

    def target_spans(self, rows: np.ndarray) -> Spans | None:
        if self._target_lengths is None:
            return None
        examples = self.documents(rows)
        whole = self._target_lengths[examples].astype(np.int64)
        return self._without_ends(examples, whole, np.minimum(whole, self._limit or whole))

    def _has_something_to_learn(self, lengths: np.ndarray, causal: bool) -> np.ndarray:
        """A causal model predicts no row's first token."""
        if self._target_lengths is not None:
            return (self._target_lengths > 0) & (lengths > 0)
        if self._documents.info.kind == "preference":
            return self._parts[0] < lengths
        if self._documents.info.kind in LABELS_PER_TOKEN:
            was_cut = lengths < self._documents.lengths
            return self._documents.first_learned(skip=int(causal)) < lengths - was_cut * self.suffix
        return lengths > int(causal)

    def _without_ends(self, examples: np.ndarray, whole: np.ndarray, lengths: np.ndarray) -> Spans:
        if not self.suffix or (lengths == whole).all():
            return Spans(examples, np.zeros_like(lengths), lengths)
        suffix = np.minimum(self.suffix, lengths)
        return spans_of(examples, (0, lengths - suffix), (whole - suffix, suffix))

    def _pair_cut(self, example: int, whole: int, length: int) -> tuple[int, int, int]:
        """Where the first text is to stop, where the markers after it start, and where the second text is to stop.

        This is `truncation="longest_first"`: the longer text loses tokens until both are equal, and then both do.
        """
        end = whole - self.suffix
        if length == whole:
            return end, end, end
        first_end, second_start = self._between_texts(example, whole)
        first, second = first_end - self.prefix, end - second_start
        room = length - (whole - first - second)
        check_room(length, length - room)
        shorter = min(first, second, room // 2)
        first, second = (room - shorter, shorter) if first > second else (shorter, room - shorter)
        return self.prefix + first, first_end, second_start + second

    def _between_texts(self, example: int, whole: int) -> tuple[int, int]:
        """The range of the markers between a pair's texts. RoBERTa's token types are all 0, but it has separators."""
        documents, end = self._documents, whole - self.suffix
        row = (np.array([example]), np.array([0]), np.array([end]))
        ids = documents.slices(*row)[0].tolist()
        markers = {*documents.info.prefix_ids, *documents.info.suffix_ids} if self.prefix + self.suffix else set()
        has_types = "token_type_ids" in documents.kept_columns
        types = documents.slices(*row, "token_type_ids")[0].tolist() if has_types else []
        found = types.index(1) if 1 in types else next((n for n in range(self.prefix, end) if ids[n] in markers), end)
        start = stop = found
        while start > self.prefix and ids[start - 1] in markers:
            start -= 1
        while stop < end and ids[stop] in markers:
            stop += 1
        return start, stop


Rows = DocumentRows | ExampleRows


def make_rows(documents: Documents, options: Options) -> Rows:
    return DocumentRows(documents, options) if documents.info.kind == "documents" else ExampleRows(documents, options)
