"""Calling a transform on texts: here at first, and in worker processes once that proves to be faster and the same.

Only the calls move, batch by batch. So one file can use all the workers, even if only one step can read it.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import cast

from tokenmill.core.workspace.process_pool import SharedPool, shared_pool
from tokenmill.core.workspace.steps import check_stop, result_of
from tokenmill.corpus.selection.function_copies import FunctionCopy, NotCopied, Outcome, call_copy, outcomes
from tokenmill.corpus.selection.user_functions import UserFunction
from tokenmill.units import KB, MB

TRIAL_SECONDS = 0.15  # of the function's CPU time before a process is worth starting
_CHECKED_SECONDS = 0.05  # a copy that pickles in less is never too slow to check
_SLICE_BYTES = 32 * KB  # between two looks at the clock
_SENDING_SECONDS = (4e-9, 4e-7)  # of a byte and of a text. A function that takes less than that stays here.


class Placement:
    """Where one transform runs. The steps of a run share it. On a cluster, each calls the function itself."""

    def __init__(self, workers: int = 1) -> None:
        self.workers = workers
        self.copy: FunctionCopy | None = None
        self.stays = workers < 2
        self.reason: str | None = None  # if it stays although processes would be faster
        self.lock = threading.Lock()
        self.seconds, self.bytes, self.texts = 0.0, 0, 0  # of the calls before the trial

    def __reduce__(self) -> tuple[type["Placement"], tuple[()]]:
        return Placement, ()


class TransformCalls(ExitStack):
    """Of one step. A worker process may take `memory`."""

    def __init__(self, transform: UserFunction, placement: Placement | None, memory: int) -> None:
        super().__init__()
        self._transform, self._placement, self._memory = transform, placement or Placement(), memory
        self._pool: SharedPool | None = None

    def __call__(self, texts: list[bytes]) -> Iterator[Outcome]:
        """One for each text. The function is not called here on a text before its outcome is asked for."""
        placement, done = self._placement, 0
        ends = [0, *accumulate(map(len, texts))]
        while done < len(texts) and not placement.stays:
            if copy := placement.copy:
                done += yield from self._by_copies(copy, texts[done:], ends[done:])
            else:
                end = bisect_left(ends, ends[done] + _SLICE_BYTES, done + 1, len(texts))
                yield from self._on_trial(texts[done:end])
                done = end
        yield from self._here(texts[done:])

    def _here(self, texts: list[bytes]) -> Iterator[Outcome]:
        for outcome in outcomes(self._transform.function(), texts):
            check_stop()
            yield outcome

    def _on_trial(self, texts: list[bytes]) -> Iterator[Outcome]:
        placement, started = self._placement, time.thread_time()
        expected: list[bytes | None | bool] = []
        for outcome in self._here(texts):
            expected.append(False if isinstance(outcome, BaseException) else outcome)
            yield outcome
        with placement.lock, self._or_stay():
            placement.seconds += time.thread_time() - started
            placement.bytes += sum(map(len, texts))
            placement.texts += len(texts)
            if placement.copy:  # it was made while these calls ran
                if FunctionCopy.of(self._transform).content != placement.copy.content:
                    raise NotCopied("it keeps something from one text to the next")
            elif placement.seconds >= TRIAL_SECONDS and not placement.stays:
                self._try_copy(texts, expected)

    def _try_copy(self, texts: list[bytes], expected: list[bytes | None | bool]) -> None:
        placement, started = self._placement, time.thread_time()
        if placement.seconds < placement.bytes * _SENDING_SECONDS[0] + placement.texts * _SENDING_SECONDS[1]:
            placement.stays = True
            return
        copy = FunctionCopy.of(self._transform)
        # After each batch, a worker pickles its copy to find changes. That must not take longer than the calls do.
        if time.thread_time() - started > max(_CHECKED_SECONDS, placement.seconds / placement.bytes * MB):
            raise NotCopied("it refers to much data")
        if result_of(self._processes().submit(partial(call_copy, copy, texts, self._memory))) != expected:
            raise NotCopied("it gave other results for the same texts")
        placement.copy = copy

    def _by_copies(self, copy: FunctionCopy, texts: list[bytes], ends: list[int]) -> Generator[Outcome, None, int]:
        """Returns how many it has done. After a part that was refused, the later ones may rest on an old state."""
        pool, done = self._processes(), 0
        size = ends[-1] - ends[0]
        share = max(1, min(pool.share, size // max(_SLICE_BYTES, len(copy.content))))  # the copy goes with each part
        cuts = {bisect_left(ends, ends[0] + size * part // share) for part in range(share)} | {len(texts)}
        parts = [texts[start:end] for start, end in pairwise(sorted(cuts))]
        calls = [pool.submit(partial(call_copy, copy, part, self._memory)) for part in parts]
        for part, call in zip(parts, calls, strict=True):
            results = None
            with self._or_stay():
                results = result_of(call)
            if results is None:
                break
            if False in results:
                for text, result in zip(part, results, strict=True):
                    yield (outcome := next(self._here([text])) if isinstance(result, bool) else result)
                    done += 1
                    if result is False and not isinstance(outcome, BaseException):
                        self._stay("a copy of it failed")
                        return done
            else:
                yield from cast(list[Outcome], results)
                done += len(part)
        return done

    def _processes(self) -> SharedPool:
        self._pool = self._pool or self.enter_context(shared_pool(self._placement.workers))
        return self._pool

    @contextmanager
    def _or_stay(self) -> Iterator[None]:
        """Whatever goes wrong with a copy, even the end of its process, the function itself can still do the work."""
        try:
            yield
        except (NotCopied, Exception) as error:
            self._stay(str(error) if isinstance(error, NotCopied) else "a copy of it failed")

    def _stay(self, reason: str) -> None:
        self._placement.stays, self._placement.reason = True, reason
