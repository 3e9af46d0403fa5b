"""Installed outside the checkout: from a wheel, a git URL and the Dockerfile. The dependencies are those from here."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from benchmarks.first_run import AS_ORDINARY_USER, OFFLINE_PIP, copy_sources, new_environment, new_user, read_only
from tests.flows.zygote import ROOT
from tokenmill.core.kernels.building import KERNEL_LIST, usual_cpus

pytestmark = pytest.mark.slow

PACKAGES = {"src/tokenmill": "", "flows": "flows", "tasks": "tasks"}
BUILT = "tokenmill/core/kernels/built"
BROKEN = '["tokenmill.core.kernels.strings:_gather", ["int64", "int64", "int64", "int64", "int64"]]\n'


@pytest.fixture
def checkout(tmp_path):
    """Its list has one good kernel and one that cannot be compiled. The Dockerfile's test builds them all."""
    folder = copy_sources(tmp_path / "checkout")
    shutil.copy(ROOT / "MANIFEST.in", folder)
    good = next(line for line in KERNEL_LIST.read_text().splitlines() if ":_gather" in line)
    (folder / "src/tokenmill/core/kernels" / KERNEL_LIST.name).write_text(f"{BROKEN}{good}\n")
    return folder


def wheel(checkout):
    """By way of the source distribution, as a release is built."""
    build = "import build_backend; build_backend.build_sdist('.')"
    subprocess.run([sys.executable, "-B", "-c", build], cwd=checkout, check=True, capture_output=True)
    words = [sys.executable, "-m", "pip", "wheel", "--no-cache-dir", *checkout.glob("*.tar.gz")]
    subprocess.run(words, cwd=checkout, env=os.environ | OFFLINE_PIP, check=True)
    [made] = checkout.glob(f"*-cp3{sys.version_info.minor}-*.whl")
    return str(made)


def git_url(checkout):
    for words in ("init -q", "add .", "-c user.name=test -c user.email= -c commit.gpgsign=false commit -qm test"):
        subprocess.run(["git", *words.split()], cwd=checkout, check=True)
    line = re.search(r"pip install (git\+URL)\b", (ROOT / "README.md").read_text("utf-8"))
    return line[1].replace("URL", checkout.as_uri())


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}


def check_the_demo(folder):
    assert Tokenizer.from_file(str(folder / "out/tokenizer/tokenizer.json")).get_vocab_size() == 8192
    assert json.loads((folder / "out/report.json").read_bytes())["sources"] == ["sample.jsonl"]
    assert "sample.jsonl" in (folder / "out/report.html").read_text("utf-8")
    assert list(folder.glob("out/dataset/train/*.arrow"))


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_the_demo_runs_when_installed_though_a_kernel_failed_to_build(env, checkout, tmp_path, origin):
    expected = {Path(place) / name for folder, place in PACKAGES.items() for name in files_of(checkout / folder)}
    env = env | {"PYTHONPATH": ""}
    packages = new_environment(tmp_path / "venv")
    install = [tmp_path / "venv/bin/python", "-m", "pip", "install", "--no-cache-dir", origin(checkout)]
    subprocess.run(install, cwd=tmp_path, env=env | OFFLINE_PIP, check=True)
    shutil.rmtree(checkout)
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"tokenmill", "dependencies.pth"}
    built = {path for path in files_of(packages / "tokenmill") if "built" in path.parts}
    assert files_of(packages / "tokenmill") - built == expected | {Path("data/sample.jsonl"), Path("data/README.md")}
    assert {path.parent.name for path in built} == {"built", *(cpu.folder for cpu in usual_cpus())}
    assert len(files_of(packages / "tokenmill/output/report/built")) == sum("templates" in p.parts for p in expected)
    assert "(1 of 2): tokenmill.core.kernels.strings:_gather" in (packages / BUILT / "build.log").read_text()

    words = [tmp_path / "venv/bin/tokenmill", "run", "--workspace", "workspace"]
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    check_the_demo(tmp_path)


def test_an_editable_install_builds_nothing(checkout):
    build = "import build_backend; build_backend.build_editable('.')"
    subprocess.run([sys.executable, "-c", build], cwd=checkout, check=True, capture_output=True)
    with zipfile.ZipFile(next(checkout.glob("*.whl"))) as editable:
        assert not [name for name in editable.namelist() if "built" in name] and not list(checkout.rglob("built"))


def build_image(root):
    """Runs the Dockerfile's steps below `root`, with a new environment of this Python in place of the base image.

    Gives the image's entry point.
    """
    new_environment(root / "usr")
    (root / "etc").mkdir()
    for name in ("passwd", "group"):
        (root / "etc" / name).touch()
    (root / "home").mkdir()
    variables = new_user(root / "root") | OFFLINE_PIP | {"PATH": f"{root}/usr/bin:{os.defpath}:/usr/sbin"}
    shell = f'pip() {{ python -m pip "$@"; }}; useradd() {{ command useradd --prefix "{root}" "$@"; }}; '
    steps = [line.split(" ", 1) for line in (ROOT / "Dockerfile").read_text().splitlines() if line[:1].isupper()]
    for word, rest in steps:
        if word == "WORKDIR":
            (folder := root / rest[1:]).mkdir(parents=True)
        elif (word, rest) == ("COPY", ". ."):
            copy_sources(folder)
        elif word == "RUN":
            subprocess.run(["sh", "-c", shell + rest], cwd=folder, env=variables, check=True)
        else:
            assert word in ("FROM", "ARG", "USER", "ENTRYPOINT")
    assert folder.stat().st_uid == int(dict(steps)["USER"]) == (root / "home/tokenmill").stat().st_uid == 1000
    return json.loads(dict(steps)["ENTRYPOINT"])


@pytest.mark.system
def test_the_image_has_nothing_left_to_compile_for_a_user_who_cannot_write(tmp_path):
    """No engine runs it: the base image, its Python and fetching the dependencies are not tried."""
    [program] = build_image(root := tmp_path / "image")
    installed = [path for path in (root / "usr").rglob("*") if not path.is_symlink()]
    assert all(path.stat().st_mode & 0o004 for path in installed)
    [package] = root.glob("usr/lib/*/site-packages/tokenmill")
    assert len(list(package.rglob("*.pyc"))) == len(list(package.rglob("*.py")))

    (blocked := tmp_path / "blocked/numba").mkdir(parents=True)
    (blocked / "__init__.py").write_text("raise SystemExit('A kernel is not in kernel_list.jsonl: make kernel-list')")
    variables = new_user(tmp_path / "home") | {"PYTHONPATH": f"{blocked.parent}:{ROOT}"}
    with read_only(root / "usr", tmp_path / "home"):
        for words in (f"{program} warm", f"{program} run --workspace workspace", "python -m tests.kernels.every_job"):
            command = [*AS_ORDINARY_USER, root / "usr/bin" / words.split()[0], *words.split()[1:]]
            done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
    check_the_demo(tmp_path)
