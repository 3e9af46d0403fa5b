"""Opening a listing's archives, so that their members count as the files of a folder do."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import TypedDict

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.source_files import SourceFile
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.corpus.formats.archives import holds_data, member_names
from tokenmill.corpus.formats.file_roles import hidden_part, is_archive
from tokenmill.corpus.formats.file_types import format_of
from tokenmill.corpus.formats.inputs import Input, Observer, identify
from tokenmill.corpus.sources.folder_records import is_record
from tokenmill.corpus.sources.listings import Listing
from tokenmill.settings import SelectSettings

_VERSION = 1


class _MemberFacts(TypedDict):
    members: dict[str, int]  # the size of each
    records: list[str]


def with_members(run: Run, listing: Listing, archives: Mapping[str, SourceFile], settings: SelectSettings) -> Listing:
    """The listing in which each of these archives stands as a folder of its name."""
    settings = SelectSettings.model_construct(format="auto" if settings.format == "auto" else "text")
    steps = [
        Step(
            f"{file.name} (list of files)",
            make_key(_VERSION, settings.format, file.path.name, file.hash or [str(file.path), file.size, file.stamp]),
            partial(_list, file, settings),
            inputs=(file,),
        )
        for file in archives.values()
    ]
    records = dict(zip(archives, run.execute(steps), strict=True))
    paths, members, hidden, stored = [], {}, set(listing.hidden), {}
    for path in listing.paths:
        sizes = records[path].facts["members"] if path in records else {}
        paths += [] if sizes else [path]
        for name, size in sizes.items():
            members[f"{path}/{name}"] = path, size
            if part := hidden_part(name):
                hidden.add(f"{path}/{part}")
            else:
                paths.append(f"{path}/{name}")
        for number, name in enumerate(records[path].facts["records"] if sizes else ()):
            stored[f"{path}/{name}"] = records[path].path(str(number))

    def read(path: str) -> bytes:
        return stored[path].read_bytes() if path in stored else b"" if path in members else listing.read(path)

    others = [*listing.others, *stored]
    return replace(listing, paths=paths, others=others, hidden=sorted(hidden), members=members, read=read)


def chosen_members(names: Collection[str], every: Collection[str], settings: SelectSettings) -> frozenset[str] | None:
    """`SourceFile.members`, for reading only `names` of an archive that holds `every`."""
    if set(names) == {name for name in every if holds_data(name, settings)}:
        return None
    folders = {name[:at] for name in names for at, character in enumerate(name) if character == "/"}
    return frozenset([*names, *filter(is_archive, folders)])


class _Stopping(Observer):
    def __init__(self, context: StepContext) -> None:
        self._context = context

    def advanced(self, size: int) -> None:
        self._context.advance()


def _list(file: SourceFile, settings: SelectSettings, context: StepContext) -> _MemberFacts:
    """The records among the members, such as a card, are left as numbered files."""
    archive = Input(file.name, partial(open, file.path, "rb"), settings, _Stopping(context), path=file.path)
    members: dict[str, int] = {}
    records: list[str] = []
    with context.reading():
        for name, size, content in member_names(
            identify(archive, format_of(file.path.name)), context.folder, is_record
        ):
            members[name] = size
            if content is not None:
                (context.folder / str(len(records))).write_bytes(content)
                records.append(name)
    return {"members": members, "records": records}
