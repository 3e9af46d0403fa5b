"""The Python functions. They run the same chain as the flows, on the same workspace, and need no server.

Each takes the settings of a job as keywords, such as `column`, `workspace`, `workers` and `memory`. Two more keywords
are not settings: `progress` shows or hides the progress bars, and `hub_token` opens a private data set. A user's
mistake raises `TokenmillError`.
"""

import os
import posixpath
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from tokenmill.core.collector import no_collections
from tokenmill.core.progress.displays import function_listener
from tokenmill.core.workspace.run import Run
from tokenmill.corpus.selection.drops import RowTotals
from tokenmill.corpus.sources.arguments import listed_sources
from tokenmill.errors import TokenmillError, held_warnings
from tokenmill.flows.chain import run_chain
from tokenmill.flows.plan import make_plan
from tokenmill.job import Job, make_job
from tokenmill.job_kinds import KINDS
from tokenmill.keywords import (
    ExtendOptions,
    Folder,
    PruneOptions,
    RunOptions,
    SelectOptions,
    TokenizeOptions,
    TrainOptions,
)
from tokenmill.output.publishing.destinations import located
from tokenmill.tasks import Plan, Results
from tokenmill.tokenizer.loading import to_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class Selected:
    """What `select` wrote. A path is a string if `out` is an address."""

    out: Path | str
    files: list[Path | str]  # the Parquet shards, in the order of the documents
    report: Path | str
    rows: int  # that were read
    documents: int  # that were kept
    dropped: dict[str, int]  # by reason


@dataclass(frozen=True)
class Tokenized:
    """What `tokenize` wrote. A path is a string if `out` is an address."""

    out: Path | str
    dataset: Path | str  # for `data_loader` and `datasets.load_from_disk`
    tokenizer: Path | str  # for `AutoTokenizer.from_pretrained`
    report: Path | str
    rows: int  # that were read
    documents: int  # that were kept, in all splits
    tokens: int
    dropped: dict[str, int]  # by reason


def run(
    source: Any, out: Folder = "out", *, like: Any = "gpt2", tokenizer: Any = None, **options: Unpack[RunOptions]
) -> "PreTrainedTokenizerFast":
    """Train a tokenizer on the source, tokenize the source with it, and write both to `out`. Returns the tokenizer.

    A given `tokenizer` is used as it is, or extended if `new_tokens` is given too.

        tokenizer = tokenmill.run("corpus/", "out", like="llama3", vocab_size=65536)
    """
    return _tokenizer(*_perform("run", source, options, out=out, like=like, tokenizer=tokenizer))


def select(source: Any, out: Folder, **options: Unpack[SelectOptions]) -> Selected:
    """Write the source's documents to `out/*.parquet`, in the column `text`, and return the paths and counts.

    The order of the files' names is the order of the documents.

        tokenmill.select("reviews.csv", "shards", column="body", deduplicate=True)
    """
    plan, results = _perform("select", source, options, out=out)
    rows = RowTotals.of(results.drops)
    files = [located(plan.job.out, name) for result in results.stages for name in result.outputs.get("shards", ())]
    return Selected(
        located(plan.job.out), files, located(plan.job.out, "report.html"), rows.read, rows.kept, rows.dropped
    )


def train(
    source: Any,
    *,
    like: Any = "gpt2",
    vocab_size: int | str | Sequence[int | str] = 32768,
    **options: Unpack[TrainOptions],
) -> "PreTrainedTokenizerFast":
    """Train a tokenizer like the base, and return it as a transformers tokenizer. With `out`, save it there too.

    Of several sizes, the largest is returned, and all are saved. As in `train_new_from_iterator`,
    `new_special_tokens` adds special tokens, and `length` may tell how many texts there are; it changes no result.

        tokenizer = tokenmill.train("corpus/*.parquet", like=old_tokenizer, vocab_size=52000)
    """
    if options.get("new_tokens"):
        raise TokenmillError("train makes a new vocabulary. To add new_tokens to one, call tokenmill.extend.")
    return _tokenizer(*_perform("train", source, options, like=like, vocab_size=vocab_size))


