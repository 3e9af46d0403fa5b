import re

import pytest

from tokenmill.core.workspace.budget import LEAST_WORKER_BYTES, LIBRARY_BYTES, _cgroup_values, plan_budget
from tokenmill.errors import TokenmillError
from tokenmill.units import GB, MB, parse_bytes


@pytest.mark.parametrize("reserved", [0, 350 * MB])
def test_the_least_budget_that_a_refusal_names_is_the_least_that_works(reserved):
    with pytest.raises(TokenmillError) as refusal:
        plan_budget(100 * MB, 8, reserved)
    least = parse_bytes(re.search(r"--memory (\w+)", str(refusal.value))[1])
    assert plan_budget(least, 8, reserved).workers == 1
    with pytest.raises(TokenmillError):
        plan_budget(least - MB, 8, reserved)


def test_all_shares_together_fit_the_budget():
    budget = plan_budget(2 * GB, 64, reserved=300 * MB)
    assert budget.per_worker >= LEAST_WORKER_BYTES
    assert budget.workers * budget.per_worker + LIBRARY_BYTES + 300 * MB <= 2 * GB


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/jobs/mine", "jobs/memory.max"), ("4:memory:/jobs/mine", "memory/memory.limit_in_bytes")],
    ids=["v2, on an ancestor", "v1, in a container"],
)
def test_cgroup_limits_are_found(tmp_path, membership, limit_file):
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / limit_file).parent.mkdir()
    (tmp_path / limit_file).write_text("1000\n")
    names = ("memory.max", "memory.limit_in_bytes")
    assert _cgroup_values(*names, root=tmp_path, membership=tmp_path / "cgroup") == [["1000"]]
