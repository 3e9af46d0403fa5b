"""What kind of place a text names: a path, a web address, a bucket or something on the Hub. Light imports only."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal

from tokenmill.core.places.secrets import expand_references, is_url, unhide, without_secrets
from tokenmill.errors import TokenmillError

Location = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_CHAINED = re.compile(r"(\w+::)+\w+://")  # fsspec's simplecache::s3://bucket
_ONE_SLASH = re.compile(r"([a-z][a-z0-9+]+):[/\\](?![/\\])", re.I)  # a drive has one letter


@dataclass(frozen=True)
class Address:
    kind: Literal["path", "web", "bucket", "hub"]
    name: str  # for people
    url: str = field(repr=False)  # with its secrets. Of the kind "path", the path


def parse_address(text: str) -> Address:
    """Puts in the value of each ${NAME}, so call it where the job runs."""
    given = unhide(text)
    url, name = path_of(expand_references(given)), without_secrets(given)
    if not _is_remote(url):
        return Address("path", name, url)
    if url.lower().startswith(("http://", "https://")):
        return Address("web", name, url)
    return Address("hub" if url.startswith("hf://") and not url.startswith("hf://buckets/") else "bucket", name, url)


def is_address(place: Location) -> bool:
    """Whether an output lies elsewhere than in a folder of this machine."""
    text = os.fspath(place)
    if found := _ONE_SLASH.match(text):
        raise TokenmillError(
            f"{without_secrets(found[1] + '://' + text[found.end() :])} was given with one slash after {found[1]}:, "
            "as pathlib.Path writes it. Pass the address as a string, with both slashes."
        )
    return _is_remote(text)


def path_of(place: str) -> str:
    """The path that a file:// URL names. Anything else comes back as it is."""
    if not place.lower().startswith("file://"):
        return place
    from urllib.request import url2pathname

    return url2pathname(place[len("file://") :].removeprefix("localhost"))


def is_hub_id(text: str) -> bool:
    """Whether it has the form OWNER/NAME, or NAME alone, as `gpt2` has. It may be a path all the same."""
    return _HUB_ID.fullmatch(text) is not None


def split_hub_path(text: str) -> tuple[str, str] | None:
    """OWNER/NAME/FILE, with or without hf://, gives the id and the file, which may be empty."""
    parts = text.removeprefix("hf://").split("/", 2)
    repository = "/".join(parts[:2])
    return (repository, "".join(parts[2:])) if len(parts) > 1 and is_hub_id(repository) else None


def _is_remote(text: str) -> bool:
    return bool(is_url(text) or _CHAINED.match(text)) and not text.lower().startswith("file://")
