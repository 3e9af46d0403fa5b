"""What drives the merge loop, and decides the rare cases that it leaves to Python."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.learning.merges import loop
from tokenmill.learning.merges.cells import BARRIER, Text, close_gaps
from tokenmill.learning.merges.memory_plan import MemoryPlan, pair_capacity
from tokenmill.learning.merges.pairs import Pairs, count_pairs, new_pairs, prune, select_fitting, slot_of, track
from tokenmill.learning.merges.spellings import Spellings, describe

# The vocabulary as it grows.


class Learned(NamedTuple):
    tokens: list[str]  # all of them, in id order
    merges: list[tuple[int, int]]  # the new ones
    counts: list[int]  # of each merge's pair, when it was merged
    sizes: list[int]  # of the vocabulary after each merge


class Vocabulary:
    def __init__(
        self, tokens: list[str], merges: Sequence[tuple[int, int]], prefix: str, suffix: str, forbidden: frozenset[str]
    ) -> None:
        self.learned = Learned(list(tokens), [], [], [])
        self.tokens = self.learned.tokens
        self.ids = {token: token_id for token_id, token in enumerate(tokens)}
        self.given = {(left, right) for left, right in merges}
        self.prefix, self.suffix, self.forbidden = prefix, suffix, forbidden

    def join(self, left: int, right: int) -> str:
        return self.tokens[left] + self.tokens[right].removeprefix(self.prefix)

    def add_new(self, lefts: list[int], rights: list[int], counts: list[int]) -> None:
        """Record merges that each make a new token."""
        tokens, start = self.tokens, len(self.tokens)
        merges = list(zip(lefts, rights, strict=True))
        for left, right in merges:
            tokens.append(self.join(left, right))
        self.ids.update(zip(tokens[start:], range(start, len(tokens)), strict=True))
        self.learned.merges.extend(merges)
        self.learned.counts.extend(counts)
        self.learned.sizes.extend(range(start + 1, len(tokens) + 1))

    def add(self, left: int, right: int, count: int) -> int:
        """Record any merge, and return its token's id."""
        token = self.join(left, right)
        token_id = self.ids.setdefault(token, len(self.tokens))
        if token_id == len(self.tokens):
            self.tokens.append(token)
        # A reused id can bring back a pair that was merged before.
        if (left, right) not in self.given and (left, right) not in self.learned.merges:
            self.learned.merges.append((left, right))
            self.learned.counts.append(count)
            self.learned.sizes.append(len(self.tokens))
        return token_id


class Rounds:
    """A round counts the text, tracks its best pairs, and merges for as long as those suffice. One is usually enough.

    A merge that the loop has no room for, or whose token is in the text already, is done by a sweep over the whole
    text instead. That ends the round.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        spellings: Spellings,
        text: Text,
        arena: np.ndarray,
        plan: MemoryPlan,
        vocab_size: int,
        min_frequency: int,
        on_progress: Callable[[int], None],
        likely_count: int = 0,
    ) -> None:
        """Until it proves wrong, rounds take it that no merge will have a count below `likely_count`."""
        self.vocabulary, self.spellings, self.text, self.arena = vocabulary, spellings, text, arena
        self.keep, self.most_pairs = plan.first_pairs, plan.most_pairs
        self.vocab_size, self.on_progress = vocab_size, on_progress
        self.lowest_floor = (max(min_frequency, 1) - 1, 0)
        self.floor = max(self.lowest_floor, (likely_count - 1, 0))
        self.neighbours = loop.new_neighbours(vocab_size)
        self.made = np.zeros((vocab_size + 1, 3), np.int64)
        self.forbidden_keys: list[int] = []
        self.pairs_remain = True
        self.reported = self.size

    @property
    def size(self) -> int:
        return len(self.vocabulary.tokens)

    def run(self) -> None:
        while self.pairs_remain and self.size < self.vocab_size:
            self._round()
        self._report()

    def _report(self) -> None:
        self.on_progress(self.size - self.reported)
        self.reported = self.size

    def _round(self) -> None:
        positions = self.arena[len(self.text.cells) :]
        best, floor = count_pairs(self.text, positions, self.keep, self.floor, self._is_allowed, self._report)
        share = 2 * len(positions) // 3
        best, floor = select_fitting(best, floor, share)
        if best["length"].sum() > share:
            self._sweep(best[0])
            return
        pairs = new_pairs(pair_capacity(self.keep, self.vocab_size), positions)
        track(pairs, self.text, best, floor, self._report)
        while self.size < self.vocab_size and self._advance(pairs):
            self._report()

    def _advance(self, pairs: Pairs) -> bool:
        """Returns whether the round goes on."""
        start = self.size
        why, size = loop.merge_pairs(self.text, pairs, self.spellings, self.neighbours, self.made, start)
        self.vocabulary.add_new(*self.made[start + 1 : size + 1].T.tolist())
        if why == loop.PAUSED:
            return True
        if why == loop.AT_FLOOR:
            floor = pairs.state[["floor_count", "floor_key"]].item()
            self.pairs_remain = floor != self.lowest_floor
            if floor == self.floor:
                self.floor = self.lowest_floor
            self.keep = min(2 * self.keep, self.most_pairs)
            self.text = close_gaps(self.text)
            return False
        best = slot_of(pairs, pairs.queue[0, 1])
        return self._make_room(pairs, best.copy()) if why == loop.NO_ROOM else self._merge_by_spelling(pairs, best)

    def _make_room(self, pairs: Pairs, best: np.void) -> bool:
        prune(pairs, self.keep)
        if pairs.state["used"][0] + loop.ROOM_PER_POSITION * best["length"] <= 7 * len(pairs.positions) // 8:
            return True
        self._sweep(best)
        return False

    def _merge_by_spelling(self, pairs: Pairs, best: np.void) -> bool:
        merged = self._admit(best)
        if merged == BARRIER:
            best["count"] = 0
        elif merged in self.text.cells:
            self.text = close_gaps(self.text, *_tokens_of(best), merged)
            return False
        else:
            loop.merge_best(self.text, pairs, self.neighbours, merged)
        return True

    def _sweep(self, best: np.void) -> None:
        merged = self._admit(best)
        left, right = (BARRIER, BARRIER) if merged == BARRIER else _tokens_of(best)
        self.text = close_gaps(self.text, left, right, merged)

    def _admit(self, pair: np.void) -> int:
        """Record the pair's merge and return its token's id in the text; or the barrier, if it is forbidden."""
        vocabulary, rows = self.vocabulary, self.spellings.tokens
        left, right = (token_id - 1 for token_id in _tokens_of(pair))
        token = vocabulary.join(left, right)
        if token in vocabulary.forbidden:
            self.forbidden_keys.append(int(pair["key"]))
            return BARRIER
        parts = [vocabulary.ids[token]] if token in vocabulary.ids else [left, right]
        length = sum(rows["length"][part + 1] for part in parts)
        merged = vocabulary.add(left, right, int(pair["count"])) + 1
        describe(rows[merged:], self.spellings.known, [token], vocabulary.prefix, vocabulary.suffix)
        rows["length"][merged] = length
        return merged

    def _is_allowed(self, keys: np.ndarray) -> np.ndarray:
        lengths = self.spellings.tokens["length"]
        fits = lengths[keys >> 32] + lengths[keys & 0xFFFFFFFF] <= self.spellings.longest
        return fits & ~np.isin(keys, self.forbidden_keys)


def _tokens_of(pair: np.void) -> tuple[int, int]:
    return divmod(int(pair["key"]), 2**32)
