"""What a folder, a bucket and a repository on the Hub have in common as the place of an output.

Two records of one format lie beside the files. The manifest describes the finished output, and the journal exists
while it is being replaced. No file that they do not claim is touched, and none that the user has changed.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import ClassVar, Generic, Protocol, TypeVar

from tokenmill.core.places.manifests import MANIFEST, Claim, Manifest, read_manifest
from tokenmill.core.places.replacement import Update
from tokenmill.errors import TokenmillError


class Versioned(Protocol):
    @property
    def version(self) -> str | None:
        """It changes with the content. None if there is nothing to go by."""


File = TypeVar("File", bound=Versioned)


class Store(ABC, Generic[File]):
    """A folder, wherever it lies. Names are relative to it."""

    name: str  # for people
    journal: ClassVar[str]

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A small file, or None if it is not there."""

    @abstractmethod
    def names_in(self, folder: str) -> list[str]: ...

    @abstractmethod
    def present(self, names: Iterable[str]) -> dict[str, File]:
        """Those of the files that exist."""

    @abstractmethod
    def check_writable(self, names: Collection[str]) -> None: ...

    @abstractmethod
    def publish(self, update: Update) -> None:
        """Whenever this is stopped, a mix of the old and the new output never opens as if it were whole."""

    @abstractmethod
    def _hash(self, file: File, claim: Claim) -> str | None:
        """Of the file as it is now. None if it is not to be read, and then it counts as unchanged."""

    def exists(self) -> bool:
        """False if it cannot be read before `check_writable` has created it."""
        return True

    def manifest(self) -> Manifest:
        return read_manifest(self.read(MANIFEST))

    def unfinished(self) -> dict[str, Claim]:
        return dict(read_manifest(self.read(self.journal)).claims)

    def claims(self) -> dict[str, Claim]:
        """All the files that are ours."""
        return {**self.manifest().claims, **self.unfinished()}

    def check(self, names: Collection[str]) -> dict[str, Claim]:
        """Refuse a place in which writing `names` would lose something. Gives `claims`."""
        ours = self.claims()
        parts = {ours[name].part for name in names if name in ours}
        self.present_and_ours([*names, *(name for name, claim in ours.items() if claim.part in parts)], ours)
        return ours

    def present_and_ours(self, names: Iterable[str], ours: Mapping[str, Claim]) -> dict[str, File]:
        """Those of the files that exist. One that is someone else's, or that someone has changed, is refused."""
        present = self.present(names)
        for name, file in present.items():
            if name not in ours:
                raise self._foreign(name)
            if self._is_edited(file, ours[name]):
                raise TokenmillError(
                    f"{self._shown(name)} has been changed since tokenmill wrote it, and this run would replace it. "
                    "Move it away or remove it, or choose another --out."
                )
        return present

    def _is_edited(self, file: File, claim: Claim) -> bool:
        """Another version alone proves nothing: the output may have been copied here."""
        if not claim.hash or (claim.version and claim.version == file.version):
            return False
        return self._hash(file, claim) not in (None, claim.hash)

    def _foreign(self, name: str) -> TokenmillError:
        return TokenmillError(
            f"{self._shown(name)} exists, and tokenmill did not write it. Move it away, or choose another --out."
        )

    def _shown(self, name: str) -> str:
        return f"{self.name}/{name}"
