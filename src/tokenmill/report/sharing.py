"""The report that goes into the output, which users pass on. The whole one stays in the workspace."""

from itertools import count
from typing import Any

from tokenmill.provenance.privacy import without_paths
from tokenmill.report.summary import Report

NOT_SHARED = "(not shared)"

# Numbers and switches are shared. Of the settings that hold text, only these are, so a new one is private by default.
_SHARED_SETTINGS = {
    *("chat", "tools", "prompt", "completion", "chosen", "rejected", "pair", "target", "label", "column", "keep"),
    *("format", "encoding", "delimiter", "document", "on_error", "hub_config", "hub_split", "hub_revision"),
    *("transform", "block_domains", "quality", "language", "decontaminate", "score", "score_label", "mask"),
    *("like", "tokenizer", "special_tokens", "dtype", "loss"),
}
_OF_DROPPED_ROWS = ("file", "row", "value", "duplicate_of")
_QUOTED = "text"  # the key of what a report quotes from a row


def shared(report: Report, has_rows: bool) -> Report:
    """It quotes only rows that the output has. Of a warning it keeps the first line: the others may quote anything."""
    settings = {
        name: value if name in _SHARED_SETTINGS or _is_numeric(value) else NOT_SHARED
        for name, value in report["settings"].items()
    }
    warnings = [message.partition("\n")[0] for message in report["warnings"]]
    copy: Report = _without_paths(report | {"settings": settings, "warnings": warnings})
    provenance = copy.get("provenance", {"sources": [], "clusters": []})
    for reason in (reason for source in provenance["sources"] for reason in source["dropped"]):
        places = ({name: row[name] for name in _OF_DROPPED_ROWS if name in row} for row in reason["examples"])
        reason["examples"] = [place | {_QUOTED: None} for place in places]
    if not has_rows:
        for example in (*provenance["clusters"], *(row for own in provenance["sources"] for row in own["examples"])):
            example[_QUOTED] = None
        for stage in copy["stages"]:
            for tokenizer in stage["facts"].get("quality", {}).get("tokenizers", ()):
                for source in tokenizer["sources"]:
                    source["split"] = []
    return copy | {"is_shared": True}


def _is_numeric(value: Any) -> bool:
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return all(isinstance(item, int | float | None) for item in values)


def _without_paths(value: Any) -> Any:
    """A copy, in which no string but a row's text has an absolute path."""
    if isinstance(value, str):
        return without_paths(value)
    if isinstance(value, list | tuple):
        return [_without_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    copy: dict[Any, Any] = {}
    for key, item in value.items():
        if (name := _without_paths(key)) in copy:
            name = next(numbered for number in count(2) if (numbered := f"{name} ({number})") not in copy)
        copy[name] = item if key == _QUOTED and isinstance(item, str) else _without_paths(item)
    return copy