def extend(
    source: Any, tokenizer: Any, *, new_tokens: int | str, **options: Unpack[ExtendOptions]
) -> "PreTrainedTokenizerFast":
    """Continue the merges of a BPE tokenizer on the source, and return the result. With `out`, save it there too.

    The old ids never change.

        tokenizer = tokenmill.extend("punjabi/", "gpt2", new_tokens=8000, out="out")
    """
    return _tokenizer(*_perform("extend", source, options, tokenizer=tokenizer, new_tokens=new_tokens))


def prune(
    source: Any, tokenizer: Any, *, vocab_size: int | str, **options: Unpack[PruneOptions]
) -> "PreTrainedTokenizerFast":
    """Cut a tokenizer down to the tokens that the source needs most, and return the result.

    With `out`, save it there too, with the map from old ids to new ones that `adapt_model` needs.

        tokenizer = tokenmill.prune("corpus/", "HuggingFaceTB/SmolLM2-135M", vocab_size=24000, out="out")
    """
    return _tokenizer(*_perform("prune", source, options, tokenizer=tokenizer, vocab_size=vocab_size))


def tokenize(source: Any, tokenizer: Any, out: Folder, **options: Unpack[TokenizeOptions]) -> Tokenized:
    """Write `out/dataset` and the tokenizer beside it, and return the paths and counts.

    Each row's `input_ids` equal `tokenizer(text)["input_ids"]`.

        tokenmill.tokenize("corpus/", tokenizer, "out")
    """
    from tokenmill.tasks.tokenize import TokenizeResult

    plan, results = _perform("tokenize", source, options, tokenizer=tokenizer, out=out)
    rows, result = RowTotals.of(results.drops), results.of(TokenizeResult)
    folder = posixpath.normpath(f"dataset/{result.info.tokenizer_folder}")
    paths = (
        located(plan.job.out),
        located(plan.job.out, "dataset"),
        located(plan.job.out, folder),
        located(plan.job.out, "report.html"),
    )
    return Tokenized(*paths, rows.read, rows.kept, result.facts()["tokens"], rows.dropped)


@held_warnings()
def _perform(flow: str, source: Any, options: Mapping[str, Any], **named: Any) -> tuple[Plan, Results]:
    given = {name: value for name, value in {**options, **named}.items() if value is not None}
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in given.items()}
    progress, hub_token = given.pop("progress", None), given.pop("hub_token", None)
    objects = {
        name: given.pop(name)
        for name in Job.marked(lambda marks: marks.path == "tokenizer")
        if not isinstance(given.get(name, ""), str)
    }
    if KINDS[flow].learns:
        given.pop("length", None)  # as `train_new_from_iterator` takes it; our progress goes by bytes
    added = given.pop("new_special_tokens", [])
    job = make_job(given | {"sources": listed_sources(source)})
    if added:
        tokens = [added] if isinstance(added, str) else [str(token) for token in added]
        job = job.model_copy(update={"special_tokens": job.special_tokens + tokens})
    if job.on_cluster:
        raise TokenmillError(
            "The functions run on this machine. For a cluster, use a command with --dask, --ray or --slurm."
        )
    plan = make_plan(flow, job, 0, saves="out" in given, hub_token=hub_token, **objects)
    with (
        function_listener(progress) as listener,
        Run(plan.workspace, plan.budget, listener=listener) as active,
        _transformers_meanwhile() as import_ahead,
    ):
        results = run_chain(active, plan, import_ahead)
    return plan, results


@contextmanager
def _transformers_meanwhile() -> Iterator[Callable[[str], None]]:
    """Only the result needs transformers. Merging and training leave a core idle, so it is imported meanwhile."""

    def load() -> None:
        with suppress(Exception), no_collections():  # making the result raises it again
            from transformers import PreTrainedTokenizerFast  # noqa: F401

    def before_stage(name: str) -> None:
        if name == "merge" and "transformers" not in sys.modules:
            importer.start()
        elif name != "train":
            wait()

    def wait() -> None:
        if importer.is_alive():  # transformers swaps its own module, so a second import at the same time would fail
            importer.join()

    importer = threading.Thread(target=load, name="import")
    yield before_stage
    wait()


def _tokenizer(plan: Plan, results: Results) -> "PreTrainedTokenizerFast":
    if not plan.learns:
        return to_transformers(plan.tokenizer)
    from tokenmill.tasks.train import TrainResult

    return to_transformers(results.of(TrainResult).tokenizers[-1])
