"""A step that cuts text by a pattern, as two automata that never go back: a bimachine.

The first reads the text from its end, and so knows at each character which ways through the pattern will succeed.
The second reads from the start, takes the way that a backtracking engine would end up with, and marks the words.
So any text costs two look-ups a byte, whatever the pattern looks ahead at. Two steps in a row make one bimachine.

An input is `MARKS * class + mark`, with the mark that the step before has given to that character.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np

from tokenmill.tokenizer.words.regex_syntax import (
    Ahead,
    Atomic,
    Behind,
    Choice,
    Expression,
    OneOf,
    OutsideSubset,
    Repeat,
    Series,
)

MARKS = 3
GOES_ON, BEGINS, DROPPED = range(MARKS)
MOST_ENTRIES = 1 << 16  # of one table
_MOST_NODES = 1000
_MOST_CELLS = 1 << 22  # that one search for states may fill, which bounds its time and its memory
_MATCHED, _NOTHING = 0, -1  # the node at which every way ends; no way at all
_ANY = OneOf("(?m:.)")

# Whether two neighbours stay one word, by whether the first and the second are matches.
_JOINS: dict[str, Callable[[bool, bool], bool]] = {
    "Isolated": lambda first, second: False,
    "Removed": lambda first, second: False,
    "Contiguous": lambda first, second: first == second,
    "MergedWithPrevious": lambda first, second: second and not first,
    "MergedWithNext": lambda first, second: first and not second,
}


class PatternStep(NamedTuple):
    """What a `Split` of `tokenizers` says."""

    pattern: Expression
    behavior: str = "Isolated"
    invert: bool = False


class Machine(NamedTuple):
    """Both are by state and input. It starts in state 0."""

    moves: np.ndarray
    outputs: np.ndarray


class Bimachine(NamedTuple):
    backward: Machine  # its outputs are the inputs of the other
    forward: Machine  # its outputs are marks

    @property
    def drops(self) -> bool:
        """Whether it may drop a character that the step before has kept."""
        symbols = self.backward.outputs.reshape(-1, MARKS)[:, [GOES_ON, BEGINS]]
        return bool((self.forward.outputs == DROPPED).any(axis=0)[symbols].any())


class TooManyStates(OutsideSubset):
    def __init__(self) -> None:
        super().__init__("needs too large an automaton")


@dataclass
class _Node:
    part: Expression | None  # a Choice goes on at the first of two nodes that succeeds; a look-ahead tries the second
    depth: int  # 1, and 1 more in each atomic group
    following: tuple[int, ...] = ()


class Graph:
    """The ways through a pattern. Each part is added in front of the node that follows it.

    At a place in a text, a node has a level: 0 if the preferred way from it ends in a match, else the depth at which
    that way fails. A way that has left an atomic group is final for that group, even if it fails later.
    """

    def __init__(self, cut: PatternStep) -> None:
        self._cut, self._nodes = cut, [_Node(None, 0)]
        self._start = self._add(cut.pattern, _MATCHED, 1)
        self._add(_ANY, _MATCHED, 1)  # so that the end of a text has a state of its own
        self._readers = [number for number, node in enumerate(self._nodes) if isinstance(node.part, OneOf)]
        others = {number: node.following for number, node in enumerate(self._nodes) if number not in self._readers}
        self._order = [number for number in TopologicalSorter(others).static_order() if number and number in others]
        parts = [node.part.body if isinstance(node.part, Behind) else node.part for node in self._nodes]
        self.sets = list(dict.fromkeys(part for part in parts if isinstance(part, OneOf)))

    def _new(self, part: Expression, depth: int, *following: int) -> int:
        if len(self._nodes) == _MOST_NODES:
            raise TooManyStates
        self._nodes.append(_Node(part, depth, following))
        return len(self._nodes) - 1

    def _add(self, part: Expression, following: int, depth: int) -> int:
        match part:
            case Series(parts):
                for inner in reversed(parts):
                    following = self._add(inner, following, depth)
                return following
            case Choice(parts):
                rest = self._add(parts[-1], following, depth)
                for inner in reversed(parts[:-1]):
                    rest = self._new(part, depth, self._add(inner, following, depth), rest)
                return rest
            case Repeat():
                return self._add_repeat(part, following, depth)
            case Atomic(body):
                return self._new(part, depth, self._add(body, following, depth + 1))
            case Ahead(body):
                return self._new(part, depth, following, self._add(body, _MATCHED, 1))
        return self._new(part, depth, following)

    def _add_repeat(self, repeat: Repeat, following: int, depth: int) -> int:
        start, least = following, repeat.least
        for _ in range(1 if repeat.most is None else repeat.most - least):
            choice = self._new(Choice(()), depth)
            again = self._add(repeat.body, choice if repeat.most is None else start, depth)
            self._nodes[choice].following = (following, again) if repeat.is_lazy else (again, following)
            start = choice
            if repeat.most is None and least:
                start, least = again, least - 1
        for _ in range(least):
            start = self._add(repeat.body, start, depth)
        return start

    def bimachine(self, members: dict[OneOf, np.ndarray]) -> Bimachine:
        """`members` tells for each set which classes are in it."""
        readers = [self._nodes[number] for number in self._readers]
        reads = np.array([members[node.part] for node in readers if isinstance(node.part, OneOf)])
        depths = np.array([node.depth for node in readers], np.int8)
        afters, classes = [node.following[0] for node in readers], reads.shape[1]
        all_picks = []

        def read_before(states: np.ndarray) -> np.ndarray:
            """A state is the levels of the nodes that read."""
            levels, picks = self._resolve(states, members)
            picks[self._start][levels[self._start] > 0] = _NOTHING
            opening = picks[self._start].copy()
            all_picks.append(np.concatenate([picks[afters].clip(_MATCHED), opening[None]]))
            return np.where(reads[:, None], levels[afters, :, :classes], depths[:, None, None]).transpose(1, 2, 0)

        moves = _explore(depths, read_before, classes * len(self._nodes))
        return _smallest(self._with_forward(moves, np.concatenate(all_picks, axis=1)))

    def _resolve(self, states: np.ndarray, members: dict[OneOf, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """By node, state and the class of the character before, whose last is the text's start: the level, and the
        node that reads next on the preferred way.
        """
        shape = (len(self._nodes), len(states), len(members[_ANY]) + 1)
        levels, picks = np.zeros(shape, np.int8), np.zeros(shape, np.int16)
        levels[self._readers], picks[self._readers] = states.T[:, :, None], np.array(self._readers)[:, None, None]
        for number in self._order:
            node = self._nodes[number]
            first, last = node.following[0], node.following[-1]
            levels[number], picks[number] = levels[first], picks[first]
            if isinstance(node.part, Choice):
                fails = levels[first] == node.depth
                np.copyto(levels[number], levels[last], where=fails)
                np.copyto(picks[number], picks[last], where=fails)
            elif isinstance(node.part, Ahead):
                np.copyto(levels[number], node.depth, where=(levels[last] == 0) != node.part.is_wanted)
            elif isinstance(node.part, Behind):
                is_there = np.append(members[node.part.body], False)
                np.copyto(levels[number], node.depth, where=is_there != node.part.is_wanted)
            else:
                np.minimum(levels[number], node.depth, out=levels[number])
        return levels, picks

    def _with_forward(self, moves: np.ndarray, picks: np.ndarray) -> Bimachine:
        """`picks` has a row for what follows each reader, and one for a new match.

        A forward state is `2 * place + cut`: who reads the next character, and whether a word begins with it. The
        places are the readers, and last the gap between two matches.
        """
        gap, cut = len(self._readers), self._cut
        places = np.full(len(self._nodes) + 1, gap)  # also for _MATCHED and _NOTHING
        places[self._readers] = np.arange(gap)
        first_places = places[picks[gap, :, -1]]
        picks[:, 0] = picks[:, -1]  # nothing goes on at a piece's end, so this should lead to no state of its own
        situations, distinct = _distinct(picks[:, :, :-1].reshape(gap + 1, -1).T)
        going_on, opening = distinct.T[:gap], distinct.T[gap]

        def parts(first: bool, second: bool) -> bool:
            return not _JOINS[cut.behavior](first != cut.invert, second != cut.invert)

        # An empty match parts a gap in two, but does not count right after another match.
        is_match, around_empty = opening > _MATCHED, parts(False, True) or parts(True, False)
        after_match = 2 * places[opening] + np.where(is_match, parts(True, True), parts(True, False))
        after_gap = 2 * places[opening] + np.where(is_match, parts(False, True), (opening == _MATCHED) & around_empty)
        following = np.vstack([np.where(going_on == _MATCHED, after_match, 2 * places[going_on]), after_gap])
        is_dropped = (cut.behavior == "Removed") & ((np.arange(gap + 1) < gap) != cut.invert)
        marks = np.where(is_dropped[:, None], DROPPED, [GOES_ON, BEGINS]).ravel()

        # Where a piece begins or is dropped, the state before does not matter.
        situations = situations.reshape(moves.shape)
        beginning = first_places[moves]
        results = MARKS * following[beginning, situations] + marks[2 * beginning + 1]
        # Nothing goes on after a piece's last character, so any state will do: one that is there anyway.
        idle = int(following[beginning[-1, 0], situations[-1, 0]])
        results[0] = MARKS * idle + results[0] % MARKS
        fixed, kinds = np.unique(np.append(results, MARKS * idle + DROPPED), return_inverse=True)
        steps = MARKS * np.column_stack([following, np.full(gap + 1, idle)]).repeat(2, axis=0) + marks[:, None]
        situations[0] = len(distinct)
        symbols = np.zeros((*moves.shape, MARKS), np.int64)
        symbols[..., GOES_ON], symbols[..., DROPPED] = situations, steps.shape[1] + kinds[-1]
        symbols[..., BEGINS] = steps.shape[1] + kinds[:-1].reshape(moves.shape)
        steps = np.hstack([steps, np.tile(fixed, (len(steps), 1))])
        backward_moves = moves[..., None] * (np.arange(MARKS) == GOES_ON)
        backward = Machine(backward_moves.reshape(len(moves), -1), symbols.reshape(len(moves), -1))
        return Bimachine(backward, _reachable(idle, steps.shape[1], lambda states: divmod(steps[states], MARKS)))


def in_rounds(machines: Sequence[Bimachine]) -> list[Bimachine]:
    """The same steps as few bimachines: one, unless that would be too large."""
    rounds = [machines[0]]
    for machine in machines[1:]:
        try:
            rounds[-1] = _composed(rounds[-1], machine)
        except TooManyStates:
            rounds.append(machine)
    return rounds


def _composed(first: Bimachine, second: Bimachine) -> Bimachine:
    """The second reads marks that depend on the first's forward state, which is not known on the way back. So a
    backward state is the first's, and then the second's for each forward state of the first.
    """
    count, inputs = len(first.forward.moves), first.backward.moves.shape[1]
    classes, others = np.arange(inputs)[:, None] // MARKS * MARKS, len(second.forward.moves)
    all_symbols = []

    def read_before(states: np.ndarray) -> np.ndarray:
        symbols = first.backward.outputs[states[:, 0]]
        later = states[np.arange(len(states))[:, None, None], 1 + first.forward.moves.T[symbols]]
        marked = classes + first.forward.outputs.T[symbols]
        all_symbols.append(np.dstack([symbols, second.backward.outputs[later, marked]]).astype(np.uint16))
        return np.dstack([first.backward.moves[states[:, 0]], second.backward.moves[later, marked]]).astype(np.uint16)

    moves = _explore(np.zeros(1 + count, np.uint16), read_before, inputs * count)
    symbols, distinct = _distinct(np.concatenate(all_symbols).reshape(-1, 1 + count))

    def read_on(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own, other = divmod(states, others)
        seen = other[:, None], distinct.T[1 + own]
        following = first.forward.moves[own[:, None], distinct[:, 0]] * others + second.forward.moves[seen]
        return following, second.forward.outputs[seen]

    return _smallest(Bimachine(Machine(moves, symbols.reshape(moves.shape)), _reachable(0, len(distinct), read_on)))


def _keys(rows: np.ndarray) -> list[bytes]:
    rows = np.ascontiguousarray(rows)
    return rows.view(f"V{rows.shape[-1] * rows.itemsize}").ravel().tolist()


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A number for each row, as they first turn up, and the rows of those numbers."""
    known: dict[bytes, int] = {}
    numbers = np.array([known.setdefault(key, len(known)) for key in _keys(rows)])
    return numbers, np.frombuffer(b"".join(known), rows.dtype).reshape(len(known), -1)


