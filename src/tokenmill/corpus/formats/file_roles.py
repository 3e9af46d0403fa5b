"""What a file is for, by its name: on a disk, at an address and in an archive alike."""

import re
from enum import Enum, auto
from functools import lru_cache

from tokenmill.corpus.formats.file_types import ARCHIVES, format_of, known_format


class Role(Enum):
    TABLE = auto()  # a format that only data comes in, such as Parquet, CSV, JSON Lines or an archive
    DATA = auto()  # .txt, .json and .html, which also occur among programs
    TEXT = auto()  # the name says nothing
    PROGRAM = auto()  # with the files that configure or build one
    PAPERWORK = auto()  # it describes the data
    MEDIA = auto()  # pictures, sound, fonts and compiled code, which hold no text
    LEFTOVER = auto()  # a backup, or a file that is still being written


_SUFFIXES = {
    Role.PROGRAM: """
        asm bash bat bazel bzl c cc cfg cjs clj cmake cpp cs css cu cuh cxx dart el erl ex exs f90 go gradle groovy h
        hh hpp hs ini ipynb java jl js jsx kt kts lean less lisp lock lua m mjs mk nim nix php pm proto ps1 pxd py pyi
        pyx r rb rs sass scala scm scss sh sol sql svelte swift tf toml ts tsx vb vue yaml yml zig zsh""",
    Role.MEDIA: """
        aac avi avif bmp class dll dylib eot exe flac gif heic ico jpeg jpg m4a mkv mov mp3 mp4 o ogg opus otf png pyc
        pyd so svg tif tiff ttf wav webm webp woff woff2""",
    Role.PAPERWORK: "cff crc md5 sha1 sha256 sha512",
    Role.LEFTOVER: "bak crdownload incomplete orig part swp tmp",
}
_BY_SUFFIX = {suffix: role for role, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_BY_NAME = re.compile(
    r"(?P<PAPERWORK>(?i:(readme|licen[cs]e)(\.txt|([-_.][-\w]+)?\.(md|rst))?|LICENSE-\w+"
    r"|dataset_infos?\.json|sample_?submission\.csv|_success"
    r"|_(common_)?metadata|(md5|sha\d+)sums(\.txt)?|thumbs\.db|desktop\.ini|~\$.*)"
    r"|(AUTHORS|CHANGELOG|CITATION|CONTRIBUTING|COPYING|DATASHEET|NOTICE)(\.(md|rst|bib))?|_(started|committed)_\d+)"
    r"|(?P<PROGRAM>(GNUm|[Mm])akefile|Dockerfile|CMakeLists\.txt|go\.(mod|sum)|pom\.xml"
    r"|(requirements|constraints)([-_][-\w]+)?\.txt"
    r"|(package(-lock)?|composer|[tj]sconfig[.\w]*|config|(dataset-)?metadata|stats)\.json)"
)
_HIDDEN = re.compile(r"(^|/)(\.(?!\.?/)[^/]*|__MACOSX)(?=/|\Z)")
_PLAIN_DATA = re.compile(r"(.*\.)?(json|txt|text|html?)")


def role_of(path: str) -> Role:
    name = path.rpartition("/")[2]
    if found := _BY_NAME.fullmatch(name):
        return Role[str(found.lastgroup)]
    return _role_by_ending(name.partition(".")[2])


@lru_cache(maxsize=1024)
def _role_by_ending(ending: str) -> Role:
    if ending.endswith("~"):
        return Role.LEFTOVER
    if role := _BY_SUFFIX.get(ending.rpartition(".")[2].lower()):
        return role
    if not known_format(f"name.{ending}"):
        return Role.TEXT
    return Role.DATA if _PLAIN_DATA.fullmatch(ending.lower()) else Role.TABLE


def hidden_part(path: str) -> str | None:
    """The path up to its first hidden name, if it has one."""
    found = _HIDDEN.search(path)
    return path[: found.end()] if found else None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_archive(path: str) -> bool:
    return format_of(path).kind in ARCHIVES
