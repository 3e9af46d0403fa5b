import shutil

import pytest

from tests.flows.support import VICTIMS, environment, ui, write_corpus
from tests.flows.zygote import zygote
from tokenmill.flows.chain import STAGES

_PRELOADED = (
    VICTIMS,
    "tokenmill.api",
    "tokenmill.flows.session",
    *(f"tokenmill.tasks.{stage}" for stage in STAGES),
    "tokenmill.output.report.terminal",
    "duckdb",
    "pandas",
)


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """Each module has a history of its own, so that it never sees the runs and deployments of another."""
    return environment(tmp_path_factory.mktemp("prefect"), TOKENMILL_WORKSPACE=str(tmp_path_factory.mktemp("spare")))


@pytest.fixture(scope="module")
def forked(env):
    """Not for the whole session: the memory that other tests measure includes that of child processes."""
    with zygote(*_PRELOADED, env=env) as parent:
        yield parent


@pytest.fixture(scope="module")
def server(env):
    """A running `tokenmill ui`, which every command in `env` finds."""
    with ui(env) as running:
        yield running


@pytest.fixture
def page(server):
    """A browser's page that is logged in to the UI. Drawing a run's graph in software would keep a core busy."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-3d-apis"]
        ).new_page()
        page.set_default_timeout(60_000)
        server.log_in(page)
        yield page


@pytest.fixture
def command(server, forked, tmp_path):
    """Runs a command line in `tmp_path`."""
    return lambda *words: forked.command(*words, cwd=tmp_path)


@pytest.fixture
def local_job(command, tmp_path):
    """Runs a command line on this machine, into `expected`, and returns it."""

    def run(*options):
        write_corpus(tmp_path / "corpus", range(2), documents=8)
        words = ["run", "corpus", "--vocab-size", 400, *options]
        assert command(*words, "--workspace", "local", "--out", "expected").returncode == 0
        return words

    return run
