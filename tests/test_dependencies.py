"""pyproject.toml declares what the package imports and nothing more, at minimums that give the same results."""

import ast
import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NEEDED_WITHOUT_AN_IMPORT = {
    "fastapi": "Prefect's server needs one that fits, and does not always say which",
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


def pins(*files):
    lines = [line for file in files for line in (ROOT / file).read_text().splitlines() if not line.startswith("#")]
    return {canonicalize_name(name): Version(version) for name, version in (line.split("==") for line in lines)}


def test_the_low_end_has_each_dependency_at_its_minimum():
    lowest = pins("constraints.txt", "constraints-lowest.txt")
    for requirement in map(Requirement, PROJECT["dependencies"]):
        (minimum,) = (Version(bound.version) for bound in requirement.specifier if bound.operator == ">=")
        assert lowest.get(canonicalize_name(requirement.name)) == minimum, requirement.name


@pytest.mark.system
def test_merges_ids_and_batches_are_the_same_at_both_ends(tmp_path):
    def results(prefix, **variables):
        command = [prefix / "bin/python", "-m", "tests.both_ends", tmp_path / prefix.name]
        return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | variables))

    lowest = Path(sys.prefix, "lowest")
    low, high = results(lowest, TOKENMILL_KERNEL_CACHE=str(lowest / "kernels")), results(Path(sys.prefix))
    assert (
        Version(low.pop("tokenizers")) == pins("constraints-lowest.txt")["tokenizers"] < Version(high.pop("tokenizers"))
    )
    assert all(high.values()) and [name for name in high if low[name] != high[name]] == []
