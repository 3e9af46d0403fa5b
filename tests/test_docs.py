import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import tokenmill
from tokenmill.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_is_that_of_the_code():
    written = runpy.run_path(str(ROOT / "docs/write_reference.py"))["reference"]()
    assert (ROOT / "docs/reference.md").read_text("utf-8") == written, "run: make reference"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_pages_and_headings(page):
    for target, heading in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        titles = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8")) if heading else []
        assert not heading or heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_names_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text("utf-8")] == []


@pytest.mark.filterwarnings("ignore::tokenmill.TokenmillWarning")
def test_the_tutorial_runs_as_it_is_written(tmp_path, monkeypatch, capsys):
    (tmp_path / "data").mkdir()
    shutil.copy(ROOT / "data/sample.jsonl", tmp_path / "data")
    monkeypatch.chdir(tmp_path)

    def without_a_server(flow, job):  # tests/flows has the commands on a real one
        tokenmill.run(job.paths, **job.model_dump(exclude_unset=True, exclude={"sources"}))

    monkeypatch.setattr("tokenmill.cli.running.run_flow", without_a_server)
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S):
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if code.startswith("tokenmill ") else ():
            assert main(shlex.split(line)[1:]) == 0
    assert names["batch"]["input_ids"].shape[0] == 8 and "sample.jsonl" in capsys.readouterr().out
