"""Replacing email and IP addresses by placeholders. What becomes of a text depends on that text alone.

Arrow finds the few texts that may hold an address. In those, each search begins at a sign that every address has, so
the time stays linear in a text of any shape.
"""

import ipaddress
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.corpus.cleaning.character_sets import UNSPACED
from tokenmill.corpus.formats.arrow_strings import as_mask

MASKS_VERSION = 1
_CONTEXT = 80  # the characters before a sign that are looked at

# Where words have no spaces, or take endings as in Korean, an address begins and ends with the script.
_LETTER = rf"[^\W_{UNSPACED}\uac00-\ud7af]"
_AT = r"(?:@|%40|\uff20)"
_MAIL_DOMAIN = re.compile(rf"{_AT}(?:(?:{_LETTER}|-){{1,63}}\.){{1,8}}(xn--[\w-]+|(?:(?!\d){_LETTER}){{2,24}})")
_MAILBOX_BACKWARDS = re.compile(rf"(?:{_LETTER}|[_%+-]|\.(?!\.)|'(?={_LETTER}))+(?<![.-])")
_ESCAPES = ("\\n", "\\r", "\\t")  # in code and in JSON, their letter is no part of the address
_FILE_ENDINGS = {"png", "jpg", "jpeg", "gif", "svg", "webp", "ico", "css", "js", "service", "socket", "timer"}

_DOTTED = re.compile(r"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]{1,3}(?![0-9a-zA-Z]|\.[0-9])")
_FIRST_NUMBER = re.compile(r"(?:(?<![0-9a-zA-Z])(?<![0-9]\.)|(?<=\\[nrt])|(?<=[iI][pP]))[0-9]{1,3}\Z")
_THOUSANDS = re.compile(r"(?=.*\.0)[1-9][0-9]?(\.[0-9]{3}){3}")
_VERSION_BEFORE = re.compile(
    r"""(?:
        (?i: (?: (?<!con)versi[oó]n
               | (?<![a-z])(?:ver|release|build|revision|rev|firmware|section|sec|chapter|ch|clause|paragraph) )
             (?:s|e|en)? (?:[ _]?(?:number|no\.|string|is|was|to))?
           | (?<![\w-])v | §|версия|версии|版本号?[为是]?|バージョンは?|버전
        ) [\s_.:：=("'`*>-]{0,8}
      | (?<![\w/.])[A-Z][a-z]\w+/                                      # Chrome/120.0.0.0
      | \w(?<!ip)(?<!addr)(?<!host)(?<!src)(?<!dst)(?:[=~]=|[ ]?\(?[<>]=[ ]?)    # requests==1.2.3.4
    )
    (?:v?[0-9]+(?:\.[0-9]+)+(?:,?\s(?:and|or|to|through|->|→|-)\s|,\s?|-))*  # versions 1.2.3 to 1.2.3.4
    \Z""",
    re.VERBOSE,
)
_VERSION_AFTER = re.compile(
    r"[-.+~](?:alpha|beta|rc|dev|post|SNAPSHOT|tar|tgz|zip|jar|whl)(?![a-z])| (?:release|版本?)\b"
)

_COLONS = re.compile(r":(?=[0-9a-fA-F]{0,4}:)[0-9a-fA-F:]{2,44}(?:(?:\.[0-9]{1,3}){3})?")
_FIRST_GROUP = re.compile(r"(?<![0-9a-zA-Z_])[0-9a-fA-F]{0,4}\Z")
_GLOBAL_OR_LOCAL = re.compile(r"[23f][0-9a-f]{3}:|::ffff:", re.IGNORECASE)  # so that `a[1::2]` and `Add::add` stay

Span = tuple[int, int]


def _emails(text: str) -> Iterator[Span]:
    for domain in _MAIL_DOMAIN.finditer(text):
        mailbox = _MAILBOX_BACKWARDS.match(text[max(domain.start() - _CONTEXT, 0) : domain.start()][::-1])
        if mailbox and domain[1].lower() not in _FILE_ENDINGS:  # logo@2x.png
            start = domain.start() - mailbox.end()
            yield start + (text[start - 1 : start + 1] in _ESCAPES), domain.end()


