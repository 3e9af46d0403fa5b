"""Reading a trace of format 1, which had three kinds of verdicts, and held texts and paths itself."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from tokenmill.core.workspace.source_files import SourceFile, Stamp
from tokenmill.corpus.selection.drops import DropLog, Drops, RowLog, compressed, unpack_texts
from tokenmill.corpus.selection.shards import Mask
from tokenmill.output.provenance.local import LocalSource, LocalTrace
from tokenmill.output.provenance.trace import Index, ShardTrace, SplitPart, Trace
from tokenmill.settings import SelectSettings


def converted(index: Index) -> tuple[Trace, LocalTrace]:
    row_log = TypeAdapter(RowLog).validate_python
    drops = [replace(_drops(log["drops"]), source=log["source"], log=row_log(log)) for log in index["logs"]]
    old = {int(position): shard for position, shard in index["shards"].items()}
    shards = {at: ShardTrace(shard["log"], shard["first_document"], shard["documents"]) for at, shard in old.items()}
    masks = {at: shard["mask"].read_bytes() for at, shard in old.items() if shard["mask"]}
    later = [(at, _masked(old[at], mask, index["reasons"])) for at, mask in masks.items()]
    splits: dict[str, list[SplitPart]] = {}
    for split, parts in index["splits"].items():
        for part in parts:
            at, own = part["shard"], _drops(part["drops"])
            mask = Mask(compressed(masks[at]), shards[at].documents, tuple(part["roles"])) if part["roles"] else None
            splits.setdefault(split, []).append(SplitPart(at, own.kept, mask))
            later.append((at, _renumbered(own, mask) if mask and own.counts else own))
    drops += [replace(own, source=drops[shards[at].selected].source, shard=at) for at, own in later]
    trace = Trace([source["name"] for source in index["sources"]], drops, shards, splits, index["tokenizer_hash"])
    texts = {position: own.texts for position, own in enumerate(drops) if own.texts}
    return trace, LocalTrace([_source(source) for source in index["sources"]], {}, texts, {})


def _drops(value: Index) -> Drops:
    return Drops(value["rows"], value["counts"], verdicts=value["verdicts"], texts=value.get("texts"))


def _masked(shard: Index, mask: bytes, reasons: dict[str, str]) -> Drops:
    codes, log = np.frombuffer(mask, np.uint8), DropLog()
    log.add(len(codes), {reason: codes == int(code) for code, reason in reasons.items()})
    originals = np.full((len(codes), 2), -1)
    if shard["originals"]:
        copies = np.load(shard["originals"])
        originals[copies[:, 0]] = copies[:, 1:]
    return replace(log.finish(originals[np.isin(codes, [*map(int, reasons)])]), texts=shard.get("texts"))


def _renumbered(drops: Drops, mask: Mask) -> Drops:
    """Tokenizing counted the members of the split."""
    members, verdicts, log = np.flatnonzero(mask.read()), drops.read_verdicts(), DropLog(text_bytes=2**62)
    log.add(mask.documents, {reason: members[verdicts == code] for code, reason in enumerate(drops.counts, 1)})
    for number, stored in unpack_texts(drops.texts).items():
        if not stored.is_cut:
            log.add_text(int(members[number]), "", stored.text, stored.detail)
    return log.finish()


def _source(source: Index) -> LocalSource:
    settings = {name: value for name, value in source["settings"].items() if name in SelectSettings.model_fields}
    files = {name: _file(name, file) for name, file in source["files"].items()}
    return LocalSource({"document": "line"} | settings, files, source["has_transform"])


def _file(name: str, file: Index) -> SourceFile:
    stamp = None if file["modified_ns"] is None else Stamp(0, file["modified_ns"], 0)
    return SourceFile(Path(file["path"]), name, file["size"], 0, stamp=stamp)
