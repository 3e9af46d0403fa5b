"""What a file is: by its name, checked against its first bytes."""

import re
from dataclasses import dataclass
from functools import lru_cache

from tokenmill.errors import TokenmillError

COLUMNAR = ("parquet", "arrow")
ARCHIVES = ("zip", "tar")
HEAD_BYTES = 1024

_KINDS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines"), "json"),
    **dict.fromkeys(("tsv", "tab"), "tsv"),
    **dict.fromkeys(("txt", "text"), "text"),
    **{kind: kind for kind in ("csv", *ARCHIVES)},
}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bzip2", "xz": "xz"}
_COMPRESSED_TARS = {"tgz": "gzip", "tzst": "zstd", "tbz": "bzip2", "tbz2": "bzip2", "txz": "xz"}

# What first bytes can show: the pattern, the words for it, and the suffix under which we read it.
_SIGNATURES = {
    "gzip": (rb"\x1f\x8b", "gzip data", ".gz"),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", "zstd data", ".zst"),
    "bzip2": (rb"BZh[1-9](?:1AY&SY|\x17rE8P)", "bzip2 data", ".bz2"),
    "xz": (rb"\xfd7zXZ\x00", "xz data", ".xz"),
    "zip": (rb"PK(?:\x03\x04|\x05\x06)", "a zip archive (or an Excel or Word file)", ".zip"),
    "parquet": (rb"PAR1[\x00-\x1f]", "a Parquet file", ".parquet"),
    "arrow": (rb"ARROW1\x00|\xff\xff\xff\xff", "an Arrow file", ".arrow"),
    "tar": (rb".{257}ustar(?:\x00|  \x00)", "a tar archive", ".tar"),
    "lfs": (rb"version https://git-lfs", "a Git LFS pointer", None),
    "html": (rb"\s*<(?i:!doctype html|html[ >])", "a web page", None),
    "pdf": (rb"%PDF-\d", "a PDF file", None),
    "office": (rb"\xd0\xcf\x11\xe0", "an Excel or Word file", None),
    "other": (rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18", "a 7z, RAR or LZ4 archive", None),
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (k.encode(), v[0]) for k, v in _SIGNATURES.items()), re.DOTALL)
_REMEDIES = {"lfs": "Fetch the data with git lfs pull.", "html": "Download it again.", "other": "Unpack it first."}


@dataclass(frozen=True, slots=True)
class Format:
    kind: str | None  # None: the name does not say
    compression: str | None = None


def format_of(name: str, forced: str = "auto") -> Format:
    """`forced` overrules the name, except for compression and archives."""
    return _format_of(name.rpartition("/")[2].partition(".")[2], forced)


@lru_cache(maxsize=256)
def _format_of(ending: str, forced: str) -> Format:
    suffixes = ending.lower().split(".")
    if suffixes[-1] in _COMPRESSED_TARS:
        return Format("tar", _COMPRESSED_TARS[suffixes[-1]])
    compression = _COMPRESSIONS[suffixes.pop()] if suffixes[-1] in _COMPRESSIONS else None
    kind = _KINDS.get(suffixes[-1]) if suffixes else None
    return Format(kind if forced == "auto" or kind in ARCHIVES else forced, compression)


def known_format(name: str) -> bool:
    """Whether the name is that of a data file, an archive or a compressed file."""
    return format_of(name) != Format(None)


def check_compression(name: str, head: bytes, compression: str) -> None:
    if (found := signature(head)) != compression:
        raise _misnamed(name, head, found, compression)


def settle_kind(name: str, head: bytes, kind: str | None) -> str:
    """The kind of a file whose decompressed content starts with `head`."""
    found = signature(head)
    if kind is None:
        if found in (*COLUMNAR, "tar"):
            return found
        kind = "json" if re.match(rb'(\xef\xbb\xbf)?\{ ?"', head) else "text"
    expected = kind if kind in _SIGNATURES else None
    if found == expected or (kind, found) in (("text", "html"), ("tar", None)):  # old tars have no signature
        return kind
    raise _misnamed(name, head, found, kind)


def signature(head: bytes) -> str | None:
    match = _SIGNATURE.match(head)
    return match.lastgroup if match else None


def _misnamed(name: str, head: bytes, found: str | None, expected: str) -> TokenmillError:
    wanted = _SIGNATURES[expected][1].partition(" (")[0] if expected in _SIGNATURES else f"a {expected} file"
    if not head:
        return TokenmillError(f"{name} is empty, not {wanted}. Download or write it again.")
    if found is None:
        return TokenmillError(
            f"{name} is not what its name says: it is not {wanted}. Give it the right suffix, or download it again."
        )
    _, words, suffix = _SIGNATURES[found]
    remedy = f"Add {suffix} to its name." if suffix else _REMEDIES.get(found, "Save it as text or CSV.")
    if found == "zip":
        remedy = "Name an archive .zip; save a spreadsheet as CSV."
    return TokenmillError(f"{name} is not what its name says: it is {words}, not {wanted}. {remedy}")
