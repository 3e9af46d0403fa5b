"""The second step of a plan, for padded batches: cutting an epoch's rows into steps of similar lengths.

A step holds the rows of all ranks, and `bounds` are where the steps meet. The cut is a pure function of the rows'
lengths, the seed and the epoch. Every epoch has the same number of steps.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokenmill.tokens.dataset.shuffling import index_type, indices, permutation, random_stream
from tokenmill.trainers.loader.drawing import DrawnRows, Draws, spread
from tokenmill.trainers.loader.options import Options

WINDOW_STEPS = 256  # the rows of this many steps are sorted together; with 100, padding is more than twice as high
_LEAST_WINDOW_STEPS = 16
_EPOCHS_COMPARED = 16


class EpochPlan:
    """Steps that hold each row once, or each of `only` some. One plan serves all epochs."""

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
        self._shuffled: tuple[int, list[Band], np.ndarray] | None = None  # of the epoch that was asked for last

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def steps(self, epoch: int, first: int = 0) -> Iterator[np.ndarray]:
        """The rows of each step, from step `first` on."""
        steps: Iterator[np.ndarray]
        if not self._options.shuffle:
            steps = (np.arange(start, stop) for start, stop in pairwise(self.bounds[first:]))
        else:
            bands, turns = self._bands(epoch)
            done = np.bincount(turns[:first], minlength=len(bands)).tolist()
            of_bands = [band.steps(taken) for band, taken in zip(bands, done, strict=True)]
            steps = (next(of_bands[band]) for band in turns[first:])
        return steps if self._only is None else map(self._only.take, steps)

    def rest(self, epoch: int, steps: int) -> np.ndarray:
        """The rows that the epoch's first `steps` do not hold."""
        unseen = np.ones(len(self._lengths), bool)
        for _, rows in zip(range(steps), self.steps(epoch), strict=False):
            unseen[rows if self._only is None else self._only.searchsorted(rows)] = False
        return np.flatnonzero(unseen) if self._only is None else self._only[unseen]

    def _bands(self, epoch: int) -> tuple[list["Band"], np.ndarray]:
        """The epoch's bands, and the one that each step comes from. Under `batch_size` there is only one."""
        if self._shuffled is None or self._shuffled[0] != epoch:
            self._shuffled, key, lengths = None, (self._options.seed, epoch), self._lengths
            if self._by_length is None:
                bands = [Band(indices(len(lengths)), lengths, self.bounds, self._step_rows, key)]
                turns = np.zeros(len(self), np.uint8)
            else:
                sizes, bands = np.diff(self.bounds), []
                edges = np.append(np.flatnonzero(np.diff(sizes, prepend=0)), len(sizes))
                turns = np.repeat(indices(len(edges) - 1), np.diff(edges))[permutation(len(sizes), *key, "bands")]
                for band, (start, stop) in enumerate(pairwise(edges)):
                    bounds = self.bounds[start : stop + 1]
                    rows = self._by_length[bounds[0] : bounds[-1]].copy()
                    bands.append(Band(rows, lengths, bounds - bounds[0], sizes[start], (*key, band)))
            self._shuffled = epoch, bands, turns
        return self._shuffled[1:]


