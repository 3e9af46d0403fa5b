"""`tokenmill cache`: what the workspace holds, and pruning it."""

import argparse
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.errors import TokenmillError
from tokenmill.flows.chain import STAGES
from tokenmill.units import format_bytes, parse_bytes

if TYPE_CHECKING:
    from tokenmill.core.workspace.cleanup import Entry, Removal

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "prune"), help="Default: list, or prune given a limit.")
    parser.add_argument("--workspace", metavar="DIR", help="Default: $TOKENMILL_WORKSPACE, or ~/.cache/tokenmill.")
    parser.add_argument("--older-than", metavar="AGE", help="Prune what was not used for this long, like 12h or 30d.")
    parser.add_argument("--max-size", metavar="SIZE", help="Prune the least recently used down to a size, like 20GB.")
    parser.add_argument("--all", action="store_true", help="Prune everything that no running job is using.")
    parser.add_argument("--dry-run", action="store_true", help="Say what would be pruned, and keep it.")


def main(arguments: argparse.Namespace) -> None:
    from tokenmill.core.workspace.cleanup import list_entries, prune
    from tokenmill.core.workspace.files import explain_os_errors
    from tokenmill.core.workspace.store import Workspace, default_workspace
    from tokenmill.wording import printable

    older_than, max_size = _limits(arguments)
    root = Path(arguments.workspace or default_workspace()).expanduser().absolute()
    if not (root / "partial").is_dir():
        if arguments.workspace and not root.is_dir():
            raise TokenmillError(f"There is no workspace at {root}. Check --workspace.")
        print(f"Workspace {printable(str(root))} is empty.")
        return
    workspace = Workspace(root)
    with explain_os_errors(root, "--workspace"):
        if older_than is not None or max_size is not None:
            _print_pruned(prune(workspace, STAGES, older_than, max_size, arguments.dry_run), arguments.dry_run)
        entries = list_entries(workspace, STAGES)
    print(f"Workspace {printable(str(root))}" + ("" if entries else " is empty."))
    if entries:
        _print_table(entries)


def _limits(arguments: argparse.Namespace) -> tuple[float | None, int | None]:
    try:
        older_than = None if arguments.older_than is None else _parse_age(arguments.older_than)
        max_size = 0 if arguments.all else None if arguments.max_size is None else parse_bytes(arguments.max_size)
    except ValueError as error:
        raise TokenmillError(str(error)) from None
    has_limit = older_than is not None or max_size is not None
    if arguments.action == "prune" and not has_limit:
        raise TokenmillError("Say what to prune: --older-than 30d, --max-size 20GB or --all.")
    if arguments.action == "list" and has_limit:
        raise TokenmillError("A list takes no limit. To see what one would remove, use `prune --dry-run`.")
    return older_than, max_size


def _parse_age(age: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhdw])", age.strip().lower())):
        raise ValueError(f'"{age}" is not an age. Write it like 90m, 12h, 30d or 2w.')
    return float(match[1]) * _SECONDS[match[2]]


def _print_pruned(pruned: "Removal", dry_run: bool) -> None:
    print(f"{'Would remove' if dry_run else 'Removed'} {_amount(pruned.removed)}.")
    if shared := sum(entry.shared for entry in pruned.removed):
        print(f"Of that, {format_bytes(shared)} stays on the disk as part of your outputs.")
    if pruned.in_use:
        print(f"Kept {_amount(pruned.in_use)} that a running job may need.")
    print()


def _amount(entries: list["Entry"]) -> str:
    from tokenmill.wording import counted

    return f"{counted(len(entries), 'step')} ({format_bytes(sum(entry.size for entry in entries))})"


def _print_table(entries: list["Entry"]) -> None:
    from tokenmill.core.workspace.cleanup import UNFINISHED

    groups = {stage: [entry for entry in entries if entry.stage == stage] for stage in (*STAGES, UNFINISHED)}
    print(f"\n{'stage':<10}{'steps':>9}{'size':>11}{'in outputs':>12}  last used")
    for stage, group in (groups | {"total": entries}).items():
        if group:
            size, shared = sum(entry.size for entry in group), sum(entry.shared for entry in group)
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(entry.used_ns for entry in group) / 10**9))
            print(f"{stage:<10}{len(group):>9,}{format_bytes(size):>11}{format_bytes(shared):>12}  {used}")
