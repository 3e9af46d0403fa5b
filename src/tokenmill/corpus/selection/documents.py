"""From rows to documents: the query, the condition, the transform and the length limits, in that order."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from tokenmill.core.buffers import offsets_of
from tokenmill.core.late_imports import pc
from tokenmill.corpus.examples.canonical import example_texts, make_examples
from tokenmill.corpus.formats.arrays import Picked, pick
from tokenmill.corpus.formats.arrow_strings import as_mask
from tokenmill.corpus.formats.inputs import MAX_DOCUMENT_BYTES, too_large
from tokenmill.corpus.selection.planning import ShardPlan
from tokenmill.corpus.selection.querying import Condition, Locate, Query
from tokenmill.corpus.selection.rows import Rows
from tokenmill.corpus.selection.shard_reader import as_flags
from tokenmill.corpus.selection.user_functions import describe_failure
from tokenmill.corpus.sql.conditions import named_columns
from tokenmill.corpus.sql.queries import check_query
from tokenmill.errors import TokenmillError
from tokenmill.settings import SelectSettings
from tokenmill.wording import printable


@dataclass(frozen=True)
class Judged:
    """What became of some rows. Each has one entry, or one for each result if a query gave several."""

    size: int  # the number of entries
    rows: np.ndarray | None  # for each entry, the position of its row; None if those are the same
    dropped: dict[str, np.ndarray]  # the entries that each reason dropped
    documents: pa.RecordBatch | None  # `text` and the kept columns of the other entries
    text: Callable[[int], str | None]  # of an entry
    details: dict[int, str] = field(default_factory=dict)  # why an entry was dropped
    values: dict[str, np.ndarray] = field(default_factory=dict)  # what a reason measured, for each entry


def check_documents(settings: SelectSettings) -> None:
    """Refuse a condition, a query or a transform that cannot work."""
    for condition in settings.where:
        named_columns(condition)
    if settings.query is not None:
        check_query(settings.query)
    if settings.transform is not None and settings.example_columns:
        raise TokenmillError("A transform changes a text, and these rows give examples. Change them with --query.")


class Judge:
    """Makes the documents of one step. A dropped row counts for the first reason that applies."""

    def __init__(self, plan: ShardPlan, settings: SelectSettings, still_working: Callable[[], None]) -> None:
        self._plan = plan
        self._settings = settings
        self._still_working = still_working
        self._query = Query(settings.query, plan.memory) if settings.query else None
        self._condition = Condition(settings.condition, plan.memory) if settings.condition else None
        self._calls = None
        if plan.transform:
            from tokenmill.corpus.selection.transforms import TransformCalls

            self._calls = TransformCalls(plan.transform, plan.placement, plan.memory // 2)

    def close(self) -> None:
        if self._calls:
            self._calls.close()

    def __call__(self, rows: Rows, place: Locate) -> Iterator[Judged]:
        if not self._query:
            yield self._judge(Picked(rows.texts, rows.kept, rows.examples), rows.table, place)
            return
        done = 0
        unselected = _SourceTexts(rows.table)
        for result, origins in self._query.run(rows.table, rows.name, place):
            self._still_working()
            picked = pick(result, self._plan.choice, rows.name)
            judged = self._judge(picked, result, partial(_place_of_result, place, origins))
            yield _with_unselected(judged, origins, done, unselected)
            done = int(origins[-1]) + 1
        if rest := len(rows) - done:
            yield Judged(
                rest, np.arange(done, len(rows)), {"query": np.arange(rest)}, None, lambda at: unselected(done + at)
            )

    def _judge(self, values: Picked, table: pa.Table, place: Locate) -> Judged:
        settings = self._settings
        made = make_examples(values.examples, self._plan.schema.label_names) if values.examples else None
        texts = made.texts if made else values.texts
        assert texts is not None
        stays = np.ones(len(texts), bool)
        dropped: dict[str, np.ndarray] = {}
        details: dict[int, str] = {}
        measured: dict[str, np.ndarray] = {}

        def drop(reason: str, applies: np.ndarray) -> None:
            if len(positions := np.flatnonzero(stays & applies)):
                dropped[reason] = np.union1d(dropped[reason], positions) if reason in dropped else positions
                stays[positions] = False

        if self._condition:
            drop("where", ~self._condition.met(self._tested(table, texts), place))
        if made:
            details |= {position: cause for position, cause in made.causes.items() if stays[position]}
            if details and settings.on_error == "stop":
                position, cause = next(iter(details.items()))
                raise TokenmillError(f"{place(position)}: {printable(cause)}. Mend it, or pass --on-error skip.")
            for reason, positions in made.dropped.items():
                drop(reason, np.isin(np.arange(len(texts)), positions))
        if texts.null_count:
            drop("null", as_flags(texts.is_null()))
        sizes = np.diff(offsets_of(texts))
        drop("empty", sizes == 0)
        if self._plan.transform:
            texts, returned_none = self._transformed(texts, stays, place, details)
            drop("transform_error", np.isin(np.arange(len(texts)), list(details)))
            drop("transform", returned_none)
            sizes = np.diff(offsets_of(texts))
            drop("empty", sizes == 0)
        if settings.min_characters or settings.max_characters:
            said = example_texts(pc.if_else(as_mask(stays), texts, "{}")).text if made else texts
            lengths = np.frombuffer(pc.utf8_length(said).buffers()[1], np.int32, len(texts))
            measured = {"too_short": lengths, "too_long": lengths}
            drop("too_short", lengths < (settings.min_characters or 0))
            drop("too_long", lengths > (settings.max_characters or np.inf))
        if sizes.max() > MAX_DOCUMENT_BYTES and np.any(too_long := stays & (sizes > MAX_DOCUMENT_BYTES)):
            raise too_large(f"The text of {place(int(too_long.argmax()))}", "Split it, or set --max-characters.")
        batch = pa.record_batch({"text": texts} | values.kept)
        documents = batch.filter(as_mask(stays)) if dropped else batch
        return Judged(len(texts), None, dropped, documents, lambda at: texts[at].as_py(), details, measured)

    def _tested(self, table: pa.Table, texts: pa.Array) -> pa.Table:
        given = {column: table[column] for column in self._plan.choice.tested}
        if not any(column.lower() == "text" for column in given):
            given["text"] = texts
        return pa.table(given)

    def _transformed(
        self, texts: pa.Array, chosen: np.ndarray, place: Locate, failures: dict[int, str]
    ) -> tuple[pa.Array, np.ndarray]:
        """The texts with the chosen ones transformed, and where the function returned None."""
        transform = self._plan.transform
        assert transform and self._calls
        results = texts.view(pa.binary()).to_pylist()
        returned_none = np.zeros(len(results), bool)
        positions = np.flatnonzero(chosen).tolist()
        for position, outcome in zip(positions, self._calls([results[at] for at in positions]), strict=True):
            if isinstance(outcome, bytes):
                results[position] = outcome
            elif outcome is None:
                returned_none[position] = True
            else:
                failures[position] = describe_failure(outcome)
                if self._settings.on_error == "stop":
                    raise TokenmillError(
                        f"{place(position)}: the transform {transform.name} failed with {failures[position]}. "
                        "Mend the function, or pass --on-error skip to drop such rows."
                    ) from outcome
        return pa.array(results, pa.string()), returned_none


class _SourceTexts:
    """Text to show for a row of which the query made nothing: its value in the column with the most text."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        texts = [column for column in table.columns if column.type in (pa.string(), pa.large_string())]
        largest = max(table.columns, key=lambda column: column.nbytes)
        self._column = (
            max(texts, key=lambda column: column.nbytes) if texts and not pa.types.is_nested(largest.type) else None
        )

    def __call__(self, row: int) -> str | None:
        if self._column is not None:
            return self._column[row].as_py()  # type: ignore[no-any-return]
        return json.dumps(self._table.slice(row, 1).to_pylist()[0], ensure_ascii=False, default=str)


