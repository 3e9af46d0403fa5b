"""What is compared with what. In each contest the first entry is the one that the others are held against."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.tools import VOCAB_SIZE

PRESETS = ("gpt2", "llama3", "o200k", "multilingual", "gemma", "bert", "t5")
HUB_TOKENIZERS = (
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
REAL_CORPORA = ("prose", "multilingual", "code")
_SIZE = {"vocab_size": VOCAB_SIZE}
_128_BITS = {"NUMBA_CPU_NAME": "nehalem", "NUMBA_CPU_FEATURES": "+ssse3,+sse4.2,+popcnt"}
_GPT2 = {"like": "gpt2"} | _SIZE


@dataclass(frozen=True)
class Entry:
    tool: str  # its name in the tables
    function: str  # in tools.py
    options: dict[str, Any] = field(default_factory=dict)
    form: str = "parquet"  # in inputs.py
    is_slow: bool = False
    is_checked: bool = True  # whether it should give the first entry's result
    needs_server: bool = False
    cores: int | None = None
    in_new_process: bool = False  # the clock starts before the interpreter does
    variables: dict[str, str] = field(default_factory=dict)
    python: str | None = None  # the requirement of a peer that needs an environment of its own

    @property
    def is_ours(self) -> bool:
        return self.function in ("function", "train", "script", "command")

    @property
    def is_whole_process(self) -> bool:
        return self.in_new_process or self.function in ("script", "command")


@dataclass(frozen=True)
class Contest:
    corpus: str
    task: str
    check: str  # in checks.py: vocabulary, ids, texts or compression
    entries: list[Entry]
    tokenizes: bool = False
    preset: str | None = None  # whose trained tokenizer is used. Default: the Hub's GPT-2
    disk_share: float = 0.2  # the disk that a run needs, as a share of the text

    @property
    def is_timed(self) -> bool:
        return self.check != "compression"


_BARE_READ = Entry("bare read", "bare_read", is_checked=False)
_DATASETS_MAP = Entry("datasets.map", "datasets_map", form="arrow", is_slow=True)


def _ours(name: str, **options: Any) -> Entry:
    return Entry("tokenmill", "function", {"name": name} | options)


def _sentencepiece(model: str) -> Entry:
    return Entry("sentencepiece", "sentencepiece", {"model": model} | _SIZE, "txt", is_slow=True)


def _our_trainer(like: str) -> Entry:
    return Entry("tokenmill", "train", {"like": like} | _SIZE)


def _stock_trainer(like: str) -> Entry:
    return Entry("train_new_from_iterator", "train_new_from_iterator", {"like": like} | _SIZE, is_slow=True)


def _train(corpus: str) -> Iterator[Contest]:
    others = [
        Entry("tokenmill, llama3", "train", {"like": "llama3"} | _SIZE, is_checked=False),
        Entry("gigabpe", "gigabpe", _SIZE, "txt"),
        Entry("gigatoken", "gigatoken_train", _SIZE, "parts"),
        Entry("rustbpe", "rustbpe", _SIZE, is_slow=True),
        _stock_trainer("gpt2"),
    ]
    entries = [_our_trainer("gpt2"), *(() if corpus.endswith("wide") else others), _BARE_READ]
    yield Contest(corpus, "train", "vocabulary", entries)


def _tokenize(corpus: str) -> Iterator[Contest]:
    peers = [Entry("gigatoken", "gigatoken", form="parts"), Entry("gigatoken, from Parquet", "gigatoken")]
    peers.append(Entry("tokenizers 1.0.1", "tokenizers_1", python="tokenizers==1.0.1"))
    uncompressed = Entry("tokenmill, uncompressed", "function", {"name": "tokenize"}, "uncompressed.parquet")
    entries = [_ours("tokenize"), uncompressed, *peers, _DATASETS_MAP, _BARE_READ]
    yield Contest(corpus, "tokenize", "ids", entries, tokenizes=True, disk_share=2)


def _whole(corpus: str) -> Iterator[Contest]:
    [train], [tokenize] = _train(corpus), _tokenize(corpus)
    packed = [replace(_ours("tokenize"), form="zst"), Entry("gigatoken", "gigatoken", form="zst")]
    left_out = ("tokenmill, llama3", "rustbpe", "gigatoken, from Parquet", "bare read")
    for contest in (train, tokenize, replace(tokenize, task="tokenize .jsonl.zst", entries=packed)):
        entries = [replace(entry, in_new_process=True) for entry in contest.entries if entry.tool not in left_out]
        yield replace(contest, entries=entries)


def _vectors(corpus: str) -> Iterator[Contest]:
    run = Entry("AVX2", "function", {"name": "run"} | _GPT2)
    yield Contest(corpus, "run", "ids", [run, replace(run, tool="128 bits", variables=_128_BITS)], disk_share=2)


def _presets(corpus: str) -> Iterator[Contest]:
    for preset in PRESETS:
        unigram = [_sentencepiece("unigram")] if preset == "t5" else []
        trainers = [_our_trainer(preset), _stock_trainer(preset), *unigram]
        yield Contest(corpus, f"train {preset}", "vocabulary", trainers)
        encoders = [_ours("tokenize"), _DATASETS_MAP]
        yield Contest(corpus, f"tokenize {preset}", "ids", encoders, tokenizes=True, preset=preset, disk_share=2)
    yield Contest(corpus, "the limit", "texts", [_BARE_READ])


def _quality(corpus: str) -> Iterator[Contest]:
    for preset, peer in (
        ("bert", _stock_trainer("bert")),
        ("t5", _stock_trainer("t5")),
        ("gemma", _sentencepiece("bpe")),
    ):
        yield Contest(corpus, preset, "compression", [_our_trainer(preset), peer])


def _memory(corpus: str) -> Iterator[Contest]:
    entry = Entry("tokenmill train", "command", {"name": "train", "like": "gemma", "memory": "2GB"} | _SIZE)
    yield Contest(corpus, "gemma in 2 GB", "vocabulary", [entry, _BARE_READ], disk_share=5)


def _select(corpus: str) -> Iterator[Contest]:
    for task, form in {"JSONL": "jsonl", "CSV": "csv", "flat CSV": "flat.csv", "small files": "files"}.items():
        options = {"name": "select"} | ({"document": "file"} if form == "files" else {})
        entries = [Entry("DuckDB COPY", "duckdb_copy", form=form), Entry("tokenmill", "function", options, form)]
        yield Contest(corpus, task, "texts", entries, disk_share=2)


def _workers(corpus: str) -> Iterator[Contest]:
    entries = [
        Entry(tool, "function", {"name": "run", "workers": workers} | _GPT2, cores=cores)
        for tool, workers, cores in (("2 workers", 2, 2), ("1 worker", 1, 2), ("1 core", 1, 1))
    ]
    limits = [_BARE_READ, replace(_BARE_READ, tool="bare read, 1 core", cores=1)]
    yield Contest(corpus, "run", "ids", [*entries, *limits], disk_share=2)


def _scale(corpus: str) -> Iterator[Contest]:
    options = {"memory": "4GB"} | _GPT2
    if corpus.endswith("grown-50"):
        yield Contest(corpus, "train", "vocabulary", [_ours("train", **options), _BARE_READ])
        return
    entries = [Entry("function", "script", {"name": "run"} | options), _BARE_READ]
    yield Contest(corpus, "run", "ids", entries, disk_share=1.2)


def _start(corpus: str) -> Iterator[Contest]:
    """Of the functions, `tokenize` is the fairest: those that return a tokenizer also import transformers."""
    job = {"name": "tokenize"}
    entries = [
        Entry("function", "script", job),
        Entry("command, --no-prefect", "command", job | {"no_prefect": True}),
        Entry("command, no server", "command", job),
        Entry("command, tokenmill ui", "command", job, needs_server=True),
        Entry("command, PREFECT_API_URL", "command_with_api_url", job, needs_server=True),
    ]
    yield Contest(corpus, "tokenize", "ids", entries, tokenizes=True, disk_share=2)


# Each suite's contests on a corpus, and its default corpora.
SUITES: dict[str, tuple[Callable[[str], Iterator[Contest]], tuple[str, ...]]] = {
    "whole": (_whole, REAL_CORPORA),
    "train": (_train, ("prose", "wide", "multilingual", "code")),
    "tokenize": (_tokenize, REAL_CORPORA),
    "presets": (_presets, ("prose",)),
    "quality": (_quality, ("sample-prose", "sample-multilingual")),
    "memory": (_memory, ("code", "protein")),
    "select": (_select, ("code",)),
    "workers": (_workers, ("code", "grown-12")),
    "scale": (_scale, ("grown-1.2", "grown-12")),
    "vectors": (_vectors, ("code",)),
    "start": (_start, ("tiny-prose", "code")),
}
