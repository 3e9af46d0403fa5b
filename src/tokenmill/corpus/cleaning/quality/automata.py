"""Regular expressions as tables of states, so that a kernel can match them with one look-up for each character.

Only what spaCy's patterns use is supported: sets, alternatives, greedy repeats, anchors and look-arounds.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from re import _parser  # type: ignore[attr-defined]  # no public function gives the structure of a pattern
from typing import Any, NamedTuple

import numpy as np

from tokenmill.core.kernels.jit import inlined
from tokenmill.core.kernels.strings import CODE_POINTS, signed, unsigned

_EDGE = CODE_POINTS  # stands beyond either end of a text. It has class 0.
_MATCHED = 0  # the node at which every path ends
_CATEGORIES = {_parser.CATEGORY_DIGIT: r"\d", _parser.CATEGORY_WORD: r"\w", _parser.CATEGORY_NOT_SPACE: r"\S"}

Ranges = tuple[tuple[int, int], ...]  # of code points, each up to but not including its end
Look = tuple[bool, frozenset[int]]  # an open look-around: whether it must match, and the nodes that it has reached


class Pattern(NamedTuple):
    """Where a match must start or end is given by the caller, so an anchor on that side is ignored."""

    text: str
    longest: bool = False  # and not the first alternative that matches
    backward: bool = False
    sees_previous: bool = False  # it first reads the character before the match: see `state_after`


class Automata(NamedTuple):
    classes: np.ndarray  # by code point; no pattern tells two characters of one class apart
    moves: np.ndarray  # by state and class. Pattern `i` starts in state `i + 1`, and nothing leaves state 0.
    overrun: np.ndarray  # by state: how many characters ago a match ended, or -1


class _Path(NamedTuple):
    is_matched: bool
    overrun: int
    node: int
    looks: frozenset[Look]


class _State(NamedTuple):
    longest: bool
    paths: tuple[_Path, ...]  # the preferred one first
    overrun: int


@dataclass
class _Node:
    """It reads one character of `ranges`, or else leads to each of `following` without reading."""

    following: list[int] = field(default_factory=list)
    ranges: Ranges = ()
    look: Look | None = None


@inlined
def match_length(automata: Automata, pattern: int, classes: np.ndarray, index: int, stop: int, step: int) -> int:
    """Of the match in the characters from `index` to `stop`, or 0."""
    return go_on_matching(automata, pattern + 1, classes, index, stop, step)


@inlined
def state_after(automata: Automata, pattern: int, previous: int) -> int:
    return signed(automata.moves[pattern + 1, unsigned(previous)])


@inlined
def go_on_matching(automata: Automata, state: int, classes: np.ndarray, index: int, stop: int, step: int) -> int:
    length = read = 0
    while state:
        is_edge = index == stop
        state = signed(automata.moves[unsigned(state), 0 if is_edge else classes[unsigned(index)]])
        index, read, overrun = index + step, read + 1, signed(automata.overrun[unsigned(state)])
        length = read - overrun if overrun >= 0 else length
        if is_edge:
            break
    return length


@cache
def ranges_of(pattern: str) -> Ranges:
    """Of the characters that a pattern for one character matches."""
    everything = np.arange(CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    return tuple(match.span() for match in re.finditer(f"{pattern}+", everything))


def automata_of(patterns: Sequence[Pattern]) -> Automata:
    graph = _Graph()
    starts = [graph.add_pattern(pattern) for pattern in patterns]
    classes, members = _classes_of([node.ranges for node in graph.nodes])
    states = [_State(False, (), -1)]
    states += [
        _settled(pattern.longest, list(graph.paths_from(start, frozenset())))
        for pattern, start in zip(patterns, starts, strict=True)
    ]
    numbers, moves = {state: number for number, state in enumerate(states)}, []
    readers = [set(np.flatnonzero(column).tolist()) for column in members.T]
    advance = cache(lambda path, number: list(graph.advance(path, readers[number])))
    for state in states:  # which grows meanwhile
        row = np.zeros(members.shape[1], np.uint16)
        nodes = list({node for path in state.paths for node in (path.node, *(n for _, at in path.looks for n in at))})
        alike: dict[bytes, list[int]] = {}
        table = members[nodes].T.tobytes()
        for number in range(len(row)):
            alike.setdefault(table[number * len(nodes) : (number + 1) * len(nodes)], []).append(number)
        for chosen in alike.values():
            following = _settled(state.longest, [new for path in state.paths for new in advance(path, chosen[0])])
            if following not in numbers:
                numbers[following] = len(states)
                states.append(following)
            row[chosen] = numbers[following]
        moves.append(row)
    return Automata(classes, np.array(moves), np.array([state.overrun for state in states], np.int8))


def _classes_of(sets: Sequence[Ranges]) -> tuple[np.ndarray, np.ndarray]:
    """The class of each code point, and for each set which classes are in it."""
    distinct = {ranges: number for number, ranges in enumerate(dict.fromkeys([((0, _EDGE),), *sets]))}
    bounds = np.unique([0, _EDGE + 1, *(bound for ranges in distinct for span in ranges for bound in span)])
    members = np.zeros((len(distinct), len(bounds) - 1), np.bool_)
    for ranges, number in distinct.items():
        for start, end in np.searchsorted(bounds, ranges).tolist():
            members[number, start:end] = True
    # The edge alone is not in the first set, so it sorts first.
    _, firsts, classes = np.unique(np.packbits(members, axis=0), axis=1, return_index=True, return_inverse=True)
    by_code = np.repeat(classes.ravel().astype(np.uint16), np.diff(bounds))
    return by_code, members[:, firsts][[distinct[ranges] for ranges in sets]]


def _settled(longest: bool, paths: list[_Path]) -> _State:
    """A path that has matched for certain ends all that are less preferred."""
    paths = sorted(set(paths)) if longest else list(dict.fromkeys(paths))
    for place, path in enumerate(paths):
        if path.is_matched and not path.looks:
            return _State(longest and place > 0, tuple(paths[:place]), path.overrun)
    return _State(longest and bool(paths), tuple(paths), -1)


class _Graph:
    """The nodes of patterns. Each part is added in front of the node that follows it."""

    def __init__(self) -> None:
        self.nodes = [_Node()]

    def add_pattern(self, pattern: Pattern) -> int:
        parts = list(_parser.parse(pattern.text))
        if not pattern.sees_previous:
            return self._add_all(parts, _MATCHED, pattern.backward)
        starts = []
        for alternative in map(list, parts[0][1][1] if parts[0][0] is _parser.BRANCH and len(parts) == 1 else [parts]):
            kind, value = alternative[0]
            if kind is _parser.ASSERT and value[0] < 0 and value[1].getwidth() == (1, 1):
                starts.append(self._add_all([*value[1], *alternative[1:]], _MATCHED, False))
            else:
                starts.append(self._new(_Node([self._add_all(alternative, _MATCHED, False)], ((0, _EDGE + 1),))))
        return self._new(_Node(starts))

    def paths_from(self, node: int, looks: frozenset[Look]) -> Iterator[_Path]:
        """To each node that reads a character or has matched, the preferred one first."""
        at = self.nodes[node]
        if at.ranges or node == _MATCHED:
            yield _Path(node == _MATCHED, 0, node, looks)
        else:
            for following in at.following:
                yield from self.paths_from(following, looks | {at.look} if at.look else looks)

    def advance(self, path: _Path, reading: set[int]) -> Iterator[_Path]:
        """What becomes of a path with a character that the nodes of `reading` accept."""
        looks = set()
        for wanted, nodes in path.looks:
            reached = self._reached([self.nodes[node].following[0] for node in nodes & reading])
            if reached and _MATCHED not in reached:
                looks.add((wanted, reached))
            elif bool(reached) != wanted:
                return
        if path.is_matched:
            yield path._replace(overrun=path.overrun + 1, looks=frozenset(looks))
        elif path.node in reading:
            yield from self.paths_from(self.nodes[path.node].following[0], frozenset(looks))

    def _reached(self, starts: list[int]) -> frozenset[int]:
        return frozenset(path.node for start in starts for path in self.paths_from(start, frozenset()))

    def _new(self, node: _Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _add_all(self, parts: Any, following: int, backward: bool) -> int:
        for kind, value in parts if backward else reversed(list(parts)):
            following = self._add(kind, value, following, backward)
        return following

    def _add(self, kind: Any, value: Any, following: int, backward: bool) -> int:
        if kind is _parser.BRANCH:
            return self._new(_Node([self._add_all(alternative, following, backward) for alternative in value[1]]))
        if kind is _parser.MAX_REPEAT:
            return self._add_repeat(value, following, backward)
        if kind in (_parser.ASSERT, _parser.ASSERT_NOT) and (value[0] < 0) == backward:
            inside = self._reached([self._add_all(value[1], _MATCHED, backward)])
            return self._new(_Node([following], look=(kind is _parser.ASSERT, inside)))
        if kind is _parser.AT and value in (_parser.AT_BEGINNING, _parser.AT_END):
            is_given = (value is _parser.AT_END) == backward
            return following if is_given else self._new(_Node([following], ((_EDGE, _EDGE + 1),)))
        return self._new(_Node([following], _ranges(kind, value)))

    def _add_repeat(self, repeat: tuple[int, int, Any], following: int, backward: bool) -> int:
        least, most, parts = repeat
        if most == _parser.MAXREPEAT:
            start = self._new(_Node())
            self.nodes[start].following = [self._add_all(parts, start, backward), following]
        else:
            start = following
            for _ in range(most - least):
                start = self._new(_Node([self._add_all(parts, start, backward), following]))
        return self._add_all(list(parts) * least, start, backward)


def _ranges(kind: Any, value: Any) -> Ranges:
    if kind is _parser.LITERAL:
        return ((value, value + 1),)
    if kind is _parser.RANGE:
        return ((value[0], value[1] + 1),)
    if kind is _parser.IN:
        return tuple(span for part in value for span in _ranges(*part))
    if kind is _parser.CATEGORY and value in _CATEGORIES:
        return ranges_of(_CATEGORIES[value])
    raise NotImplementedError(f"{kind} in a pattern")
