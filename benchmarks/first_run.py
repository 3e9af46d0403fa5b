"""The first run after `pip install` against a later one: python -m benchmarks.first_run

pip builds a wheel and installs it in a new environment, which borrows this one's dependencies. Each first run gets an
unused copy of that install and an empty home. Every run is the demo, as a new process with an empty workspace.
"""

import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from benchmarks.measuring import ROOT, Stopwatch, command_line

# The environment variables that make pip use what is installed here, for the build too.
OFFLINE_PIP = {
    "PIP_NO_DEPS": "1",
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one the wrong way round
    "PIP_IGNORE_INSTALLED": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "PIP_QUIET": "1",
}
# Root may write anywhere. In a namespace of its own, it is a user without any such power.
AS_ORDINARY_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"] * (os.geteuid() == 0)
_FUNCTION = "import sys, tokenmill; tokenmill.run(sys.argv[1], out='out', workspace='workspace')"
_JOBS = {
    "function": ["-c", _FUNCTION, str(ROOT / "data/sample.jsonl")],
    "command": ["-m", "tokenmill", "run", "--workspace", "workspace"],
}


def copy_sources(target: Path) -> Path:
    """What the Dockerfile's COPY gets."""
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            source, copy = ROOT / line[1:], target / line[1:]
            copy.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, copy, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(source, copy)
    return target


def new_environment(folder: Path) -> Path:
    """Gives its site-packages. The .pth files of this one, which lead to the checkout, are not followed."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "dependencies.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    return packages


def new_user(home: Path) -> dict[str, str]:
    """The environment variables of someone who has never run it."""
    home.mkdir(parents=True, exist_ok=True)
    ours = ("NUMBA_", "PREFECT_", "PYTHON", "TOKENMILL_", "XDG_")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {"HOME": str(home)}


@contextmanager
def read_only(*folders: Path) -> Iterator[None]:
    subprocess.run(["chmod", "-R", "a-w", *folders], check=True)
    try:
        yield
    finally:
        subprocess.run(["chmod", "-R", "u+w", *folders], check=True)


def _first_and_later(unused: Path, job: list[str], is_read_only: bool) -> list[float]:
    """The later run follows the first, with all that it was allowed to leave."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        install = shutil.copytree(unused, folder / "install", symlinks=True)
        variables = new_user(folder / "home") | {"TMPDIR": name}
        seconds = []
        for is_first in (True, False):
            with read_only(install, folder / "home") if is_read_only and is_first else nullcontext():
                command, stopwatch = [*AS_ORDINARY_USER, install / "bin/python", *job], Stopwatch()
                subprocess.run(
                    command, cwd=tempfile.mkdtemp(dir=folder), env=variables, check=True, capture_output=True
                )
                seconds.append(stopwatch.read()["wall_seconds"])
        return seconds


def main(runs: int = 3, wheel: Path = None) -> dict[str, Any]:
    """With --wheel, that one is installed and none is built."""
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        new_environment(unused := folder / "unused")
        pip, variables = [unused / "bin/python", "-m", "pip"], new_user(folder / "home") | OFFLINE_PIP
        if not wheel:
            stopwatch = Stopwatch()
            subprocess.run([*pip, "wheel", copy_sources(folder / "sources")], cwd=folder, env=variables, check=True)
            [wheel] = folder.glob("*.whl")
            figures["build"] = stopwatch.read() | {"wheel_bytes": wheel.stat().st_size}
        subprocess.run([*pip, "install", wheel], env=variables, check=True)
        cases = {f"{job}{', read-only' * locked}": (words, locked) for job, words in _JOBS.items() for locked in (0, 1)}
        rounds = [{case: _first_and_later(unused, *how) for case, how in cases.items()} for _ in range(runs)]
    for case in cases:
        first, later = map(statistics.median, zip(*(each[case] for each in rounds), strict=True))
        figures[case] = {"first_seconds": first, "later_seconds": later, "ratio": round(first / later, 2)}
    return figures


if __name__ == "__main__":
    command_line(main)
