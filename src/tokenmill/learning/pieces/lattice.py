"""Sums and best paths over all the ways to cut a word into pieces."""

import numpy as np

from tokenmill.core.kernels.intrinsics import prefetch
from tokenmill.core.kernels.jit import inlined, kernel
from tokenmill.learning.pieces.matches import STRETCH, UNKNOWN, Matches

# The unknown piece has probability 1 and length 1: every path takes it, so it changes no ratio.
PIECE = np.dtype([("probability", np.float64), ("length", np.int32), ("prefix", np.int32)])
_EDGE = np.dtype([("mass", np.float64), ("piece", np.uint32), ("start", np.uint16), ("end", np.uint16)])
_POINT = np.dtype([("rest", np.float64), ("inverse", np.float64), ("flow", np.float64)])
_TINY, _HUGE = 1e-100, 1e200
_AHEAD = 32


def expected_counts(matches: Matches, pieces: np.ndarray, longest: int) -> np.ndarray:
    """How often each piece is used, when every word is cut at random by the pieces' probabilities.

    No piece has more than `longest` characters.
    """
    expected = np.zeros(len(pieces))
    _expect(matches, pieces, longest, np.empty(STRETCH * longest, _EDGE), np.empty(STRETCH + 1, _POINT), expected)
    return expected


def count_parts(spellings: Matches, pieces: np.ndarray) -> np.ndarray:
    """How many pieces there are in each piece's likeliest cut into others."""
    parts = np.zeros(len(pieces), np.int64)
    rest_scores, rest_parts = np.empty(STRETCH + 1), np.empty(STRETCH + 1, np.int64)
    _count_parts(spellings, pieces, np.log(pieces["probability"]), rest_scores, rest_parts, parts)
    return parts


@kernel
def _expect(
    matches: Matches, pieces: np.ndarray, longest: int, edges: np.ndarray, points: np.ndarray, expected: np.ndarray
) -> None:
    start = 0
    for word in range(len(matches.counts)):
        end = start + matches.lengths[word]
        while start < end:
            length = min(end - start, STRETCH)
            for ahead in range(start + _AHEAD, min(start + _AHEAD + length, len(matches.longest))):
                prefetch(pieces, matches.longest[np.uint64(ahead)])
                prefetch(expected, matches.longest[np.uint64(ahead)])
            edge_count = _weigh_edges(matches.longest[start : start + length], pieces, longest, edges, points)
            points[0].flow = matches.counts[word]
            _send_flow(edges, edge_count, points, expected)
            start += length


@inlined
def _weigh_edges(cells: np.ndarray, pieces: np.ndarray, longest: int, edges: np.ndarray, points: np.ndarray) -> int:
    """From the right: `rest` is the probability of what follows a point, and `mass` the part that takes an edge."""
    edge_count = 0
    points[len(cells)].rest = 1.0
    for start in range(len(cells) - 1, -1, -1):
        piece, rest = cells[np.uint64(start)], 0.0
        while True:
            entry, edge = pieces[np.uint64(piece)], edges[np.uint64(edge_count)]
            end = start + entry.length
            mass = entry.probability * points[np.uint64(end)].rest
            edge.mass, edge.piece, edge.start, edge.end = mass, piece, start, end
            rest += mass
            edge_count += 1
            piece = entry.prefix
            if piece == UNKNOWN:
                break
        point = points[np.uint64(start)]
        point.rest, point.inverse, point.flow = rest, 1.0 / rest, 0.0
        if rest < _TINY:
            _scale_up(points[start : min(start + longest, len(cells) + 1)])
    points[len(cells)].flow = 0.0
    return edge_count


@inlined
def _scale_up(points: np.ndarray) -> None:
    """Only ratios within a piece's reach matter, so a long word need never underflow."""
    for index in range(len(points)):
        points[index].rest = min(points[index].rest / _TINY, _HUGE)


@inlined
def _send_flow(edges: np.ndarray, edge_count: int, points: np.ndarray, expected: np.ndarray) -> None:
    """From the left: what reaches a point divides among its edges by their mass."""
    for index in range(edge_count - 1, -1, -1):
        edge = edges[np.uint64(index)]
        flow = points[edge.start].flow * (edge.mass * points[edge.start].inverse)
        points[edge.end].flow += flow
        expected[edge.piece] += flow


@kernel
def _count_parts(
    spellings: Matches,
    pieces: np.ndarray,
    scores: np.ndarray,
    rest_scores: np.ndarray,
    rest_parts: np.ndarray,
    parts: np.ndarray,
) -> None:
    offset = 0
    for whole in range(len(pieces)):
        length = spellings.lengths[whole]
        rest_scores[length], rest_parts[length] = 0.0, 0
        for start in range(length - 1, -1, -1):
            piece = spellings.longest[offset + start] if start else pieces[whole].prefix
            rest_scores[start], rest_parts[start] = -np.inf, 0
            while piece != UNKNOWN:
                end = start + pieces[piece].length
                if scores[piece] + rest_scores[end] > rest_scores[start]:
                    rest_scores[start], rest_parts[start] = scores[piece] + rest_scores[end], rest_parts[end] + 1
                piece = pieces[piece].prefix
        parts[whole] = rest_parts[0]
        offset += length
