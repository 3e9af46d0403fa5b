"""In a large job, steps share tasks."""

import heapq

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.runners.executor import SINGLE_STEPS, bundles
from tokenmill.units import GB, MB


def test_a_small_job_has_a_task_for_each_step():
    assert [*map(len, bundles([100 * MB] * SINGLE_STEPS, 2))] == [1] * SINGLE_STEPS
    assert bundles([], 2) == []


@pytest.mark.parametrize("workers", [1, 2, 64])
@pytest.mark.parametrize("size", [0, 128 * MB])
def test_8000_steps_make_few_tasks_and_the_workers_end_together(workers, size):
    found = bundles([size] * 8000, workers)
    assert len(found) <= 10 * workers
    ends = [0] * workers
    for bundle in found:
        heapq.heapreplace(ends, ends[0] + len(bundle))
    assert max(ends) <= 1.04 * 8000 / workers


@given(st.lists(st.integers(0, GB), max_size=200), st.integers(1, 4))
def test_every_step_is_in_one_bundle(sizes, workers):
    found = bundles(sizes, workers)
    assert all(found) and [position for bundle in found for position in bundle] == [*range(len(sizes))]
