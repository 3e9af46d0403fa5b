"""Which rows each step of an epoch holds: a pure function of the rows' lengths, the seed and the epoch.

Every rank works out the same plan and takes its share of each step. Every epoch has the same number of steps.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokenmill.dataset.shuffling import indices, permutation, random_stream
from tokenmill.loader.options import Options
from tokenmill.loader.steps import bounds_in_order, even_bounds, feed_every_rank, longest_first

WINDOW_STEPS = 256  # the rows of this many steps are sorted together; with 100, padding is more than twice as high


class Plan:
    """Steps of padded batches, over all rows or over `only` some."""

    def __init__(self, lengths: np.ndarray, options: Options, world_size: int, only: np.ndarray | None = None) -> None:
        self._lengths = lengths if only is None else lengths[only]
        self._only, self._options, self._world_size = only, options, world_size
        self._by_length: np.ndarray | None = None
        self._step_rows = (options.batch_size or 1) * world_size
        if options.batch_size:
            bounds = even_bounds(len(self._lengths), self._step_rows)
        elif options.shuffle:
            self._by_length, bounds = longest_first(self._lengths, options, world_size)
        else:
            bounds = bounds_in_order(self._lengths, options, world_size)
        fed = feed_every_rank(bounds, world_size)
        if fed is None:  # one row per rank and step, and some over
            self._by_length, self._step_rows = None, world_size
            fed = even_bounds(len(self._lengths), world_size)[: -1 if options.shuffle else None]
        self.bounds = fed

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def steps(self, epoch: int, first: int = 0) -> Iterator[np.ndarray]:
        """The rows of each step, from step `first` on."""
        key = (self._options.seed, epoch)
        steps: Iterator[np.ndarray]
        if not self._options.shuffle:
            steps = (np.arange(start, stop) for start, stop in pairwise(self.bounds[first:]))
        elif self._by_length is None:
            steps = self._grouped(indices(len(self._lengths)), self.bounds, self._step_rows, first, key)
        else:
            steps = self._banded(self._by_length, first, key)
        return steps if self._only is None else map(self._only.take, steps)

    def rows_after(self, epoch: int, steps: int) -> np.ndarray:
        """The rows that the epoch's first `steps` do not hold."""
        unseen = np.ones(len(self._lengths), bool)
        for _, rows in zip(range(steps), self.steps(epoch), strict=False):
            unseen[rows if self._only is None else self._only.searchsorted(rows)] = False
        return np.flatnonzero(unseen) if self._only is None else self._only[unseen]

    def _banded(self, by_length: np.ndarray, first: int, key: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Under `max_tokens`. A band is a run of steps of one size: its rows can change places and still fit."""
        sizes = np.diff(self.bounds)
        edges = np.append(np.flatnonzero(np.diff(sizes, prepend=0)), len(sizes))
        schedule = np.repeat(indices(len(edges) - 1), np.diff(edges))[permutation(len(sizes), *key, "bands")]
        done = np.bincount(schedule[:first], minlength=len(edges))
        bands = []
        for band, (start, stop) in enumerate(pairwise(edges)):
            bounds = self.bounds[start : stop + 1]
            rows = by_length[bounds[0] : bounds[-1]].copy()
            bands.append(self._grouped(rows, bounds - bounds[0], sizes[start], done[band], (*key, band)))
        for band in schedule[first:]:
            yield next(bands[band])

    def _grouped(
        self, rows: np.ndarray, bounds: np.ndarray, step_rows: int, first: int, key: tuple[int, ...]
    ) -> Iterator[np.ndarray]:
        """Shuffle `rows` in place, then sort a window at a time and shuffle its steps.

        The windows depend on the size of a step alone, so any number of ranks that share that size get the same steps.
        """
        random_stream(*key, "rows").shuffle(rows)
        full_steps = len(rows) // step_rows
        windows = max(1, full_steps // WINDOW_STEPS)
        edges = [*(window * full_steps // windows for window in range(windows)), len(bounds) - 1]
        for window, (start, stop) in enumerate(pairwise(edges)):
            if stop > first:
                full = rows[start * step_rows : min(stop, full_steps) * step_rows]
                full[:] = self._sorted_into_steps(full, step_rows, random_stream(*key, "window", window))
                yield from (rows[bounds[step] : bounds[step + 1]] for step in range(max(start, first), stop))

    def _sorted_into_steps(self, rows: np.ndarray, step_rows: int, random: np.random.RandomState) -> np.ndarray:
        rows = rows[self._lengths[rows].argsort(kind="stable")]
        # Blur the order, or a dataset that fits one window would form the same batches in every epoch.
        blurred = np.arange(len(rows)) + random.random_sample(len(rows)) * (step_rows / 2 + 1)
        steps = rows[blurred.argsort(kind="stable")].reshape(-1, step_rows)
        return steps[random.permutation(len(steps))].ravel()
