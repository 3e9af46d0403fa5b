"""Which steps share a Prefect task. A server spends as long on recording one task as a core on counting 20 MB."""

from collections.abc import Sequence

from tokenmill.units import MB

SINGLE_STEPS = 24  # up to this many steps get a task each, however few the workers are
_STEP_OVERHEAD = MB  # starting and storing a step takes about as long as working on this much text
_SMALLEST_SHARE = 32  # no bundle aims at less than one part in this many of a worker's share of the work


def bundles(sizes: Sequence[int], workers: int) -> list[range]:
    """The positions of the steps, cut into runs: about eight for each worker, however many steps there are.

    Each run takes half of one worker's share of what is left. So the runs shrink, and the workers end together.
    """
    if len(sizes) <= max(SINGLE_STEPS, 4 * workers):
        return [range(position, position + 1) for position in range(len(sizes))]
    total = left = sum(sizes) + _STEP_OVERHEAD * len(sizes)
    found, start, filled = [], 0, 0
    for position, size in enumerate(sizes):
        cost = size + _STEP_OVERHEAD
        if filled and filled + cost > max(left / 2, total / _SMALLEST_SHARE) / workers:
            found.append(range(start, position))
            start, left, filled = position, left - filled, 0
        filled += cost
    return [*found, range(start, len(sizes))]
