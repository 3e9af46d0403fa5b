"""In a large job, shards share tasks."""

from hypothesis import given
from hypothesis import strategies as st

from tokenmill.runners.bundles import BUNDLE_BYTES, bundles
from tokenmill.units import MB
from tokenmill.workspace.steps import Step


def bundled(sizes, workers):
    steps = [Step("", "", dict, size) for size in sizes]
    return list(bundles(steps, range(len(steps)), workers))


def test_a_small_job_has_a_task_for_each_shard_and_a_large_one_only_at_its_end():
    assert [*map(len, bundled([100 * MB] * 10, 2))] == [1] * 10
    assert [*map(len, bundled([100 * MB] * 22, 2))] == [5, 5, 2] + [1] * 10
    assert bundled([], 2) == []


@given(st.lists(st.integers(0, 2 * BUNDLE_BYTES)), st.integers(1, 4))
def test_every_step_is_in_one_bundle_and_only_a_single_one_overfills_it(sizes, workers):
    found = bundled(sizes, workers)
    assert [position for bundle in found for position in bundle] == [*range(len(sizes))]
    assert all(len(bundle) == 1 or sum(sizes[position] for position in bundle) <= BUNDLE_BYTES for bundle in found)