class Band:
    """A run of steps of one size: its rows can change places and still fit. They are shuffled, and then a window at a
    time is sorted and its steps are shuffled.

    The windows depend on the size of a step alone, so any number of ranks that share that size get the same steps.
    """

    def __init__(
        self, rows: np.ndarray, lengths: np.ndarray, bounds: np.ndarray, step_rows: int, key: tuple[int, ...]
    ) -> None:
        random_stream(*key, "rows").shuffle(rows)
        self._rows, self._lengths, self._bounds, self._step_rows, self._key = rows, lengths, bounds, step_rows, key
        self._sorted: set[int] = set()

    def steps(self, first: int) -> Iterator[np.ndarray]:
        rows, bounds, step_rows = self._rows, self._bounds, self._step_rows
        full_steps = len(rows) // step_rows
        windows = max(1, full_steps // WINDOW_STEPS)
        edges = [*(window * full_steps // windows for window in range(windows)), len(bounds) - 1]
        for window, (start, stop) in enumerate(pairwise(edges)):
            if stop > first:
                if window not in self._sorted:
                    full = rows[start * step_rows : min(stop, full_steps) * step_rows]
                    full[:] = self._sorted_into_steps(full, step_rows, random_stream(*self._key, "window", window))
                    self._sorted.add(window)
                yield from (rows[bounds[step] : bounds[step + 1]] for step in range(max(start, first), stop))

    def _sorted_into_steps(self, rows: np.ndarray, step_rows: int, random: np.random.RandomState) -> np.ndarray:
        rows = rows[self._lengths[rows].argsort(kind="stable")]
        # Blur the order, or a dataset that fits one window would form the same batches in every epoch.
        blurred = np.arange(len(rows)) + random.random_sample(len(rows)) * (step_rows / 2 + 1)
        steps = rows[blurred.argsort(kind="stable")].reshape(-1, step_rows)
        return steps[random.permutation(len(steps))].ravel()


class RestOfDraw:
    """The rows that an epoch of a mix has yet to give, in their order."""

    def __init__(self, rows: np.ndarray, breaks: np.ndarray | None) -> None:
        self.rows, self.breaks = rows, breaks

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, span: slice) -> np.ndarray:
        return self.rows[span]


class MixedPlan:
    """The steps of one epoch of a mix, or of what is left of it.

    The drawn rows are cut into windows, each of which has the mix's shares. A window is sorted by length and cut into
    steps, so a step often holds one source only. The steps are then ordered so that the sources take turns.
    """

    def __init__(
        self,
        rows: DrawnRows | RestOfDraw,
        lengths: np.ndarray,
        draws: Draws,
        options: Options,
        world_size: int,
        epoch: int,
    ) -> None:
        self._rows, self._lengths = rows, lengths
        self._draws, self._options, self._world_size = draws, options, world_size
        self._key = (options.seed, 0 if options.same_epochs else epoch)
        # Windows and steps are multiples of this many rows. The rows that are over make one last step.
        self._multiple = (options.batch_size or 1) * world_size
        self._step_rows = self._multiple if options.batch_size else self._typical_step_rows()
        self._edges = self._window_edges(rows)
        self._last_steps = int(self._edges[-1] < len(rows))
        self._sizes: list[np.ndarray] = []  # under max_tokens: each window's steps, from the longest rows on
        if options.max_tokens:
            self._sizes = [self._filled_steps(self._window(window)) for window in range(len(self._edges) - 1)]
        self._set_bounds()

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def steps(self, epoch: int, first: int = 0) -> Iterator[np.ndarray]:
        """The rows of each step, from step `first` on."""
        bounds, step = self.bounds.data, first
        if first >= len(bounds) - 1:
            return
        pending, origin = np.empty(0, np.uint32), bounds[first]
        for window, (start, stop) in enumerate(pairwise([*self._edges, len(self._rows)])):
            if stop <= max(start, origin):
                continue
            rows = self._arranged(window) if window < len(self._edges) - 1 else self._rows[start:stop]
            pending = np.concatenate([pending, rows[max(origin - start, 0) :]])
            while step < len(bounds) - 1 and bounds[step + 1] <= stop:
                yield pending[bounds[step] - origin : bounds[step + 1] - origin]
                step += 1
            pending, origin = pending[bounds[step] - origin :], bounds[step]

    def rest(self, epoch: int, steps: int) -> RestOfDraw:
        """The rows that the epoch's first `steps` do not hold."""
        rest = np.empty(self.bounds[-1] - self.bounds[steps], np.uint32 if len(self._lengths) < 2**32 else np.int64)
        for start, rows in zip(self.bounds[steps:] - self.bounds[steps], self.steps(epoch, steps), strict=False):
            rest[start : start + len(rows)] = rows
        rest, breaks = np.concatenate([rest, self._rows[int(self.bounds[-1]) : len(self._rows)]]), self._rows.breaks
        return RestOfDraw(rest, None if breaks is None else (breaks - self.bounds[steps]).clip(0))

    def steps_for_any_epoch(self) -> int:
        """Under max_tokens, epochs draw other rows and so need more or fewer steps. This is enough for any of them.

        It allows for six standard deviations, and for the epoch that has the most windows, each with a loose last step.
        """
        steps, windows = sum(map(len, self._sizes)), len(self._sizes)
        if not steps or self._options.same_epochs:
            return steps + self._last_steps
        lengths = self._lengths[self._window(int(np.diff(self._edges).argmax()))]
        costs = 1 / (capacity(lengths, self._options) * self._world_size)  # the part of a step that a row takes
        variance = np.var(costs - lengths * (costs.sum() / lengths.sum(dtype=np.int64))) * len(self._rows)
        most_windows = max(len(self._window_edges(self._draws.epoch(epoch))) - 1 for epoch in range(_EPOCHS_COMPARED))
        looseness = 1 + np.log(costs.max() / costs.min())
        spare = int(np.ceil(6 * np.sqrt(variance + windows / 4) + max(most_windows - windows, 0) * looseness))
        return steps + spare + self._last_steps

    def lengthen(self, steps: int) -> None:
        """Halve the steps with the most rows, evenly over the windows, until there are `steps`."""
        missing = min(steps - self._last_steps, self._edges[-1] // self._world_size) - sum(map(len, self._sizes))
        while missing > 0:
            roomy = [window for window, sizes in enumerate(self._sizes) if sizes.max() > self._world_size]
            for window in roomy[:: max(1, len(roomy) // missing)][:missing]:
                sizes = self._sizes[window]
                step = int(sizes.argmax())
                half = sizes[step] // self._world_size // 2 * self._world_size
                self._sizes[window] = np.concatenate([sizes[:step], [half, sizes[step] - half], sizes[step + 1 :]])
                missing -= 1
        self._set_bounds()

    def _set_bounds(self) -> None:
        total = len(self._rows)
        if self._options.batch_size:
            bounds = even_bounds(total, self._multiple)
        else:
            in_order = [sizes[self._step_order(window, len(sizes))] for window, sizes in enumerate(self._sizes)]
            bounds = np.unique(np.append(np.cumsum(np.concatenate([[0], *in_order])), total))
        fed = feed_every_rank(bounds, self._world_size)
        self.bounds = bounds[:-1] if fed is None else fed

    def _typical_step_rows(self) -> int:
        mean = self._lengths[self._rows[0 : min(len(self._rows), 4096)]].mean() if len(self._rows) else 1
        return max(int((self._options.max_tokens or 0) / mean), 1) * self._world_size

    def _window_edges(self, rows: DrawnRows | RestOfDraw) -> list[int]:
        """A window ends where a source starts again. Otherwise sorting would put a row and its repeat in one batch."""
        multiple, least = self._multiple, _LEAST_WINDOW_STEPS * self._step_rows
        total, stops = len(rows) // multiple * multiple, [0]
        if rows.breaks is not None:  # the step in which a break lies is a window of its own
            around = np.append(rows.breaks // multiple, -(-rows.breaks // multiple)) * multiple
            stops = np.union1d(stops, around[around < total]).tolist()
        elif isinstance(rows, DrawnRows):
            for place in rows.restarts(least).tolist():
                if stops[-1] + least / 2 <= place <= total - least / 2:
                    stops.append(round(place / multiple) * multiple)
        edges = [0]
        for start, stop in pairwise([*stops, total] if total else []):
            windows, units = max(1, (stop - start) // (WINDOW_STEPS * self._step_rows)), (stop - start) // multiple
            edges += [start + window * units // windows * multiple for window in range(1, windows + 1)]
        return edges

    def _window(self, window: int) -> np.ndarray:
        return self._rows[self._edges[window] : self._edges[window + 1]]

    def _filled_steps(self, rows: np.ndarray) -> np.ndarray:
        step_rows = (capacity(np.sort(self._lengths[rows])[::-1], self._options) * self._world_size).data
        bounds = [0]
        while bounds[-1] < len(rows):
            bounds.append(min(bounds[-1] + step_rows[bounds[-1]], len(rows)))
        return np.diff(bounds)

    def _step_order(self, window: int, steps: int) -> np.ndarray:
        return spread(steps, random_stream(*self._key, "steps", window))

    def _arranged(self, window: int) -> np.ndarray:
        """The window's rows, step after step."""
        options, rows = self._options, self._window(window)
        holds_break = self._rows.breaks is not None and len(rows) == self._multiple
        if holds_break or (options.batch_size and not options.shuffle):
            return rows
        rows = rows[self._lengths[rows].argsort(kind="stable")[::-1]]
        # Blur the order, or a dataset that fits one window would form the same batches in every epoch.
        noise = random_stream(*self._key, "window", window).random_sample(len(rows))
        if options.batch_size:
            sizes = np.full(len(rows) // self._multiple, self._multiple)
            blurred = np.arange(len(rows)) + noise * (self._multiple / 2 + 1)
        else:  # rows change places only with those of which a step holds equally many
            sizes, step_rows = self._sizes[window], capacity(self._lengths[rows], options) * self._world_size
            blurred = np.arange(len(rows)) + noise * (step_rows / 2 + 1) + step_rows * float(len(rows))
        rows, order = rows[blurred.argsort(kind="stable")], self._step_order(window, len(sizes))
        if options.batch_size:
            steps = rows.reshape(-1, self._multiple)[order]
            return steps[self._paced(steps)].ravel()
        shifts = (np.cumsum(sizes) - sizes)[order] - (np.cumsum(sizes[order]) - sizes[order])
        return rows[np.arange(len(rows)) + np.repeat(shifts, sizes[order])]

    def _paced(self, steps: np.ndarray) -> np.ndarray:
        """An order for steps that have equally many rows, and so may differ a hundredfold in tokens.

        Steps are grouped by the source that they have too much of. All groups use up their excess at the same pace, so
        the excesses cancel at any time, to within one step's.
        """
        bounds, count = self._draws.bounds, len(steps)
        sources = len(bounds) - 1
        cells = np.arange(count)[:, None] * sources + bounds.searchsorted(steps, "right") - 1
        tokens = np.bincount(cells.ravel(), self._lengths[steps].ravel(), count * sources).reshape(count, sources)
        excess = tokens - tokens.sum(axis=1, keepdims=True) * (tokens.sum(axis=0) / tokens.sum())
        groups, weights, times = excess.argmax(axis=1), np.abs(excess).sum(axis=1) + 1, np.empty(count)
        for group in np.unique(groups):
            own = weights[groups == group]
            times[groups == group] = (np.cumsum(own) - own / 2) / own.sum()
        return times.argsort(kind="stable")


# Cutting a sequence of rows into steps. A step holds the rows of all ranks; `bounds` are where the steps meet.

_BLOCK = 1 << 18


def even_bounds(rows: int, step_rows: int) -> np.ndarray:
    return np.append(np.arange(0, rows, step_rows), rows)


def feed_every_rank(bounds: np.ndarray, world_size: int) -> np.ndarray | None:
    """Give a last step that has fewer rows than there are ranks some rows of the steps before, if they can spare any.

    A step that gains rows has one for each rank, and one row always fits a batch.
    """
    latest = bounds[-1] - world_size * np.arange(len(bounds))[::-1]
    return np.minimum(bounds, latest) if latest[0] >= 0 else None


def bounds_in_order(lengths: np.ndarray, options: Options, world_size: int) -> np.ndarray:
    """Fill each step with the next rows, up to `max_tokens` on each rank."""
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        candidates = lengths[start : start + int(capacity(lengths[start], options)) * world_size]
        capacities = capacity(np.maximum.accumulate(candidates), options) * world_size
        bounds.append(start + int(np.count_nonzero(np.arange(len(candidates)) < capacities)))
    return np.array(bounds)


def longest_first(lengths: np.ndarray, options: Options, world_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows sorted by falling length, and the bounds that fill each step up to `max_tokens` on each rank."""
    blocks = [lengths[start : start + _BLOCK] for start in range(0, len(lengths), _BLOCK)]
    longest = int(lengths.max(initial=0))
    counts = np.zeros(longest + 1, np.int64)  # by how much shorter than the longest a row is
    for block in blocks:
        counts += np.bincount(longest - block, minlength=len(counts))
    ends = np.cumsum(counts)
    starts, position = [], 0
    while position < len(lengths):
        shortfall = ends.searchsorted(position, "right")
        step_rows = int(capacity(longest - shortfall, options)) * world_size
        starts.append(np.arange(position, ends[shortfall], step_rows))
        position = int(starts[-1][-1]) + step_rows
    return _counting_sort(blocks, longest, ends - counts), np.concatenate([*starts, [len(lengths)]])


def _counting_sort(blocks: list[np.ndarray], longest: int, next_places: np.ndarray) -> np.ndarray:
    """Needs no memory but its result: a third of what an argsort of all rows takes."""
    total = sum(map(len, blocks))
    rows = np.empty(total, index_type(total))
    for number, block in enumerate(blocks):
        shortfalls = longest - block
        order = shortfalls.argsort(kind="stable")
        counts = np.bincount(shortfalls, minlength=len(next_places))
        places = np.repeat(next_places - (np.cumsum(counts) - counts), counts) + np.arange(len(block))
        rows[places] = order + number * _BLOCK
        next_places += counts
    return rows


def capacity(widths: np.ndarray | np.integer, options: Options) -> np.ndarray:
    """How many rows of each width fit one batch."""
    multiple = options.pad_to_multiple_of
    return np.floor_divide(options.max_tokens or 0, -(-widths.astype(np.int64) // multiple) * multiple)
