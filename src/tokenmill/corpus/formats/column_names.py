"""Column names as users write them, and as folders of a Hive-partitioned table spell them."""

import re
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import unquote

from tokenmill.errors import TokenmillError
from tokenmill.settings import SelectSettings

FILE = "file"  # a file's path within its source, unless the source has such a column
URL = "url to block"  # in `keep`: the address that `block_domains` tests, in whichever of these columns it is
URL_SPECS = ("url", "uri", "metadata.url", "meta.url", "json.url", "link")

# Names of columns that describe a document and do not hold one.
_DESCRIBING = re.compile(
    r"(.*[_ -])?(id|idx|index|key|uid|uuid|guid|hash|sha\d*|md5|url|uri|link|path|file|filename|date|time|timestamp|at"
    r"|label|labels|class|category|type|role|tag|tags|lang|language|license|source|split|author|meta|metadata)|"
)
_PARTITION = re.compile(r"(?:^|(?<=[/\\]))([^/\\=?]+)=([^/\\]*)(?=[/\\])")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def fold(name: str) -> str:
    return name.strip().casefold()


def describes(name: str) -> bool:
    return bool(_DESCRIBING.fullmatch(fold(name))) or name.endswith(("Id", "ID"))


def top_name(spec: str) -> str:
    return re.split(r"[.\[]", spec)[0]


def match_name(names: Sequence[str], wanted: str) -> str | None:
    """The exact name, or else the only one that differs in letter case or outer spaces."""
    if wanted in names:
        return wanted
    similar = {name for name in names if fold(name) == fold(wanted)}
    return similar.pop() if len(similar) == 1 else None


def own_names(names: Sequence[str], wanted: Sequence[str], file: str) -> dict[str, str]:
    """For each wanted column that the file has, its name there."""
    found = {column: own for column in wanted if (own := match_name(names, column)) is not None}
    for own in found.values():
        if names.count(own) > 1:
            raise TokenmillError(f'{file} has several columns named "{own}". Rename all but one.')
    return found


def text_specs(settings: SelectSettings) -> list[str]:
    """What the settings say about where the text is. Empty if it is to be guessed."""
    if settings.query:
        from tokenmill.corpus.sql.queries import query_names

        return list(query_names(settings.query))
    return [*settings.column, *filter(None, (settings.chat, settings.prompt, settings.completion, settings.chosen))]


def has_text_column(settings: SelectSettings) -> bool:
    """False if the rows give chats, completions or preferences."""
    return not (settings.chat or settings.prompt or settings.chosen)


def wanted_names(settings: SelectSettings) -> frozenset[str]:
    """Folded names of which one should be at the top of a file."""
    return folded_tops(tuple(text_specs(settings)) or ("text",))


@lru_cache(maxsize=64)
def folded_tops(specs: tuple[str, ...]) -> frozenset[str]:
    """The folded top-level columns that the specs can mean: a column may itself have a dot or a comma in its name."""
    return frozenset(fold(name) for spec in specs for name in (spec, *(top_name(part) for part in spec.split(","))))


def partitions_of(name: str) -> dict[str, str]:
    """The columns that a file's folders hold: {"lang": "en"} for data/lang=en/part-0.parquet. Null is ""."""
    if "=" not in name:
        return {}
    found = _PARTITION.findall(name.partition("?")[0] if "://" in name else name)
    return {unquote(key): "" if value == _NULL_PARTITION else unquote(value) for key, value in found}