def _ipv4(text: str) -> Iterator[Span]:
    for rest in _DOTTED.finditer(text):
        if first := _FIRST_NUMBER.search(text, max(rest.start() - 3, 0), rest.start()):
            start, end = first.start(), rest.end()
            is_version = _VERSION_AFTER.match(text, end) or _VERSION_BEFORE.search(
                text, max(start - _CONTEXT, 0), start
            )
            if max(map(int, text[start:end].split("."))) < 256 and not (
                is_version or _THOUSANDS.match(text, start, end)
            ):
                yield start, end


def _ipv6(text: str) -> Iterator[Span]:
    for rest in _COLONS.finditer(text):
        first = _FIRST_GROUP.search(text, max(rest.start() - 4, 0), rest.start())
        # The first colon may be that of "address:" and the last that of a sentence.
        start = first.start() if first and (first[0] or rest[0].startswith("::")) else rest.start() + 1
        address = re.sub("(?<!:):$", "", text[start : rest.end()])
        if _GLOBAL_OR_LOCAL.match(address):
            for candidate in (address, address.rpartition(":")[0]):  # the second without a port
                if _is_ipv6(candidate):
                    yield start, start + len(candidate)
                    break


def _is_ipv6(text: str) -> bool:
    try:
        return bool(ipaddress.IPv6Address(text))
    except ValueError:
        return False


class _Finder(NamedTuple):
    sign: str  # a pattern for Arrow that each address holds
    find: Callable[[str], Iterator[Span]]


PLACEHOLDERS = {"email": "<EMAIL>", "ip": "<IP_ADDRESS>"}
_FINDERS = {
    "email": [_Finder(r"(@|%40|\x{ff20})[^\s.@]+\.\S", _emails)],
    "ip": [_Finder(r":[0-9a-fA-F]{0,4}:[0-9a-fA-F]", _ipv6), _Finder(r"\.\d{1,3}\.\d{1,3}\.\d", _ipv4)],
}


class AddressMasker:
    def __init__(self, kinds: Sequence[str]) -> None:
        self.counts = {kind: 0 for kind in PLACEHOLDERS if kind in kinds}  # what it has replaced

    def __call__(self, values: pa.Array) -> pa.Array:
        """The values with all their text masked, also that inside lists and records."""
        kind = values.type
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            for name in self.counts:
                for finder in _FINDERS[name]:
                    values = self._replace(values, name, finder)
            return values
        if pa.types.is_struct(kind) and kind.num_fields:
            return pa.StructArray.from_arrays([*map(self, values.flatten())], fields=list(kind), mask=values.is_null())
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            offsets = np.cumsum([0, *pc.list_value_length(values).fill_null(0).to_pylist()])
            return type(values).from_arrays(offsets, self(values.flatten()), kind, mask=values.is_null())
        if pa.types.is_fixed_size_list(kind):
            return self(values.cast(pa.list_(kind.value_field))).cast(kind)
        return values

    def _replace(self, texts: pa.Array, kind: str, finder: _Finder) -> pa.Array:
        suspects = pc.indices_nonzero(pc.match_substring_regex(texts, finder.sign))
        is_changed, changed = np.zeros(len(texts), bool), []
        for position, text in zip(suspects.to_pylist(), texts.take(suspects).to_pylist(), strict=True):
            pieces, done = [], 0
            for start, end in finder.find(text):
                pieces.append(text[done : max(start, done)])
                done = end
            if pieces:
                self.counts[kind] += len(pieces)
                is_changed[position] = True
                changed.append(PLACEHOLDERS[kind].join([*pieces, text[done:]]))
        return pc.replace_with_mask(texts, as_mask(is_changed), pa.array(changed, texts.type)) if changed else texts
