"""What is timed. Each tool goes from `source` on disk to a result saved in the empty folder `out`."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

VOCAB_SIZE = 32768
END_OF_TEXT = "<|endoftext|>"
_GEMMA_STYLE = {
    "byte_fallback": True,
    "split_digits": True,
    "normalization_rule_name": "identity",
    "add_dummy_prefix": False,
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "user_defined_symbols": [character * count for character in "\n\t" for count in range(1, 9)],  # it learns none
}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def function(source: Path, out: Path, name: str, **options: Any) -> None:
    import tokenmill

    getattr(tokenmill, name)(source, out=out, workspace=out.with_name("workspace"), **options)


def train(source: Path, out: Path, **options: Any) -> None:
    """Saves a tokenizer and no more, as the peers do. With `out=`, it would be judged and reported on too."""
    import tokenmill

    tokenmill.train(source, workspace=out.with_name("workspace"), **options).save_pretrained(out / "tokenizer")


def script(source: Path, out: Path, name: str, **options: Any) -> None:
    """The function in a process of its own, so that its imports count as they do for the command."""
    options |= {"out": str(out), "workspace": str(out.with_name("workspace"))}
    _spawn(["-c", f"import tokenmill; tokenmill.{name}({str(source)!r}, **{options!r})"])


def command(source: Path, out: Path, name: str, variables: dict[str, str] | None = None, **options: Any) -> None:
    options |= {"out": out, "workspace": out.with_name("workspace")}
    flags = [f"--{key.replace('_', '-')}{'' if value is True else f'={value}'}" for key, value in options.items()]
    _spawn([str(Path(sys.executable).with_name("tokenmill")), name, str(source), *flags], variables)


def command_with_api_url(source: Path, out: Path, **options: Any) -> None:
    """To a command with another home, the running server is the user's own."""
    ui = json.loads(Path(os.environ["PREFECT_HOME"], "tokenmill/ui.json").read_bytes())
    settings = {"PREFECT_API_URL": f"{ui['url']}/api", "PREFECT_API_AUTH_STRING": ui["password"]}
    command(source, out, variables=settings | {"PREFECT_HOME": str(out.with_name("home"))}, **options)


def _spawn(arguments: list[str], variables: dict[str, str] | None = None) -> None:
    subprocess.run([sys.executable, *arguments], env=os.environ | (variables or {}), check=True)


def bare_read(source: Path, out: Path) -> None:
    """Decode the text column on all cores, and do nothing else."""
    import pyarrow.parquet as pq

    def read(path: Path, metadata: Any, group: int) -> None:
        file = pq.ParquetFile(path, metadata=metadata, pre_buffer=False)
        for _ in file.iter_batches(500, [group], ["text"], use_threads=False):
            pass

    files = {path: pq.read_metadata(path) for path in (sorted(source.iterdir()) if source.is_dir() else [source])}
    groups = [(path, metadata, group) for path, metadata in files.items() for group in range(metadata.num_row_groups)]
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(lambda group: read(*group), groups))


def _text_batches(source: Path) -> Iterator[list[str]]:
    import pyarrow.parquet as pq

    for batch in pq.ParquetFile(source, pre_buffer=False).iter_batches(1000, columns=["text"]):
        yield batch["text"].to_pylist()


def train_new_from_iterator(source: Path, out: Path, like: str, vocab_size: int) -> None:
    from tokenmill.tokenizer.loading import load_base, to_transformers

    trained = to_transformers(load_base(like)).train_new_from_iterator(
        _text_batches(source), vocab_size, show_progress=False
    )
    trained.save_pretrained(out / "tokenizer")


def gigabpe(source: Path, out: Path, vocab_size: int) -> None:
    import gigabpe

    (out / "tokenizer").mkdir()
    target = str(out / "tokenizer/tokenizer.json")
    settings = {"pretokenizer": "bytelevel", "special_tokens": [END_OF_TEXT], "threads": cores()}
    gigabpe.train_tokenizer([str(source)], vocab_size, target, **settings)


def rustbpe(source: Path, out: Path, vocab_size: int) -> None:
    import rustbpe

    from tokenmill.tokenizer.patterns import GPT2

    tokenizer = rustbpe.Tokenizer()
    texts = (text for batch in _text_batches(source) for text in batch)
    tokenizer.train_from_iterator(texts, vocab_size - 1, pattern=GPT2)  # it has no special token
    ranked = sorted(tokenizer.get_mergeable_ranks(), key=lambda entry: entry[1])
    _save_byte_tokens(out, [bytes(token) for token, _ in ranked[256:]])


