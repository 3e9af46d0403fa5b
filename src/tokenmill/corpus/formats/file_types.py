"""What a file is: by its name, checked against its first bytes."""

import codecs
import re
from dataclasses import dataclass
from functools import lru_cache

from tokenmill.errors import TokenmillError
from tokenmill.settings import SelectSettings

COLUMNAR = ("parquet", "arrow")
ARCHIVES = ("zip", "tar")
TEXTUAL = ("text", "csv", "tsv", "json")
PAGES = ("warc", "html")
HEAD_BYTES = 1024

_KINDS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), "arrow"),
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines"), "json"),
    **dict.fromkeys(("tsv", "tab"), "tsv"),
    **dict.fromkeys(("txt", "text"), "text"),
    **dict.fromkeys(("warc", "wet"), "warc"),
    **dict.fromkeys(("html", "htm", "xhtml"), "html"),
    **{kind: kind for kind in ("csv", *ARCHIVES)},
}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bzip2", "xz": "xz"}
_COMPRESSED_TARS = {"tgz": "gzip", "tzst": "zstd", "tbz": "bzip2", "tbz2": "bzip2", "txz": "xz"}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)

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
    "warc": (rb"WARC/\d\.\d+\r?\n", "a WARC file", ".warc"),
    "lfs": (rb"version https://git-lfs", "a Git LFS pointer", None),
    "html": (rb"\s*<(?i:!doctype html|html[ >])", "a web page", None),
    "pdf": (rb"%PDF-\d", "a PDF file", None),
    "office": (rb"\xd0\xcf\x11\xe0", "an Excel or Word file", None),
    "other": (rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18", "a 7z, RAR or LZ4 archive", None),
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (k.encode(), v[0]) for k, v in _SIGNATURES.items()), re.DOTALL)
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\{ ?"')
_ROTATED = re.compile(r"\.\d[\d_-]*(?=\.|$)")  # as in posts.jsonl.1 and posts.jsonl.2024-05-01.gz
_CONTROLS = re.compile(rb"[\x00-\x07\x0e-\x19]")
_REMEDIES = {"lfs": "Fetch the data with git lfs pull.", "html": "Download it again.", "other": "Unpack it first."}


@dataclass(frozen=True, slots=True)
class Format:
    kind: str | None  # None: the name does not say
    compression: str | None = None
    suffix: str = ""  # the last one before that of the compression, like "jsonl"

    @property
    def document(self) -> str:
        """What one document is if this is text, and the settings do not say."""
        return "line" if _KINDS.get(self.suffix) == "text" else "file"


def format_of(name: str, forced: str = "auto") -> Format:
    """`forced` overrules the name, except for compression and archives."""
    return _format_of(name.rpartition("/")[2].partition(".")[2], forced)


@lru_cache(maxsize=256)
def _format_of(ending: str, forced: str) -> Format:
    suffixes = _ROTATED.sub("", f".{ending.lower()}").split(".")
    if suffixes[-1] in _COMPRESSED_TARS:
        return Format("tar", _COMPRESSED_TARS[suffixes[-1]])
    compression = _COMPRESSIONS[suffixes.pop()] if suffixes[-1] in _COMPRESSIONS else None
    kind = _KINDS.get(suffixes[-1])
    return Format(kind if forced == "auto" or kind in ARCHIVES else _KINDS[forced], compression, suffixes[-1])


def packing_of(name: str, forced: str = "auto") -> int:
    """A guess at how many times its size a file holds in text."""
    format = format_of(name, forced)
    return 4 if format.compression or format.kind in ("parquet", "zip") else 1


def known_format(name: str) -> bool:
    """Whether the name is that of a data file, an archive or a compressed file."""
    format = format_of(name)
    return bool(format.kind or format.compression)


def check_compression(name: str, head: bytes, compression: str) -> None:
    if (found := signature(head)) != compression:
        raise _misnamed(name, head, found, compression)


def settle_kind(name: str, head: bytes, format: Format, settings: SelectSettings) -> str:
    """The kind of a file whose decompressed content starts with `head`. Among whole files, it may be "binary"."""
    found, kind = signature(head), format.kind
    if kind is None and found in (*COLUMNAR, "tar", "warc"):
        return found
    if kind is None and _JSON_START.match(head):
        return "json"
    is_repository = settings.format == "text" and settings.document == "file"
    if kind in (None, "text") and (format.document == "file" or is_repository):
        if found in (None, "html", "warc") and not _is_binary(head, settings.encoding):
            return "text"
        if settings.document == "file":
            return "binary"
        if not found:
            raise TokenmillError(
                f"{name} is not text, nor of a format that tokenmill reads. Convert it, or leave it out with a glob. "
                "If it is UTF-16 without a byte-order mark, pass --encoding utf-16-le."
            )
    kind = kind or "text"
    if found == (kind if kind in _SIGNATURES else None):
        return kind
    if (kind, found) in (("text", "html"), ("html", None), ("tar", None)):  # old tars have no signature
        return kind
    raise _misnamed(name, head, found, kind)


def is_plain_text(content: bytes) -> bool:
    """Whether nothing in a file that is valid UTF-8 calls for a closer look."""
    return not (0 in content or content.startswith(codecs.BOM_UTF8) or signature(content) or _JSON_START.match(content))


def is_mostly_controls(head: bytes) -> bool:
    """As is UTF-16 without a byte-order mark, which in many scripts is also valid UTF-8."""
    return 0 in head and len(_CONTROLS.findall(head)) > max(2, len(head) // 4)


def marked_encoding(head: bytes) -> str | None:
    return None if head.isascii() else next((name for mark, name in _MARKS if head.startswith(mark)), None)


def _is_binary(head: bytes, encoding: str | None) -> bool:
    """Text in an encoding that nobody named is not binary: it is refused when it is read."""
    encoding = marked_encoding(head) or encoding or "utf-8"
    if 0 in "a".encode(encoding):
        return False
    return 0 in head or (len(_CONTROLS.findall(head)) > 1 and "\ufffd" in head.decode(errors="replace")[:-1])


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