def _explore(start: np.ndarray, step: Callable[[np.ndarray], np.ndarray], cells: int) -> np.ndarray:
    """The moves between all states that `start` leads to. A state is a row, and takes so many `cells` to work out.

    `step` gets each state once, in the order of their numbers, and gives the rows that follow it, by input.
    """
    known, moves, done = {start.tobytes(): 0}, [], 0
    while done < len(known):
        if len(known) * cells > _MOST_CELLS:
            raise TooManyStates
        states = np.frombuffer(b"".join(list(known)[done:]), start.dtype).reshape(-1, len(start))
        done = len(known)
        following = step(states)
        if done * following.shape[1] > 2 * MOST_ENTRIES:
            raise TooManyStates
        numbers = [known.setdefault(key, len(known)) for key in _keys(following)]
        moves.append(np.array(numbers).reshape(len(states), -1))
    return np.concatenate(moves)


def _reachable(start: int, inputs: int, rows_of: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]) -> Machine:
    """Of a machine whose moves and outputs `rows_of` gives, for states that are plain numbers."""
    states, moves, outputs = [start], [], []
    done = 0
    while done < len(states):
        if len(states) * inputs > _MOST_CELLS // 4:
            raise TooManyStates
        following, given = rows_of(np.array(states[done:]))
        moves.append(following)
        outputs.append(given)
        done = len(states)
        states += sorted(set(np.flatnonzero(np.bincount(following.ravel())).tolist()).difference(states))
    numbers = np.zeros(max(states) + 1, np.int64)
    numbers[states] = np.arange(len(states))
    return Machine(numbers[np.concatenate(moves)], np.concatenate(outputs))


def _smallest(machine: Bimachine) -> Bimachine:
    forward = _merged(machine.forward)
    symbols, columns = _distinct((MARKS * forward.moves + forward.outputs).T)
    backward = _merged(Machine(machine.backward.moves, symbols[machine.backward.outputs]))
    # The kernel's tables have one more class, and one more symbol.
    if max(len(backward.moves) * (backward.moves.shape[1] + MARKS), columns.size + len(columns.T)) > MOST_ENTRIES:
        raise TooManyStates
    return Bimachine(backward, Machine(*divmod(columns.T, MARKS)))


def _merged(machine: Machine) -> Machine:
    """States that no input can tell apart become one."""
    groups, count = _distinct(machine.outputs.astype(np.int32))[0], 0
    while count <= groups.max():
        count, short = groups.max() + 1, groups.astype(np.uint16)
        groups = _distinct(np.column_stack([short, short[machine.moves]]))[0]
    firsts = np.unique(groups, return_index=True)[1]
    return Machine(groups[machine.moves[firsts]], machine.outputs[firsts])