def gigatoken_train(source: Path, out: Path, vocab_size: int) -> None:
    import gigatoken

    files = gigatoken.TextFileSource(sorted(source.iterdir()), separator=END_OF_TEXT)
    _, merges = gigatoken.train_bpe(files, vocab_size, [END_OF_TEXT])
    _save_byte_tokens(out, [left + right for left, right in merges])


def _save_byte_tokens(out: Path, tokens: list[bytes]) -> None:
    (out / "tokens.json").write_text(json.dumps([token.hex() for token in tokens]))


def sentencepiece(source: Path, out: Path, model: str, vocab_size: int) -> None:
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        input=str(source),
        model_prefix=str(out / "sentencepiece"),
        model_type=model,
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        max_sentence_length=1 << 20,  # it skips longer lines
        num_threads=cores(),
        minloglevel=2,
        **(_GEMMA_STYLE if model == "bpe" else {}),
    )


def datasets_map(source: Path, out: Path, tokenizer: str) -> None:
    """A process per core, so that the conversion to and from Python objects is parallel too."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import datasets
    from transformers import PreTrainedTokenizerFast

    loaded = PreTrainedTokenizerFast(tokenizer_file=tokenizer)
    datasets.Dataset.from_file(str(source)).map(
        lambda texts: loaded(texts, return_attention_mask=False, return_token_type_ids=False),
        batched=True,
        input_columns="text",
        remove_columns="text",
        features=datasets.Features({"input_ids": datasets.List(datasets.Value("uint16"))}),
        num_proc=cores(),
        cache_file_name=str(out / "ids.arrow"),
        new_fingerprint="benchmark",
    )


def gigatoken(source: Path, out: Path, tokenizer: str) -> None:
    """Ids as uint16 with the documents' lengths. One part is written while the next is encoded."""
    import awkward
    import gigatoken
    import numpy as np

    def write(number: int, documents: Any) -> None:
        awkward.to_numpy(awkward.flatten(documents)).astype(np.uint16).tofile(out / f"{number:05}.ids")
        awkward.to_numpy(awkward.num(documents)).astype(np.int64).tofile(out / f"{number:05}.lengths")

    loaded = gigatoken.Tokenizer(tokenizer)
    if source.suffix == ".zst":  # it unpacks a file on one core, so each part has two files for each core
        files, count = sorted(source.iterdir()), 2 * cores()
        parts = [gigatoken.JsonlFileSource(files[first : first + count]) for first in range(0, len(files), count)]
    elif source.is_dir():
        parts = [gigatoken.TextFileSource([path], separator=END_OF_TEXT) for path in sorted(source.iterdir())]
    else:
        parts = [gigatoken.ParquetFileSource([source], column="text")]
    with ThreadPoolExecutor(1) as writer:
        for written in [writer.submit(write, number, loaded.encode_files(part)) for number, part in enumerate(parts)]:
            written.result()


def tokenizers_1(source: Path, out: Path, tokenizer: str) -> None:
    """Ids as uint16 with the documents' lengths. A batch is read, and another written, while a third is encoded."""
    import numpy as np
    import tokenizers

    def write(number: int, encodings: Any) -> None:
        rows = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        np.concatenate(rows, dtype=np.uint16, casting="unsafe").tofile(out / f"{number:05}.ids")
        np.array([len(row) for row in rows], np.int64).tofile(out / f"{number:05}.lengths")

    compiled, batches, written = tokenizers.Tokenizer.from_file(tokenizer).compile(), _text_batches(source), []
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        ahead = reader.submit(next, batches, None)
        while texts := ahead.result():
            ahead = reader.submit(next, batches, None)
            written.append(writer.submit(write, len(written), compiled.encode_batch(texts)))
    for future in written:
        future.result()


def duckdb_copy(source: Path, out: Path) -> None:
    """The columns and the dialect are declared, so that DuckDB spends nothing on guessing them."""
    import duckdb

    # Its parallel reader starts threads inside fields of several lines, and then refuses a valid file.
    is_parallel = source.name.endswith(".flat.csv")
    queries = {
        ".jsonl": "SELECT text FROM read_json($1, format='newline_delimited', columns={text: 'VARCHAR'})",
        ".csv": "SELECT text FROM read_csv($1, auto_detect=false, header=true, delim=',', quote='\"', escape='\"', "
        f"columns={{id: 'BIGINT', text: 'VARCHAR'}}, parallel={is_parallel})",
        ".files": "SELECT content AS text FROM read_text($1 || '/*/*.txt')",
    }
    with duckdb.connect(config={"threads": cores(), "temp_directory": str(out.with_name("spill"))}) as connection:
        connection.execute(f"COPY ({queries[source.suffix]}) TO $2", [str(source), str(out / "copy.parquet")])
