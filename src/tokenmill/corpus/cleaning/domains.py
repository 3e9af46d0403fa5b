"""Which rows come from a blocked domain. A list is stored as the sorted hashes of its domains, 8 bytes for each."""

import io
import re
import unicodedata
from array import array
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.cleaning.named_files import content_hash, named_file
from tokenmill.corpus.formats.file_types import format_of, marked_encoding
from tokenmill.corpus.formats.inputs import decompressed, explain_damage
from tokenmill.errors import TokenmillError
from tokenmill.wording import shorten

DOMAINS_VERSION = 1
_HASHES_NAME = "domains.npy"
_LINES_AT_ONCE = 1 << 16
_PLAIN = re.compile(r"[a-z0-9_][a-z0-9_.-]*[a-z0-9]")
_AUTHORITY = r"(?:[a-zA-Z][\w+.-]*:[/\\]+|//)?(?:[^/\\?#]*@)?(?P<host>\[[^\]]*\]|[^/\\?#:\s]*)"
# A domain, alone or as a URL, a wildcard or an ad blocker's rule, perhaps in quotes.
_ENTRY = re.compile(rf"""["']?(?:\|\||\*\.)?{_AUTHORITY}(?::\d*)?(?:/\*?)?["']?[,;]?""")
_COMMENT = re.compile(r"(?:^|\s)(?:[#!;]|//(?:\s|$)).*|#.*|^\[Adblock.*")
_HOST = re.compile(r"[a-z0-9_-]+(\.+[a-z0-9_-]+)*|[0-9a-f]*:[0-9a-f:.]+")


def block_list_step(run: Run, name: str) -> Step:
    file = named_file(name, "--block-domains")
    key = make_key("block list", DOMAINS_VERSION, content_hash(run, file))
    return Step(f"read the block list {file.path.name}", key, partial(_store_list, file), inputs=(file,))


def _store_list(file: SourceFile, context: StepContext) -> dict[str, object]:
    hashes, name = array("Q"), file.name
    for number, line in enumerate(_lines(file), 1):
        if not number % _LINES_AT_ONCE:
            context.advance(_LINES_AT_ONCE)
        if _PLAIN.fullmatch(line):
            hashes.append(xxh3_64_intdigest(line.encode()))
            continue
        try:
            hashes.extend(xxh3_64_intdigest(host.encode()) for host in _listed_hosts(line))
        except ValueError:
            raise TokenmillError(
                f'{name}, line {number}: "{shorten(line, 80)}" is not a domain. Write one on each line, like '
                "example.com, without a path and in UTF-8. To drop single pages, use --where."
            ) from None
    if not hashes:
        raise TokenmillError(f"{name} lists no domain, so --block-domains would drop nothing. Check the file.")
    ordered = np.frombuffer(hashes, np.uint64)
    ordered.sort()
    np.save(context.folder / _HASHES_NAME, ordered)
    return {"domains": len(ordered)}


def _lines(file: SourceFile) -> Iterator[str]:
    """A byte that is not UTF-8 does no harm in a comment, and makes its line no domain anywhere else."""
    compression = format_of(file.name).compression
    with explain_damage(file.name), open(file.path, "rb") as stored:
        stream = decompressed(stored, compression) if compression else stored
        with io.TextIOWrapper(stream, marked_encoding(stream.peek(4)[:4]) or "utf-8", "replace") as text:
            yield from map(str.strip, text)


class BlockList:
    def __init__(self, folder: Path) -> None:
        self._hashes = np.load(folder / _HASHES_NAME, "r")

    def look_up(self, urls: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """For each url, whether it is blocked, and whether it names a host at all."""
        found = pc.extract_regex(urls.fill_null(""), rf"^[\s<]*{_AUTHORITY}").field("host").dictionary_encode()
        hosts = [_canonical(host.rstrip(">")) for host in found.dictionary.to_pylist()]
        domains = [(at, xxh3_64_intdigest(name.encode())) for at, host in enumerate(hosts) for name in _domains(host)]
        owners, hashes = np.array(domains, np.uint64).reshape(-1, 2).T
        is_blocked = np.zeros(len(hosts), bool)
        is_blocked[owners[self._hashes.take(self._hashes.searchsorted(hashes), mode="clip") == hashes]] = True
        rows = np.asarray(np.from_dlpack(found.indices), np.intp)
        return is_blocked[rows], np.array(["." in host or ":" in host for host in hosts], bool)[rows]


def _listed_hosts(line: str) -> Iterator[str]:
    entries = _COMMENT.sub("", line.lstrip("\ufeff")).split()  # lists that were joined have marks in the middle
    if len(entries) > 1:  # as in /etc/hosts: an address, and the names that lead there
        ip_address(entries.pop(0))
    for entry in entries:
        match = _ENTRY.fullmatch(entry)
        host = _canonical(match["host"].rstrip("\"',;^") if match else entry)
        if not _HOST.fullmatch(host) or "\ufffd" in entry:
            raise ValueError(entry)
        yield host


def _canonical(host: str) -> str:
    """In lower case and punycode. Python's `idna` codec would make one of straße.de and strasse.de."""
    if _PLAIN.fullmatch(host):
        return host
    with suppress(ValueError):
        return str(ip_address(host.strip("[]")))
    labels = unicodedata.normalize("NFKC", unquote(host)).lower().replace("。", ".").strip(".").split(".")
    return ".".join(label if label.isascii() else f"xn--{label[:63].encode('punycode').decode()}" for label in labels)


def _domains(host: str) -> list[str]:
    """The host, and each domain that it lies in."""
    labels = host[-253:].split(".")  # the longest name that DNS allows
    return [".".join(labels[first:]) for first in range(len(labels))]
