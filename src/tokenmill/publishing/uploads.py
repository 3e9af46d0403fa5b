"""Publishing to a store, where nothing can be renamed and any request may be the last.

Two records lie beside the files. The manifest, written last, describes the finished output. The journal, written
first, claims the files of an upload in progress. A claimed file that exists has the hash that the journal gives it,
because a file is removed before its claim changes. That is how the next run knows what it can skip.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol, Self

import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.sources.remote import RemoteFile
from tokenmill.workspace.keys import hash_file
from tokenmill.workspace.publish import MANIFEST, MANIFEST_FORMAT, OWN_FOLDER, Outputs, manifest_files
from tokenmill.workspace.replacement import BLOCKER, Replacement, plan_replacement

JOURNAL = f"{OWN_FOLDER}/upload.json"


class Store(Protocol):
    """A folder at an address. Names are relative to it, and every method retries what may pass."""

    name: str  # for people
    globbed: ClassVar[tuple[str, ...]]  # the suffixes of the files that readers find there by a glob
    atomic_changes: int  # how many files one `write` can change in a single move

    def check_writable(self) -> None: ...

    def files(self, folder: str, recursive: bool = False) -> dict[str, RemoteFile]: ...

    def read(self, name: str) -> bytes | None: ...

    def write(self, contents: Outputs, removed: Sequence[str] = ()) -> None:
        """Remove files, then write files, in no certain order."""

    def descriptions(self, names: Iterable[str]) -> Outputs:
        """Files that describe an output of these names, and that the store shares with the user."""

    def parent(self) -> tuple[Self, str] | None:
        """The folder above, and this one's name in it."""


@dataclass(frozen=True)
class Claim:
    """One of our files in a store."""

    part: str
    hash: str | None = None  # None in a manifest that was written for a local folder, and then copied
    version: str | None = None  # the store's own, which shows whether someone has replaced the file since


def read_claims(store: Store, record: str) -> dict[str, Claim]:
    content = store.read(record) or b""
    files = manifest_files(content)
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        details = json.loads(content)["uploads"]
        return {name: Claim(part, *details.get(name, ())) for name, part in files.items()}
    return {name: Claim(part) for name, part in files.items()}


def check_store(store: Store, names: Sequence[str]) -> None:
    store.check_writable()
    ours = read_claims(store, MANIFEST) | read_claims(store, JOURNAL)
    _refuse_foreign(store, [name for name in _present(store, names) if name not in ours])
    store.descriptions(ours)


def upload(store: Store, parts: Mapping[str, Outputs]) -> None:
    """Replace each named part of the output in `store`."""
    contents = {name: content for outputs in parts.values() for name, content in outputs.items()}
    new = {name: Claim(part, _hash(contents[name])) for part, outputs in parts.items() for name in outputs}
    finished, unfinished = read_claims(store, MANIFEST), read_claims(store, JOURNAL)
    ours = finished | unfinished
    present = _present(store, [*new, *(name for name, claim in ours.items() if claim.part in parts)])
    _refuse_foreign(store, [name for name in present if name not in ours])
    old = {name: ours[name] for name in present}
    unchanged = {
        name for name in old.keys() & new.keys() if _holds(present[name], old[name], new[name], contents[name])
    }
    plan = plan_replacement(_parts(old), _parts(new), unchanged, store.globbed, can_rename=False)

    others = {name: claim for name, claim in finished.items() if claim.part not in parts}
    pending = {name: claim for name, claim in unfinished.items() if claim.part not in parts}
    last = dict(store.descriptions(others | new)) | ({JOURNAL: _record(pending)} if pending else {})
    changes = {name: contents[name] for name in new if name not in unchanged}
    obsolete = [name for name in old if name not in new]
    if len(changes) + len(obsolete) < store.atomic_changes:
        obsolete += [JOURNAL] if unfinished and not pending else []
        return store.write(changes | last | {MANIFEST: _record(others | new)}, obsolete)
    _upload_in_turns(store, plan, contents, pending | new, old)
    stored = _present(store, new)
    new = {name: Claim(claim.part, claim.hash, stored[name].version) for name, claim in new.items() if name in stored}
    store.write(last | {MANIFEST: _record(others | new)})
    store.write({}, [] if pending else [JOURNAL])


def _upload_in_turns(
    store: Store, plan: Replacement, contents: Outputs, new: dict[str, Claim], old: dict[str, Claim]
) -> None:
    """The old output stays whole while the token shards go up, which is nearly all of the time."""
    blockers = {name: Claim(part) for name, part in plan.blockers.items()}
    store.write({JOURNAL: _record(blockers | new | old)})
    store.write({name: contents[name] for name in plan.early})
    store.write(dict.fromkeys(plan.blockers, BLOCKER), [name for name in plan.withdrawn if name in old])
    replaced = [name for name in (*plan.late, *plan.stale) if name in old and name not in plan.withdrawn]
    store.write({JOURNAL: _record(blockers | new)}, replaced)
    store.write({name: contents[name] for name in plan.late if name not in plan.withdrawn})
    for name in plan.late:
        if name in plan.withdrawn:
            store.write({name: contents[name]})
    store.write({}, list(plan.blockers))


def _present(store: Store, names: Iterable[str]) -> dict[str, RemoteFile]:
    """Only the folders of these names are listed, since the address may hold much else."""
    names = list(names)
    found: dict[str, RemoteFile] = {}
    for folder in sorted({name.rpartition("/")[0] for name in names}):
        found |= store.files(folder)
    return {name: found[name] for name in names if name in found}


def _refuse_foreign(store: Store, names: list[str]) -> None:
    if names:
        raise TokenmillError(
            f"{store.name}/{names[0]} exists, and tokenmill did not write it. Move it away, or choose another --out."
        )


def _holds(file: RemoteFile, old: Claim, new: Claim, content: Path | bytes) -> bool:
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    return old.hash == new.hash and file.size == size and old.version in (None, file.version)


def _hash(content: Path | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content) if isinstance(content, bytes) else hash_file(content)


def _parts(claims: Mapping[str, Claim]) -> dict[str, str]:
    return {name: claim.part for name, claim in claims.items()}


def _record(claims: Mapping[str, Claim]) -> bytes:
    uploads = {name: [claim.hash, claim.version] for name, claim in claims.items()}
    record = {"format_version": MANIFEST_FORMAT, "files": _parts(claims), "uploads": uploads}
    return json.dumps(record, sort_keys=True).encode()
