"""Writes stored_5521775.zip. It was run with the code of commit 5521775, and must never be run with another."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

import tokenmill
from tokenmill.cli.main import main

SAMPLE = Path(__file__).parents[2] / "data" / "sample.jsonl"
ADDRESS = "s3://corpus/tokens"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}" + (
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
JOB = {"vocab_size": 600, "validation": 0.2, "deduplicate": True, "keep": "id", "workspace": "workspace"}
OTHER_MIX = {"mix": {"a": 0.2, "b": 0.8}, "epoch_tokens": 3000}
LOADERS = {
    "mixed": ("out", {"batch_size": 4, "max_length": 64}),
    "mixed by tokens": ("out", {"max_tokens": 256, "max_length": 64, "seed": 3}),
    "mixed and packed": ("out", {"batch_size": 2, "max_length": 48, "pack": True}),
    "mixed and packed with EOS": ("out", {"batch_size": 2, "max_length": 48, "pack": True, "add_eos": True}),
    "mixed and packed whole": ("out", {"batch_size": 2, "max_length": 200, "pack": "whole"}),
    "another mix": ("out", {"batch_size": 4, "max_length": 64, **OTHER_MIX}),
    "a rank of a mix": ("out", {"batch_size": 2, "max_length": 64, "rank": 1, "world_size": 2}),
    "packed whole": ("out", {"batch_size": 2, "max_length": 200, "pack": "whole", "mix": False}),
    "packed chats": ("chats", {"batch_size": 2, "max_length": 256, "pack": True}),
}
SHOWN = {
    "kept": ["out", "--row", "2"],
    "duplicate": ["out", "--dropped", "duplicate"],
    "where": ["out", "--dropped", "where"],
    "empty": ["out", "--dropped", "empty"],
    "quality": ["cleaned", "--dropped"],
    "chat": ["chats", "--row", "1"],
}


def sources():
    return [tokenmill.Source("a.jsonl", share=0.7, where="id % 7 > 0"), tokenmill.Source("b.parquet", share=0.3)]


def write_sources():
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = [json.loads(line)["text"][:400] for line in SAMPLE.read_text("utf-8").split("\n")[:-1:12]]
    rows = [{"id": number, "text": text} for number, text in enumerate([*texts, *texts[1:4], ""])]
    turns = [[("user", text[:40]), ("assistant", text[40 : 60 + 2 * at])] for at, text in enumerate(texts[:40])]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    for name, lines in {"a.jsonl": rows[:30], "chats.jsonl": chats}.items():
        Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    pq.write_table(pa.Table.from_pylist(rows[30:]), "b.parquet")
    Path("template.jinja").write_text(TEMPLATE)


def states():
    """For each loader, its state after three batches of its second epoch, and the batches before and after."""
    found = {}
    for name, (folder, options) in LOADERS.items():
        loader = tokenmill.data_loader(f"{folder}/dataset", **options)
        before = [batch["input_ids"].tolist() for batch in loader]
        batches = iter(loader)
        first = [next(batches)["input_ids"].tolist() for _ in range(3)]
        found[name] = {"epoch before": before, "first": first, "state": loader.state_dict()}
        found[name]["rest"] = [batch["input_ids"].tolist() for batch in batches]
    return found


def shown(arguments):
    with redirect_stdout(StringIO()) as printed:
        assert main(["show", *arguments, "--json"]) == 0
    return printed.getvalue()


def upload():
    """The folder `uploaded` gets what the bucket holds. Its versions are ETags, which follow from the content."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_EC2_METADATA_DISABLED="true",
    )
    s3fs.S3FileSystem().mkdir("corpus")
    tokenmill.run(sources(), ADDRESS, **JOB)
    s3fs.S3FileSystem(skip_instance_cache=True).get(ADDRESS, "uploaded", recursive=True)
    server.stop()


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_sources()
        cached = {"workspace": "workspace"}
        tokenmill.run(sources(), "out", **JOB)
        tokenmill.select("a.jsonl", "cleaned", quality="gopher", near_duplicates=True, **cached)
        tokenmill.tokenize(
            "chats.jsonl", "out/tokenizer", "chats", chat="messages", chat_template="template.jinja", **cached
        )
        tokenmill.prune("a.jsonl", "out/tokenizer", vocab_size=400, out="pruned", **cached)
        tokenmill.export("out/tokenizer", "tiktoken", format="tiktoken")
        upload()
        expected = {"loaders": states(), "shown": {name: shown(arguments) for name, arguments in SHOWN.items()}}
        Path("expected.json").write_text(json.dumps(expected))
        shutil.make_archive(str(target.with_suffix("")), "zip")
