"""Tokenizing chats with loss masks, or preference pairs, beside TRL's own preparation on the same cores.

    python -m benchmarks.chats [--chats 200000] [--template smollm2] [--tools-share 0] [--pairs]

Each tool starts from the same JSONL file in a new process, with empty caches, and ends with the ids on disk. Imports
and loading the tokenizer are outside the clock for both. For chats TRL gets the marked twin of the template, since it
cannot do without one.
"""

import json
import random
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyarrow.parquet as pq

from benchmarks.measuring import PROSE, Stopwatch, command_line, in_new_process
from benchmarks.tools import cores

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMPARED_CHATS = 2000
_PARTS = ("prompt", "chosen", "rejected")


def write_chats(path: Path, count: int, tools_share: float = 0, pairs: bool = False, prose: Path = PROSE) -> None:
    """One to four exchanges, cut from real prose at random places. A third of the chats have a system message.

    A pair has two last answers.
    """
    text = "\n".join(next(pq.ParquetFile(prose).iter_batches(5000, columns=["text"]))["text"].to_pylist())
    chooser = random.Random(0)

    def passage(typical: int) -> str:
        start = chooser.randrange(len(text) - 100 * typical)
        passage = text[start : start + 10 + int(chooser.lognormvariate(0, 0.7) * typical)].strip() or "Yes."
        return passage + "\n" * (chooser.random() < 0.05)

    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            messages: list[dict[str, Any]] = [{"role": "system", "content": passage(80)}] * (chooser.random() < 1 / 3)
            for _ in range(chooser.choice([1, 1, 2, 2, 3, 4])):
                messages += [{"role": "user", "content": passage(120)}, {"role": "assistant", "content": passage(400)}]
            row: dict[str, Any] = {"messages": messages}
            if tools_share:
                row["tools"] = "[]"
            if chooser.random() < tools_share:
                name, parameters = f"search_{number}", {"type": "object", "properties": {"query": {"type": "string"}}}
                call = {"type": "function", "function": {"name": name, "arguments": {"query": passage(30)}}}
                calling = {"role": "assistant", "content": "", "tool_calls": [call]}
                messages[-1:-1] = [calling, {"role": "tool", "content": passage(300)}]
                tool = {"name": name, "description": passage(80), "parameters": parameters}
                row["tools"] = json.dumps([{"type": "function", "function": tool}])
            if pairs:
                *prompt, chosen = row.pop("messages")
                row |= {"prompt": prompt, "chosen": [chosen], "rejected": [chosen | {"content": passage(400)}]}
            print(json.dumps(row, ensure_ascii=False), file=file)


def by_tokenmill(chats: Path, template: Path, scratch: Path, pairs: bool) -> dict[str, Any]:
    import datasets
    from transformers import AutoTokenizer

    import tokenmill

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    options = {"chat_template": template} | ({name: name for name in _PARTS} if pairs else {"chat": "messages"})
    stopwatch = Stopwatch()
    tokenmill.tokenize(chats, tokenizer, scratch / "out", workspace=scratch / "workspace", progress=False, **options)
    times = stopwatch.read()
    return times | {"ids": _ids(datasets.load_from_disk(scratch / "out/dataset")["train"], pairs)}


def by_trl(chats: Path, template: Path, scratch: Path, pairs: bool) -> dict[str, Any]:
    import datasets
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    common = {"max_length": None, "dataset_num_proc": cores(), "use_cpu": True}
    settings = DPOConfig(scratch, **common) if pairs else SFTConfig(scratch, assistant_only_loss=True, **common)
    tokenizer.chat_template = (template if pairs else template.with_stem(f"{template.stem}_training")).read_text(
        "utf-8"
    )
    # Preparing needs no model.
    trainer = SimpleNamespace(chat_template=tokenizer.chat_template, completion_only_loss=False, _tokenizer=tokenizer)
    stopwatch = Stopwatch()
    rows = datasets.load_dataset("json", data_files=str(chats), cache_dir=str(scratch), split="train")
    if pairs:
        prepared = DPOTrainer._prepare_dataset(trainer, rows, tokenizer, settings, "train")
    else:
        prepared = SFTTrainer._prepare_dataset(trainer, rows, tokenizer, settings, False, None, "train")
    return stopwatch.read() | {"ids": _ids(prepared, pairs)}


def _ids(dataset: Any, pairs: bool) -> list[Any]:
    rows = dataset[:_COMPARED_CHATS]
    return list(zip(*(rows[f"{name}_ids"] for name in (_PARTS if pairs else ["input"])), strict=True))


def _timed(tool: Any, chats: Path, template: Path, pairs: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        return in_new_process(tool, chats, template, Path(scratch), pairs)


def measure(
    chats: int = 200_000, template: str = "smollm2", tools_share: float = 0, pairs: bool = False
) -> dict[str, Any]:
    """`template` is a name in trl's chat_templates folder. `tools_share` of the chats have a tool and a call."""
    trl = find_spec("trl")
    assert trl and trl.origin, "install the bench extra"
    path = Path(trl.origin).parent / "chat_templates" / f"{template}.jinja"
    with tempfile.TemporaryDirectory() as folder:
        write_chats(source := Path(folder, "chats.jsonl"), chats, tools_share, pairs)
        write_chats(few := Path(folder, "few.jsonl"), 10, tools_share, pairs)
        _timed(by_tokenmill, few, path, pairs)  # compiles
        ours, theirs = (_timed(tool, source, path, pairs) for tool in (by_tokenmill, by_trl))
        # Some twins render other text than their template does: Qwen3's keeps the reasoning of earlier turns.
        equal = sum(first == second for first, second in zip(ours.pop("ids"), theirs.pop("ids"), strict=True))
        return {
            "bytes": source.stat().st_size,
            "tokenmill": ours,
            "trl": theirs,
            "ratio": round(theirs["wall_seconds"] / ours["wall_seconds"], 1),
            "equal_ids": f"{equal} of {min(chats, _COMPARED_CHATS)}",
        }


if __name__ == "__main__":
    command_line(measure)
