"""pyproject.toml declares what the package imports, and nothing that it does not need."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDED_WITHOUT_AN_IMPORT = {
    "protobuf": "sentencepiece reads and writes its models with it",
    "socksio": "httpx reaches a SOCKS proxy through it",
    "lightning": "it is imported by name, like pytorch_lightning",
    **dict.fromkeys(["s3fs", "gcsfs", "adlfs"], "fsspec loads it"),
}
# Each has a twin, in the standard library or outside it, for the other versions of Python.
TWINS = {"compression": "backports-zstd", "backports": "backports-zstd"}


def declared():
    extras = [lines for extra, lines in PROJECT["optional-dependencies"].items() if extra not in ("test", "bench")]
    names = {Requirement(line).name for lines in (PROJECT["dependencies"], *extras) for line in lines}
    return set(map(canonicalize_name, names)) - {"tokenmill"}


def imported():
    modules = set()
    for path in (path for folder in ("src/tokenmill", "flows", "tasks") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    homes = packages_distributions()
    others = modules - sys.stdlib_module_names - {"tokenmill"}
    return {TWINS.get(name) or canonicalize_name(homes[name][0]) for name in others}


def test_what_is_declared_is_what_is_imported():
    assert declared() == imported() | NEEDED_WITHOUT_AN_IMPORT.keys()