def _place_of_result(place: Locate, origins: np.ndarray, position: int) -> object:
    return place(int(origins[position]))


def _with_unselected(judged: Judged, origins: np.ndarray, first: int, unselected: _SourceTexts) -> Judged:
    """Put an entry among the query's results for each row from `first` on that gave none."""
    gave = np.zeros(origins[-1] + 1 - first, bool)
    gave[origins[origins >= first] - first] = True
    missing = np.flatnonzero(~gave) + first
    of_results = np.arange(len(origins)) + missing.searchsorted(origins)
    of_missing = np.arange(len(missing)) + origins.searchsorted(missing)
    rows = np.empty(len(origins) + len(missing), np.int64)
    rows[of_results], rows[of_missing] = origins, missing

    def text(entry: int) -> str | None:
        result = int(of_results.searchsorted(entry))
        is_result = result < len(of_results) and of_results[result] == entry
        return judged.text(result) if is_result else unselected(int(rows[entry]))

    dropped = {"query": of_missing} | {reason: of_results[entries] for reason, entries in judged.dropped.items()}
    details = {int(of_results[entry]): detail for entry, detail in judged.details.items()}
    before = origins.searchsorted(missing)
    values = {reason: np.insert(measured, before, 0) for reason, measured in judged.values.items()}
    return Judged(len(rows), rows, dropped, judged.documents, text, details, values)
