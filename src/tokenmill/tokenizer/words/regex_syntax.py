"""Reading a split pattern as Oniguruma does, the engine of `tokenizers`. What is not known to be safe is refused.

Only the structure is read here. What a set such as `[^\\s\\p{L}]` holds is asked of `tokenizers`, by its text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from tokenizers import Regex

from tokenmill.core.kernels.characters import matching

_DEEPEST = 40
_GROUP = re.compile(r"\((?:\?(?:[>=!]|<[=!]|<\w+>|(?P<on>[im]*)(?:-(?P<off>[im]+))?[:)])|(?![?*]))")
_REPEAT = re.compile(r"(?P<sign>[?*+])(?P<mode>[?+]?)|\{(?P<count>[0-9]+)\}|\{(?!,\})([0-9]*),([0-9]*)\}(\??)")
_SIGNS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_NAMED_SET = re.compile(r"\.|\\[dDhHsSwW]|\\[pP]\{[^}]+\}")
_CODE = re.compile(r"\\x\{([0-9a-fA-F]{1,6})\}|\\x([0-7][0-9a-fA-F])|\\u([0-9a-fA-F]{4})")
_LITERAL = re.compile(r"\\([^0-9a-zA-Z])|([^\\])")
_CONTROL = {rf"\{letter}": character for letter, character in zip("tnrfvae", "\t\n\r\f\v\a\x1b", strict=True)}
_IN_BRACKETS = re.compile(r"\[:\^?[a-z]+:\]|(?P<opens>\[(?!:)\^?\]?)|(?P<closes>\])|\\[^cCM]|[^\[\\]")
_SHORTHANDS = {
    r"\R": r"(?>\r\n|[\n-\r\x{85}\x{2028}\x{2029}])",
    "^": r"\A|(?<=\n)(?!\z)",
    "$": r"(?![^\n])",
    r"\A": r"(?<!(?m:.))",
    r"\z": r"(?!(?m:.))",
    r"\Z": r"(?=\n?\z)",
    r"\b": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)",
    r"\B": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)",
}


class OutsideSubset(Exception):
    """Its text goes on a sentence that begins with the pattern."""


@dataclass(frozen=True)
class OneOf:
    """One character of a set."""

    source: str
    folded: str = ""  # of a literal whose case is ignored

    def holds(self, characters: Sequence[str]) -> np.ndarray:
        return matching(self.source, characters)


@dataclass(frozen=True)
class Series:
    parts: tuple["Expression", ...]


@dataclass(frozen=True)
class Choice:
    parts: tuple["Expression", ...]  # the preferred one first


@dataclass(frozen=True)
class Repeat:
    body: "Expression"
    least: int
    most: int | None
    is_lazy: bool = False


@dataclass(frozen=True)
class Atomic:
    body: "Expression"


@dataclass(frozen=True)
class Ahead:
    body: "Expression"
    is_wanted: bool


@dataclass(frozen=True)
class Behind:
    body: OneOf
    is_wanted: bool


Expression = OneOf | Series | Choice | Repeat | Atomic | Ahead | Behind


def parse(pattern: str) -> Expression:
    reader = _Reader(pattern)
    part = reader.choice(frozenset(), 0)
    if reader.place < len(pattern):
        raise reader.refusal()
    # Oniguruma tries such a pattern only where a line or the text begins, even if its condition fails there.
    if reader.has_condition and _opens_with_dots(part):
        raise OutsideSubset("begins with `.*` or the like, and has an anchor, a look-around or an atomic group")
    return part


def literal(character: str) -> OneOf:
    return OneOf(rf"\x{{{ord(character):X}}}")


def named_characters(pattern: str) -> list[str]:
    """Those that it spells out, or gives by their codes."""
    codes = [int("".join(digits), 16) for digits in _CODE.findall(pattern)]
    return [*pattern, *(chr(code) for code in codes if code < 0xD800 or 0xE000 <= code < 0x110000)]


class _Reader:
    def __init__(self, pattern: str) -> None:
        self._pattern, self.place, self.has_condition = pattern, 0, False

    def refusal(self) -> OutsideSubset:
        return OutsideSubset(f"has `{self._pattern[self.place : self.place + 4]}` at character {self.place + 1}")

    def choice(self, flags: frozenset[str], depth: int) -> Expression:
        if depth > _DEEPEST:
            raise OutsideSubset(f"has groups more than {_DEEPEST} deep")
        rows = [self._row(flags, depth)]
        while self._skip("|"):
            rows.append(self._row(flags, depth))
        return Choice(tuple(rows)) if len(rows) > 1 else rows[0]

    def _skip(self, text: str) -> bool:
        found = self._pattern.startswith(text, self.place)
        self.place += found * len(text)
        return found

    def _take(self, form: re.Pattern[str]) -> re.Match[str] | None:
        if found := form.match(self._pattern, self.place):
            self.place = found.end()
        return found

    def _row(self, flags: frozenset[str], depth: int) -> Expression:
        parts: list[Expression] = []
        while self.place < len(self._pattern) and self._pattern[self.place] not in "|)":
            part, repeats = self._atom(flags, depth), 0
            while found := self._take(_REPEAT):
                body, part, repeats = part, _repeated(part, found), repeats + 1
                self.has_condition |= isinstance(part, Atomic)
                # After `{1}`, Oniguruma gives the next repeat to a group's last character.
                if depth + repeats > _DEEPEST or (part is body and _REPEAT.match(self._pattern, self.place)):
                    raise self.refusal()
            parts += part.parts if isinstance(part, Series) else [part]
        _check_folding(parts)
        return parts[0] if len(parts) == 1 else Series(tuple(parts))

    def _atom(self, flags: frozenset[str], depth: int) -> Expression:
        if opening := self._take(_GROUP):
            return self._group(opening, flags, depth + 1)
        if self._pattern[self.place] == "(" or _REPEAT.match(self._pattern, self.place):
            raise self.refusal()
        if shorthand := next(filter(self._skip, _SHORTHANDS), None):
            self.has_condition = True
            return parse(_SHORTHANDS[shorthand])
        if self._pattern[self.place] == "[":
            return _set(self._brackets(), flags)
        if named := self._take(_NAMED_SET):
            return _set(named[0], flags)
        character = self._character()
        if "i" not in flags:
            return literal(character)
        if len(character.casefold()) > 1:
            raise _folds(character)
        return OneOf(f"(?i:{literal(character).source})", character.casefold())

    def _character(self) -> str:
        if control := next(filter(self._skip, _CONTROL), None):
            return _CONTROL[control]
        if self._pattern.startswith((r"\x", r"\u"), self.place):
            code = _CODE.match(self._pattern, self.place)
            if code and (named := named_characters(code[0])[len(code[0]) :]):
                self.place = code.end()
                return named[0]
        elif found := self._take(_LITERAL):
            return found[1] or found[2]
        raise self.refusal()

    def _brackets(self) -> str:
        start, depth = self.place, 0
        while found := self._take(_IN_BRACKETS):
            depth += bool(found["opens"]) - bool(found["closes"])
            if not depth:
                return self._pattern[start : self.place]
        raise self.refusal()

    def _group(self, opening: re.Match[str], flags: frozenset[str], depth: int) -> Expression:
        body = self.choice(flags.union(opening["on"] or "").difference(opening["off"] or ""), depth)
        kind = opening[0][2:]
        # Flags on their own take in all the rest of their group: `a(?i)b|c` is `a(?i:b|c)`.
        if not kind.endswith(")") and not self._skip(")"):
            raise self.refusal()
        self.has_condition |= kind in ("<=", "<!", "=", "!", ">")
        if kind in ("<=", "<!"):
            return _behind(body, kind == "<=")
        return Ahead(body, kind == "=") if kind in ("=", "!") else Atomic(body) if kind == ">" else body


def _set(source: str, flags: frozenset[str]) -> OneOf:
    found = OneOf(f"(?{''.join(sorted(flags))}:{source})" if flags else source)
    try:
        Regex(found.source)
    except Exception:  # `tokenizers` raises nothing narrower
        raise OutsideSubset(f"has the set `{source}`") from None
    gains_folds = "i" in flags and source.startswith("[") and not source.startswith("[^")
    if gains_folds and (held := found.holds(list(_long_folds()))).any():
        raise _folds(list(_long_folds())[held.argmax()])
    return found


def _behind(body: Expression, is_wanted: bool) -> Expression:
    if isinstance(body, OneOf):
        return Behind(body, is_wanted)
    if not isinstance(body, Choice):
        raise OutsideSubset("looks behind at more than one character")
    return (Choice if is_wanted else Series)(tuple(_behind(part, is_wanted) for part in body.parts))


def _repeated(body: Expression, found: re.Match[str]) -> Expression:
    """A `+` after braces is one more repeat, and so is a `?` after `{n}`."""
    if found["sign"]:
        repeat = Repeat(body, *_SIGNS[found["sign"]], is_lazy=found["mode"] == "?")
    elif found["count"]:
        repeat = Repeat(body, int(found["count"]), int(found["count"]))
    else:
        repeat = Repeat(body, int(found[4] or 0), int(found[5]) if found[5] else None, is_lazy=bool(found[6]))
    if repeat.most is not None and repeat.most < max(1, repeat.least):
        raise OutsideSubset(f"has the repeat `{found[0]}`")
    if isinstance(body, Repeat) and isinstance(body.body, OneOf) and not (body.least or body.is_lazy or repeat.is_lazy):
        repeat = Repeat(body.body, 0, body.most and repeat.most and body.most * repeat.most)  # as in `\d{0,3}+`
        return Atomic(repeat) if found["mode"] == "+" else repeat
    # Oniguruma has rules of its own for an empty round, and rewrites a lazy repeat with another around or inside it.
    if _may_be_empty(body) and repeat.most != 1:
        raise OutsideSubset("repeats a part that may match nothing")
    if isinstance(body, Repeat) and (body.is_lazy or repeat.is_lazy):
        raise OutsideSubset("has a lazy repeat directly inside or around another repeat")
    if (repeat.least, repeat.most) == (1, 1) and found["mode"] != "+":
        return body
    return Atomic(repeat) if found["mode"] == "+" else repeat


def _may_be_empty(part: Expression) -> bool:
    match part:
        case Series(parts):
            return all(map(_may_be_empty, parts))
        case Choice(parts):
            return any(map(_may_be_empty, parts))
        case Repeat(body, least):
            return least == 0 or _may_be_empty(body)
        case Atomic(body):
            return _may_be_empty(body)
    return not isinstance(part, OneOf)


def _opens_with_dots(part: Expression, is_endless: bool = False) -> bool:
    match part:
        case Series(parts):
            reached = next((count for count, inner in enumerate(parts, 1) if not _may_be_empty(inner)), len(parts))
            return any(map(_opens_with_dots, parts[:reached]))
        case Choice(parts):
            return all(map(_opens_with_dots, parts))
        case Repeat(body, _, most):
            return _opens_with_dots(body, is_endless or most is None)
        case Atomic(body):
            return _opens_with_dots(body, is_endless)
    return is_endless and isinstance(part, OneOf) and part.source.endswith((".", ":.)"))


# Where case is ignored, `ß` matches "ss" and `ss` matches "ß". A set of single characters cannot say that.


@cache
def _long_folds() -> dict[str, str]:
    characters = map(chr, [*range(0xDF, 0x588), *range(0x1E96, 0x2000), *range(0xFB00, 0xFB18)])
    return {character: character.casefold() for character in characters if len(character.casefold()) > 1}


def _check_folding(parts: list[Expression]) -> None:
    if any(isinstance(part, OneOf) and part.folded for part in parts):
        folded = "".join(isinstance(part, OneOf) and part.folded or " " for part in parts)
        for character, fold in _long_folds().items():
            if fold in folded:
                raise _folds(character)


def _folds(character: str) -> OutsideSubset:
    return OutsideSubset(f"ignores case where {character!r} and {character.casefold()!r} would be the same")
