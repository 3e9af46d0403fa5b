"""The name, the tags and the settings by which a run is told from others in Prefect."""

import re
from typing import Any

from tokenmill.core.places.secrets import without_secrets
from tokenmill.job import Job
from tokenmill.job_kinds import KINDS
from tokenmill.settings import RunSettings
from tokenmill.wording import printable, shorten

_MOST_TAGS = 12
_STORED_SOURCES = 100
_LONGEST_VALUE = 40


def run_name(flow: str, job: Job) -> str:
    """Such as `run corpus, 4,000 tokens like gpt2`."""
    names = [_last_part(path) for path in job.paths[:2]]
    subject = f"{names[0]} and {len(job.paths) - 1:,} more" if len(job.paths) > 2 else " and ".join(names)
    sizes = " and ".join(f"{size:,}" for size in job.vocab_size)
    tokenizer = _last_part(job.tokenizer or "")
    kind = KINDS[flow].for_job(job, bool(job.tokenizer))
    goal = {
        "train": f", {sizes} tokens like {_last_part(job.like)}",
        "prune": f", {tokenizer} down to {sizes} tokens",
        "extend": f", {tokenizer} plus {job.new_tokens or 0:,} tokens",
        None: f" with {tokenizer}" if kind.tokenizes else "",
    }[kind.learns]
    return printable(f"{flow} {subject}{goal}")


def run_tags(flow: str, job: Job) -> list[str]:
    """One for each setting that differs from its default and shapes the result, such as `vocab_size=4000`."""
    left_out = {"sources", "shard_size"} | (set(RunSettings.model_fields) - {"out"})
    tags = [_tag(name, value) for name, value in job.changed(KINDS[flow].uses).items() if name not in left_out]
    return ["tokenmill", *tags[:_MOST_TAGS]]


def with_fewer_sources(settings: dict[str, Any]) -> dict[str, Any]:
    """Prefect refuses to store more than 512 kB, which a shell's glob can easily give."""
    if not isinstance(sources := settings.get("sources"), list) or len(sources) <= _STORED_SOURCES:
        return settings
    return settings | {"sources": [*sources[:_STORED_SOURCES], f"… and {len(sources) - _STORED_SOURCES:,} more"]}


def _tag(name: str, value: Any) -> str:
    if value is True:
        return name
    parts = map(_last_part if Job.marks(name).path else str, value if isinstance(value, list) else [value])
    return f"{name}={shorten(printable(','.join(parts)), _LONGEST_VALUE)}"


def _last_part(path: Any) -> str:
    """A name that says little by itself, such as `tokenizer` or `*.jsonl`, keeps its folder."""
    text = without_secrets(str(getattr(path, "path", None) or getattr(path, "__name__", path))).partition("?")[0]
    parts = [part for part in re.split(r"[/\\]", text) if part] or [text]
    return "/".join(parts[-2 if re.match(r"tokenizer\b|\*", parts[-1]) else -1 :])
