"""A store at an address, where nothing can be renamed and any request may be the last.

The journal, written first, claims the files of an upload in progress, and the manifest is written last. A claimed file
that exists has the hash that the journal gives it, because a file is removed before its claim changes. That is how the
next run knows what it can skip.
"""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

import xxhash

from tokenmill.core.places.manifests import (
    MANIFEST,
    OWN_FOLDER,
    SMALL_BYTES,
    Claim,
    Manifest,
    content_hash,
)
from tokenmill.core.places.remote import RemoteFile, read_range
from tokenmill.core.places.replacement import BLOCKER, GLOBBED, Outputs, Replacement, Update, plan_replacement
from tokenmill.core.places.stores import Store

JOURNAL = f"{OWN_FOLDER}/upload.json"


class RemoteStore(Store[RemoteFile]):
    """Every method retries what may pass."""

    journal = JOURNAL
    globbed: ClassVar[tuple[str, ...]] = GLOBBED  # the suffixes of the files that readers find there by a glob
    atomic_changes: ClassVar[int] = 0  # how many files one `write` can change in a single move

    @abstractmethod
    def files(self, folder: str, recursive: bool = False) -> dict[str, RemoteFile]: ...

    @abstractmethod
    def write(self, contents: Outputs, removed: Sequence[str] = ()) -> None:
        """Remove files, then write files, in no certain order."""

    @abstractmethod
    def parent(self) -> tuple[Self, str] | None:
        """The folder above, and this one's name in it."""

    def prepare(self, contents: Outputs) -> None:
        """Send ahead what an atomic `write` of these files will need."""

    def protections(self) -> Outputs:
        """Files to write first, so that readers of the user's own files never meet those of an unfinished upload."""
        return {}

    def descriptions(self, names: Iterable[str]) -> Outputs:
        """Files that describe an output of these names, and that the store shares with the user."""
        return {}

    def names_in(self, folder: str) -> list[str]:
        return list(self.files(folder))

    def present(self, names: Iterable[str]) -> dict[str, RemoteFile]:
        """Only the folders of these names are listed, since the address may hold much else."""
        names = list(names)
        found: dict[str, RemoteFile] = {}
        for folder in sorted({name.rpartition("/")[0] for name in names}):
            found |= self.files(folder)
        return {name: found[name] for name in names if name in found}

    def check(self, names: Collection[str]) -> dict[str, Claim]:
        self.descriptions(ours := super().check(names))
        return ours

    def publish(self, update: Update) -> None:
        earlier, unfinished = self.manifest(), self.unfinished()
        ours = {**earlier.claims, **unfinished}
        make_report, update = update.report, replace(update, report=None)
        if make_report:  # the earlier one must not lie beside the new results
            update = replace(update, parts={**update.parts, "report": {}})
        contents, new = update.contents, _claims(update)
        present = self.present_and_ours([*new, *update.replaced(ours)], ours)
        old = {name: ours[name] for name in present}
        unchanged = {name for name in old.keys() & new.keys() if _holds(present[name], old[name], new[name])}
        new |= {name: replace(new[name], version=present[name].version) for name in unchanged}
        pending = {name: claim for name, claim in unfinished.items() if name not in update.replaced(unfinished)}
        changes = {name: contents[name] for name in new if name not in unchanged}

        def records(new: Mapping[str, Claim]) -> dict[str, Path | bytes]:
            manifest = update.manifest(earlier, new)
            journal = {JOURNAL: Manifest(pending).stored()} if pending else {}
            return {**self.descriptions(manifest.claims), **journal, MANIFEST: manifest.stored()}

        if len(changes) + len(old.keys() - new.keys()) < self.atomic_changes:
            if make_report:
                self.prepare(changes)
                report = Update({"report": make_report()})
                self.present_and_ours(report.files.keys() - ours.keys(), ours)
                changes, new = changes | report.contents, new | _claims(report)
            obsolete = [name for name in old if name not in new] + ([JOURNAL] if unfinished and not pending else [])
            return self.write(changes | records(new), obsolete)
        self.write(self.protections())
        plan = plan_replacement(Manifest(old).files, update.files, unchanged, self.globbed, can_rename=False)
        self._upload_in_turns(plan, contents, pending | _claims(update), old)
        stored = self.present(new)
        self.write(records({name: replace(new[name], version=file.version) for name, file in stored.items()}))
        self.write({}, [] if pending else [JOURNAL])
        if make_report:
            self.publish(Update({"report": make_report()}))

    def _upload_in_turns(
        self, plan: Replacement, contents: Outputs, new: dict[str, Claim], old: dict[str, Claim]
    ) -> None:
        """The old output stays whole while the token shards go up, which is nearly all of the time."""
        blockers = {name: Claim(part) for name, part in plan.blockers.items()}
        self.write({JOURNAL: Manifest(blockers | new | old).stored()})
        self.write({name: contents[name] for name in plan.early})
        self.write(dict.fromkeys(plan.blockers, BLOCKER), [name for name in plan.withdrawn if name in old])
        replaced = [name for name in (*plan.late, *plan.stale) if name in old and name not in plan.withdrawn]
        self.write({JOURNAL: Manifest(blockers | new).stored()}, replaced)
        self.write({name: contents[name] for name in plan.late if name not in plan.withdrawn})
        for name in plan.late:
            if name in plan.withdrawn:
                self.write({name: contents[name]})
        self.write({}, list(plan.blockers))

    def _hash(self, file: RemoteFile, claim: Claim) -> str | None:
        """A commit cannot record the versions that it will give its files, so it records their sizes. Such a file is
        fetched only if it is small, or JSON."""
        is_large = (file.size or 0) > SMALL_BYTES and not file.file_name.endswith(".json")
        if is_large and claim.version in (None, str(file.size)):
            return None
        digest = xxhash.xxh3_128()
        for block in read_range(file, 0, file.size, lambda: None):
            digest.update(block)
        return digest.hexdigest()


def _holds(file: RemoteFile, old: Claim, new: Claim) -> bool:
    return old.hash == new.hash and str(file.size) == new.version


def _claims(update: Update) -> dict[str, Claim]:
    parts = update.files
    return {
        name: Claim(parts[name], content_hash(data), str(len(data) if isinstance(data, bytes) else data.stat().st_size))
        for name, data in update.contents.items()
    }
