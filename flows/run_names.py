"""The name and the tags by which a run is told from others in Prefect's list."""

import re
from typing import Any

from tokenmill.corpus.sources.secrets import without_secrets
from tokenmill.job import Job, unused_settings
from tokenmill.settings import RunSettings
from tokenmill.wording import printable, shorten

_MOST_TAGS = 12
_LONGEST_VALUE = 40
_PATH_SETTINGS = ("like", "tokenizer", "out", "chat_template", "transform", "decontaminate")


def run_name(flow: str, job: Job) -> str:
    """Such as `run corpus, 4,000 tokens like gpt2`."""
    names = [_last_part(path) for path in job.paths[:2]]
    subject = f"{names[0]} and {len(job.paths) - 1:,} more" if len(job.paths) > 2 else " and ".join(names)
    sizes = " and ".join(f"{size:,}" for size in job.vocab_size)
    tokenizer = _last_part(job.tokenizer or "")
    if flow == "select":
        goal = ""
    elif flow == "train" or (flow == "run" and not job.tokenizer):
        goal = f", {sizes} tokens like {_last_part(job.like)}"
    elif flow == "prune":
        goal = f", {tokenizer} down to {sizes} tokens"
    elif job.new_tokens and flow != "tokenize":
        goal = f", {tokenizer} plus {job.new_tokens:,} tokens"
    else:
        goal = f" with {tokenizer}"
    return printable(f"{flow} {subject}{goal}")


def run_tags(flow: str, job: Job) -> list[str]:
    """One for each setting that differs from its default and shapes the result, such as `vocab_size=4000`."""
    left_out = unused_settings(flow) | {"sources", "shard_size"} | (set(RunSettings.model_fields) - {"out"})
    changed = [
        name
        for name, field in Job.model_fields.items()
        if name not in left_out and getattr(job, name) != field.get_default(call_default_factory=True)
    ]
    return ["tokenmill", *(_tag(name, getattr(job, name)) for name in changed[:_MOST_TAGS])]


def _tag(name: str, value: Any) -> str:
    if value is True:
        return name
    parts = map(_last_part if name in _PATH_SETTINGS else str, value if isinstance(value, list) else [value])
    return f"{name}={shorten(printable(','.join(parts)), _LONGEST_VALUE)}"


def _last_part(path: Any) -> str:
    """A name that says little by itself, such as `tokenizer` or `*.jsonl`, keeps its folder."""
    text = without_secrets(str(getattr(path, "path", None) or getattr(path, "__name__", path))).partition("?")[0]
    parts = [part for part in re.split(r"[/\\]", text) if part] or [text]
    return "/".join(parts[-2 if re.match(r"tokenizer\b|\*", parts[-1]) else -1 :])
