"""Publishing to a store, where nothing can be renamed and any request may be the last.

Two records lie beside the files. The manifest, written last, describes the finished output. The journal, written
first, claims the files of an upload in progress. A claimed file that exists has the hash that the journal gives it,
because a file is removed before its claim changes. That is how the next run knows what it can skip.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Protocol, Self

import xxhash

from tokenmill.core.places.manifests import (
    MANIFEST,
    OWN_FOLDER,
    Claim,
    Manifest,
    content_hash,
    edited_file,
    foreign_file,
    read_manifest,
)
from tokenmill.core.places.remote import RemoteFile, read_range
from tokenmill.core.places.replacement import BLOCKER, Outputs, Replacement, Update, plan_replacement
from tokenmill.units import MB

JOURNAL = f"{OWN_FOLDER}/upload.json"
# A commit cannot record the versions that it will give its files, so it records their sizes. Such a file is fetched for
# its hash only if it is small, or JSON.
_SMALL_BYTES = 1 * MB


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

    def prepare(self, contents: Outputs) -> None:
        """Send ahead what an atomic `write` of these files will need."""

    def protections(self) -> Outputs:
        """Files to write first, so that readers of the user's own files never meet those of an unfinished upload."""

    def descriptions(self, names: Iterable[str]) -> Outputs:
        """Files that describe an output of these names, and that the store shares with the user."""

    def parent(self) -> tuple[Self, str] | None:
        """The folder above, and this one's name in it."""


def read_claims(store: Store, record: str) -> dict[str, Claim]:
    return dict(read_manifest(store.read(record)).claims)


def check_store(store: Store, names: Collection[str]) -> None:
    store.check_writable()
    ours = read_claims(store, MANIFEST) | read_claims(store, JOURNAL)
    parts = {ours[name].part for name in names if name in ours}
    _present_and_ours(store, [*names, *(name for name, claim in ours.items() if claim.part in parts)], ours)
    store.descriptions(ours)


def upload(store: Store, update: Update) -> None:
    earlier, unfinished = read_manifest(store.read(MANIFEST)), read_claims(store, JOURNAL)
    ours = {**earlier.claims, **unfinished}
    make_report, update = update.report, replace(update, report=None)
    if make_report:  # the earlier one must not lie beside the new results
        update = replace(update, parts={**update.parts, "report": {}})
    contents, new = update.contents, _claims(update)
    present = _present_and_ours(store, [*new, *update.replaced(ours)], ours)
    old = {name: ours[name] for name in present}
    unchanged = {name for name in old.keys() & new.keys() if _holds(present[name], old[name], new[name])}
    new |= {name: replace(new[name], version=present[name].version) for name in unchanged}
    pending = {name: claim for name, claim in unfinished.items() if name not in update.replaced(unfinished)}
    changes = {name: contents[name] for name in new if name not in unchanged}

    def records(new: Mapping[str, Claim]) -> dict[str, Path | bytes]:
        manifest = update.manifest(earlier, new)
        journal = {JOURNAL: Manifest(pending).stored()} if pending else {}
        return {**store.descriptions(manifest.claims), **journal, MANIFEST: manifest.stored()}

    if len(changes) + len(old.keys() - new.keys()) < store.atomic_changes:
        if make_report:
            store.prepare(changes)
            report = Update({"report": make_report()})
            _present_and_ours(store, report.files.keys() - ours.keys(), ours)
            changes, new = changes | report.contents, new | _claims(report)
        obsolete = [name for name in old if name not in new] + ([JOURNAL] if unfinished and not pending else [])
        return store.write(changes | records(new), obsolete)
    store.write(store.protections())
    plan = plan_replacement(Manifest(old).files, update.files, unchanged, store.globbed, can_rename=False)
    _upload_in_turns(store, plan, contents, pending | _claims(update), old)
    stored = _present(store, new)
    store.write(records({name: replace(new[name], version=file.version) for name, file in stored.items()}))
    store.write({}, [] if pending else [JOURNAL])
    if make_report:
        upload(store, Update({"report": make_report()}))


def _upload_in_turns(
    store: Store, plan: Replacement, contents: Outputs, new: dict[str, Claim], old: dict[str, Claim]
) -> None:
    """The old output stays whole while the token shards go up, which is nearly all of the time."""
    blockers = {name: Claim(part) for name, part in plan.blockers.items()}
    store.write({JOURNAL: Manifest(blockers | new | old).stored()})
    store.write({name: contents[name] for name in plan.early})
    store.write(dict.fromkeys(plan.blockers, BLOCKER), [name for name in plan.withdrawn if name in old])
    replaced = [name for name in (*plan.late, *plan.stale) if name in old and name not in plan.withdrawn]
    store.write({JOURNAL: Manifest(blockers | new).stored()}, replaced)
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


def _present_and_ours(store: Store, names: Iterable[str], ours: Mapping[str, Claim]) -> dict[str, RemoteFile]:
    """Those of the files that exist. One that is someone else's, or that someone has changed, is refused."""
    present = _present(store, names)
    for name, file in present.items():
        if name not in ours:
            raise foreign_file(f"{store.name}/{name}")
        if _is_edited(file, ours[name]):
            raise edited_file(f"{store.name}/{name}")
    return present


def _is_edited(file: RemoteFile, claim: Claim) -> bool:
    """Another version alone proves nothing: the output may have been copied here."""
    if claim.hash is None or (claim.version and claim.version == file.version):
        return False
    is_large = (file.size or 0) > _SMALL_BYTES and not file.file_name.endswith(".json")
    if is_large and claim.version in (None, str(file.size)):
        return False
    digest = xxhash.xxh3_128()
    for block in read_range(file, 0, file.size, lambda: None):
        digest.update(block)
    return digest.hexdigest() != claim.hash


def _holds(file: RemoteFile, old: Claim, new: Claim) -> bool:
    return old.hash == new.hash and str(file.size) == new.version


def _claims(update: Update) -> dict[str, Claim]:
    parts = update.files
    return {
        name: Claim(parts[name], content_hash(data), str(len(data) if isinstance(data, bytes) else data.stat().st_size))
        for name, data in update.contents.items()
    }
