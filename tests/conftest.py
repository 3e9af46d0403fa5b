import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def workspace(tmp_path_factory, monkeypatch):
    """Each test's own default workspace."""
    path = tmp_path_factory.mktemp("workspace")
    monkeypatch.setenv("TOKENMILL_WORKSPACE", str(path))
    return path


@pytest.fixture
def run(workspace):
    from tokenmill.core.workspace.budget import plan_budget
    from tokenmill.core.workspace.run import Run
    from tokenmill.core.workspace.store import Workspace

    return Run(Workspace.open(workspace), plan_budget(None, 2))
