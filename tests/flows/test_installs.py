"""Installed outside the checkout, from a wheel and from a git URL. The dependencies are those of this environment."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.flows.zygote import ROOT

pytestmark = pytest.mark.slow

PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
PACKAGES = {"src/tokenmill": "", "flows": "flows", "tasks": "tasks"}


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "data").mkdir()
    for name in ("pyproject.toml", "README.md", "data/sample.jsonl", "data/README.md"):
        shutil.copy(ROOT / name, folder / name)
    return folder


def wheel(checkout):
    subprocess.run([sys.executable, *PIP, "wheel", *OFFLINE, "."], cwd=checkout, check=True)
    return str(next(checkout.glob("*.whl")))


def git_url(checkout):
    for words in ("init -q", "add .", "-c user.name=test -c user.email= -c commit.gpgsign=false commit -qm test"):
        subprocess.run(["git", *words.split()], cwd=checkout, check=True)
    return f"git+{checkout.as_uri()}"


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_the_demo_runs_when_installed(env, checkout, tmp_path, origin):
    expected = {Path(place) / name for folder, place in PACKAGES.items() for name in files_of(checkout / folder)}
    env = env | {"PYTHONPATH": ""}
    venv.create(tmp_path / "venv")
    packages = next((tmp_path / "venv").glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(
        str(Path(pytest.__file__).parents[1])
    )  # its own .pth files are not followed
    install = [tmp_path / "venv/bin/python", *PIP, "install", *OFFLINE, "--ignore-installed", origin(checkout)]
    subprocess.run(install, cwd=tmp_path, env=env, check=True)
    shutil.rmtree(checkout)
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"tokenmill", "dependencies.pth"}
    assert files_of(packages / "tokenmill") == expected | {Path("data/sample.jsonl"), Path("data/README.md")}

    source = ROOT / "src/tokenmill"
    for compiled in source.rglob("*.nb[ic]"):  # saves compiling the kernels once more
        (target := packages / "tokenmill" / compiled.relative_to(source)).parent.mkdir(exist_ok=True)
        shutil.copy(compiled, target)
    words = [tmp_path / "venv/bin/tokenmill", "run", "--workspace", "workspace"]
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Tokenizer.from_file(str(tmp_path / "out/tokenizer/tokenizer.json")).get_vocab_size() == 8192
    report = json.loads((tmp_path / "out/report.json").read_bytes())
    assert report["sources"] == ["sample.jsonl"]
    assert list(tmp_path.glob("out/dataset/train/*.arrow"))
