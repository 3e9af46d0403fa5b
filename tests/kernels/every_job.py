"""Trains and tokenizes with each family of model, cleans, and uses an output."""

import io
import json
import tempfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import tokenmill
from tests.texts import sample_texts
from tokenmill.cli.deadline import deadline_after_interrupt
from tokenmill.cli.main import main


def texts():
    return iter([*sample_texts()[:20], "<|endoftext|>", "Write to ada@example.org."])


def run(folder, **options):
    tokenmill.run(texts(), folder / "out", vocab_size=1000, workspace=folder, progress=False, **options)


def clean(folder):
    common = {"workspace": folder, "progress": False}
    for rules in ("gopher", "c4", "fineweb"):
        tokenmill.select(texts(), folder / rules, quality=rules, **common)
    benchmark = iter(sample_texts()[:1])
    options = {"near_duplicates": True, "language": "en", "mask": "email,ip"}
    tokenmill.select(texts(), folder / "rest", decontaminate=benchmark, **options, **common)


def use_an_output(folder):
    from tests.chats import assistant, chat_tokenizer, user, write_rows

    write_rows(folder / "chats.jsonl", [{"messages": [user("Hello."), assistant("Good day.")]}] * 4)
    out = folder / "out"
    tokenmill.tokenize(folder / "chats.jsonl", chat_tokenizer(), out, chat="messages", workspace=folder, progress=False)
    next(iter(tokenmill.data_loader(out / "dataset", batch_size=1, max_length=256, pack="whole")))
    find(out, "Good day")


def change_a_tokenizer(folder):
    """It also gets more ids than 16 bits hold."""
    common = {"workspace": folder, "progress": False}
    tokenizer = tokenmill.train(texts(), vocab_size=1000, **common)
    tokenmill.extend(texts(), tokenizer, new_tokens=100, out=folder / "extended", **common)
    tokenmill.prune(texts(), tokenizer, vocab_size=500, out=folder / "pruned", **common)
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["model"]["vocab"] |= {f"unused{number}": number for number in range(len(tokenizer), 70_000)}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    for dtype in ("int32", "int64"):
        tokenmill.tokenize(texts(), folder / "tokenizer.json", folder / dtype, dtype=dtype, **common)
        find(folder / dtype, "Write to")


def find(out, text):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), deadline_after_interrupt():
        assert main(["show", str(out), "--find", text]) == 0


def in_a_new_folder(job):
    warnings.simplefilter("ignore", tokenmill.TokenmillWarning)
    with tempfile.TemporaryDirectory() as folder:
        job(Path(folder))


if __name__ == "__main__":
    families = [partial(run, like=like) for like in ("t5", "gpt2", "gemma", "bert")]
    for job in [partial(run, superwords=0.2), clean, *families, use_an_output, change_a_tokenizer]:
        in_a_new_folder(job)
