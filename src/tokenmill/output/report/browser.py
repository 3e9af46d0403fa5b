"""Opening what an earlier command wrote."""

import json
import os
import sys
import webbrowser
from pathlib import Path

from tokenmill.core.workspace.files import explain_os_errors, write_atomically
from tokenmill.errors import TokenmillError
from tokenmill.output.provenance.local import report_folder
from tokenmill.output.report.html_pages import run_page
from tokenmill.output.report.schema import REPORT_FORMAT, Report
from tokenmill.output.report.sections import notes
from tokenmill.output.report.summary import headline, stage_rows
from tokenmill.wording import printable


def read_report(folder: Path) -> Report:
    path = folder / "report.json"
    try:
        report: Report = json.loads(path.read_bytes())
        if (version := report["format_version"]) != REPORT_FORMAT:
            raise TokenmillError(
                f"{path} has format {version}, and this tokenmill reads format {REPORT_FORMAT}. "
                "Open the report.html beside it, or run the job again."
            )
        _ = headline(report), stage_rows(report), notes(report), report["advice"], report["warnings"]
    except (FileNotFoundError, NotADirectoryError):
        raise TokenmillError(f"There is no report.json in {folder}. Name the --out folder of a run.") from None
    except OSError as error:
        raise TokenmillError(f"Cannot read {path}: {error.strerror}. Check the path and its rights.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise TokenmillError(f"{path} is damaged, or is not a tokenmill report. Run the job again.") from None
    return report


def whole_report(shared: Report) -> tuple[Report, Path] | None:
    """The report with all that the output leaves out, and a page of it. Only the machine that ran the job has it."""
    if folder := report_folder(shared.get("provenance", {}).get("local_key")):
        report = read_report(folder)
        if (report["started"], report["wall_seconds"]) == (shared["started"], shared["wall_seconds"]):
            with explain_os_errors(folder, "--workspace"):
                write_atomically(folder / "report.html", run_page(report).encode())
            return report, folder / "report.html"
    return None


def show_page(path: Path | str, in_browser: bool) -> None:
    """Always says where the page is: over SSH there is no browser to open."""
    opened = in_browser and isinstance(path, Path) and _has_browser() and webbrowser.open(path.resolve().as_uri())
    print(f"\n{'Opened' if opened else 'The page is'} {printable(str(path))}")


def _has_browser() -> bool:
    """With no display, `webbrowser` would start a text browser that takes over the terminal."""
    return sys.platform in ("darwin", "win32") or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
