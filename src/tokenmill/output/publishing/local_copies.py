"""A copy in the workspace of an output that lies at an address."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from tokenmill.core.places.manifests import Claim, is_inside
from tokenmill.core.places.remote_store import RemoteStore
from tokenmill.core.workspace.budget import plan_budget
from tokenmill.core.workspace.files import link_or_copy
from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.run import Run
from tokenmill.core.workspace.steps import Step, StepContext
from tokenmill.core.workspace.store import Workspace
from tokenmill.corpus.sources.transfer import fetch_files
from tokenmill.errors import TokenmillError

_VERSION = 1
_LEVELS = 3  # OUT/dataset/train is the deepest folder that anyone names


def copy_to_workspace(store: RemoteStore, parts: Collection[str] | None) -> Path:
    """Each file is a download of its own, so a new version of the output costs only the files that changed."""
    output, folder, claims = _find_output(store)
    if claims:
        inside = {name: claim for name, claim in claims.items() if name.startswith(folder)}
        claims = inside if folder else {name: c for name, c in inside.items() if parts is None or c.part in parts}
        files = output.present(claims)
        if len(files) < len(claims):
            raise _unfinished(output)
    if not claims:  # someone else's folder, such as one from save_to_disk
        folder, files = "", {name: file for name, file in store.files("", recursive=True).items() if is_inside(name)}
    if not files:
        raise TokenmillError(f"There is nothing at {store.name}. Check the address.")
    with Run(Workspace.open(), plan_budget(None, None)) as run, run.stage("download"):
        copies, hashes = {}, {}
        for name, record in zip(files, fetch_files(run, [(file, None) for file in files.values()]), strict=True):
            [(stored_name, stored)] = record.files.items()
            if name in claims and claims[name].hash not in (None, stored.hash):
                raise _unfinished(output)
            copies[name], hashes[name] = record.path(stored_name), stored.hash
        step = Step(label=store.name, key=make_key(_VERSION, "copy", hashes), work=partial(_link, copies, hashes))
        return run.execute([step])[0].folder / "output" / folder


def _find_output(store: RemoteStore) -> tuple[RemoteStore, str, dict[str, Claim]]:
    """The output that holds the store's folder, that folder's path in it, and the output's files."""
    output, folder = store, ""
    for _ in range(_LEVELS):
        try:
            claims, unfinished = dict(output.manifest().claims), output.unfinished()
        except TokenmillError:
            if output is store:
                raise
            break  # the user may have no right to read above the address
        if any(name.startswith(folder) for name in claims):
            return output, folder, claims
        if any(name.startswith(folder) for name in unfinished):
            raise _unfinished(output)
        if (above := output.parent()) is None:
            break
        output, folder = above[0], f"{above[1]}/{folder}"
    return store, "", {}


def _link(copies: dict[str, Path], hashes: dict[str, str], context: StepContext) -> dict[str, object]:
    for name, copy in copies.items():
        link_or_copy(copy, target := context.folder / "output" / name)
        context.hashes[target] = hashes[name]
    return {}


def _unfinished(output: RemoteStore) -> TokenmillError:
    return TokenmillError(
        f"The files at {output.name} are not those that its manifest lists: an upload is going on or was stopped, "
        "or someone has changed them. Wait for the job that writes them, or run it again."
    )
