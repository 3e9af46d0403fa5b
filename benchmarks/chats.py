"""Tokenizing chats with loss masks, or preference pairs, beside TRL's own preparation on the same cores.

    python -m benchmarks.chats [--chats 200000] [--templates smollm2,qwen3] [--tools-share 0] [--pairs]

Each tool starts from the same JSONL file in a new process, with empty caches, and ends with the ids on disk. Imports
and loading the tokenizer are outside the clock for both. For chats TRL gets the marked twin of the template, since it
cannot do without one.
"""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pyarrow.parquet as pq

from tokenmill.core.workspace.budget import machine_cores

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CORPUS = Path(__file__).parents[1] / "data/corpora/prose.parquet"
_COMPARED_CHATS = 2000
_PARTS = ("prompt", "chosen", "rejected")


def write_chats(path: Path, count: int, tools_share: float = 0, pairs: bool = False) -> None:
    """One to four exchanges, cut from real prose at random places. A third of the chats have a system message.

    A pair has two last answers.
    """
    text = "\n".join(next(pq.ParquetFile(_CORPUS).iter_batches(5000, columns=["text"]))["text"].to_pylist())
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
    started = _now()
    tokenmill.tokenize(chats, tokenizer, scratch / "out", workspace=scratch / "workspace", progress=False, **options)
    times = _since(started)
    return times | {"ids": _ids(datasets.load_from_disk(scratch / "out/dataset")["train"], pairs)}


def by_trl(chats: Path, template: Path, scratch: Path, pairs: bool) -> dict[str, Any]:
    import datasets
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    common = {"max_length": None, "dataset_num_proc": machine_cores(), "use_cpu": True}
    settings = DPOConfig(scratch, **common) if pairs else SFTConfig(scratch, assistant_only_loss=True, **common)
    tokenizer.chat_template = (template if pairs else template.with_stem(f"{template.stem}_training")).read_text(
        "utf-8"
    )
    # Preparing needs no model.
    trainer = SimpleNamespace(chat_template=tokenizer.chat_template, completion_only_loss=False, _tokenizer=tokenizer)
    started = _now()
    rows = datasets.load_dataset("json", data_files=str(chats), cache_dir=str(scratch), split="train")
    if pairs:
        prepared = DPOTrainer._prepare_dataset(trainer, rows, tokenizer, settings, "train")
    else:
        prepared = SFTTrainer._prepare_dataset(trainer, rows, tokenizer, settings, False, None, "train")
    return _since(started) | {"ids": _ids(prepared, pairs)}


def _ids(dataset: Any, pairs: bool) -> list[Any]:
    rows = dataset[:_COMPARED_CHATS]
    return list(zip(*(rows[f"{name}_ids"] for name in (_PARTS if pairs else ["input"])), strict=True))


def _now() -> tuple[float, float]:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return time.perf_counter(), sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _since(started: tuple[float, float]) -> dict[str, float]:
    now = _now()
    return {"seconds": round(now[0] - started[0], 2), "cpu_seconds": round(now[1] - started[1], 2)}


def _in_new_process(tool: Any, chats: Path, template: Path, pairs: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(tool, chats, template, Path(scratch), pairs).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=200_000)
    parser.add_argument("--templates", default="smollm2", help="names in trl's chat_templates folder")
    parser.add_argument("--tools-share", type=float, default=0, help="the share of chats with a tool and a call")
    parser.add_argument("--pairs", action="store_true", help="preference pairs, beside DPOTrainer")
    options = parser.parse_args()
    trl = find_spec("trl")
    assert trl and trl.origin, "install the bench extra"
    with tempfile.TemporaryDirectory() as folder:
        write_chats(chats := Path(folder, "chats.jsonl"), options.chats, options.tools_share, options.pairs)
        write_chats(few := Path(folder, "few.jsonl"), 10)
        _in_new_process(by_tokenmill, few, Path(trl.origin).parent / "chat_templates/smollm2.jinja", False)  # compiles
        for name in options.templates.split(","):
            template = Path(trl.origin).parent / "chat_templates" / f"{name}.jinja"
            ours, theirs = (_in_new_process(tool, chats, template, options.pairs) for tool in (by_tokenmill, by_trl))
            # Some twins render other text than their template does: Qwen3's keeps the reasoning of earlier turns.
            equal = sum(first == second for first, second in zip(ours.pop("ids"), theirs.pop("ids"), strict=True))
            figures = {
                "template": name,
                "pairs" if options.pairs else "chats": options.chats,
                "bytes": chats.stat().st_size,
                "cores": machine_cores(),
            }
            figures |= {"tokenmill": ours, "trl": theirs, "ratio": round(theirs["seconds"] / ours["seconds"], 1)}
            print(json.dumps(figures | {"equal_ids": f"{equal} of {min(options.chats, _COMPARED_CHATS)}"}), flush=True)


if __name__ == "__main__":
    main()
