"""Which steps share a Prefect task. On each task, a server spends as long as it takes to count 20 MB."""

from collections.abc import Iterator, Sequence

from tokenmill.units import MB
from tokenmill.workspace.steps import Step

BUNDLE_BYTES = 500 * MB


def bundles(steps: Sequence[Step], positions: Sequence[int], workers: int) -> Iterator[list[int]]:
    """The positions, in runs of at most BUNDLE_BYTES.

    The last BUNDLE_BYTES for each worker go step by step, so that the workers end together. So does all of a small job.
    """
    left = sum(steps[position].size for position in positions)
    bundle: list[int] = []
    filled = 0
    for position in positions:
        size = steps[position].size
        left -= size
        if bundle and (filled + size > BUNDLE_BYTES or left < workers * BUNDLE_BYTES):
            yield bundle
            bundle, filled = [], 0
        bundle.append(position)
        filled += size
    if bundle:
        yield bundle
