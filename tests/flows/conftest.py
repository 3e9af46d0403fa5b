import pytest

from tests.flows.support import VICTIMS, environment, ui
from tests.flows.zygote import zygote

_PRELOADED = (
    VICTIMS,
    "tokenmill.api",
    "tokenmill.flows.pipeline",
    "prefect.flow_engine",
    "prefect.task_engine",
    "fastapi.encoders",
    "tokenmill.report.terminal",
    "duckdb",
    "pandas",
)


@pytest.fixture(scope="session")
def env(tmp_path_factory):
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
def command(server, forked, tmp_path):
    """Runs a command line in `tmp_path`."""
    return lambda *words: forked.command(*words, cwd=tmp_path)
