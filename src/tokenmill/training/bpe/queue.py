"""A binary heap of (count, key) rows. The highest count comes first, and then the lowest key."""

import numpy as np

from tokenmill.kernels.jit import borrowing, inlined, inner


@inlined
def beats(count: int, key: int, other_count: int, other_key: int) -> bool:
    return (count > other_count) | ((count == other_count) & (key < other_key))


@inner
def push(queue: np.ndarray, size: int, count: int, key: int) -> int:
    """Returns the new size."""
    at = size
    while at:
        parent = (at - 1) >> 1
        if not beats(count, key, queue[parent, 0], queue[parent, 1]):
            break
        queue[at, 0], queue[at, 1] = queue[parent, 0], queue[parent, 1]
        at = parent
    queue[at, 0], queue[at, 1] = count, key
    return size + 1


@borrowing
def pop(queue: np.ndarray, size: int) -> int:
    """Remove row 0. Returns the new size."""
    size -= 1
    at, child = 0, 1
    while child < size:
        child += beats(queue[child + 1, 0], queue[child + 1, 1], queue[child, 0], queue[child, 1])
        queue[at, 0], queue[at, 1] = queue[child, 0], queue[child, 1]
        at, child = child, 2 * child + 1
    if at < size:
        push(queue, at, queue[size, 0], queue[size, 1])
    return size
