"""A chat template is a program from a stranger. These limits end one that would not end, or would fill the memory.

The template's syntax tree gets a meter at every loop, and on every value that it makes. An operation that can make much
of little, like `"x" * 10**12`, is charged before it runs. The limits grow with the chat, so no real one meets them.
"""

import re
import time
from collections.abc import Iterable, Iterator, Sized
from contextvars import ContextVar
from typing import Any

from jinja2 import nodes, pass_context
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from tokenmill.core.workspace.steps import check_stop
from tokenmill.units import MB

_CHARACTERS = 16 * MB  # that one rendering may make in all; each may take four bytes
_SECONDS = 2.0  # of the thread's own CPU time
_STEP = 1000  # what a turn of a loop, or a call, counts towards the next look at the clock
_BETWEEN_LOOKS = 500 * _STEP
_SHORT_LOOP = 64
_LARGEST_NUMBER_BITS = 4096
# Filters and methods whose result grows with a number among their arguments, or with the product of two sizes.
_PADS = frozenset({"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes", "round"})
_REPEATS = frozenset({"replace", "join", "indent", "wordwrap", "expandtabs", "translate", "tojson", "urlize"})
_FORMATS = frozenset({"format", "format_map"})
GROWING = _PADS | _REPEATS | _FORMATS
# Filters whose result does not grow when they are used again and again. It is metered where it is kept or written.
_HARMLESS = frozenset("trim length count default first last safe items list dictsort selectattr rejectattr".split())  # noqa: SIM905
_WIDTH = re.compile(r"%(?:\([^)]*\))?[-+ #0]*[\d.]+|:[^{}]*}")
_WIDTH_IN_ARGUMENT = re.compile(r"%[^a-z%]*\*|:[^{}]*{")


class Runaway(Exception):
    """The message says what the template does."""


class Allowance:
    """Of one rendering."""

    __slots__ = ("_given", "_limits", "room", "steps", "work")

    def __init__(self, given: tuple[Any, ...]) -> None:
        """`given` is all that the template gets, the messages first."""
        self.room, self.work, self.steps = _BETWEEN_LOOKS, 0, 0  # `room` is the work left until the next look
        self._given = given
        self._limits: tuple[float, float] | None = None

    def look(self) -> None:
        check_stop()
        if self._limits is None:
            # Real templates compare each message with all others, and build the text by adding to a copy of it.
            size, count = len(repr(self._given)), len(self._given[0])
            seconds = _SECONDS + (size + count * count) * 1e-5
            self._limits = _CHARACTERS + size * (20 + 2 * count), time.thread_time() + seconds
        self.work, self.room = self.work + _BETWEEN_LOOKS - self.room, _BETWEEN_LOOKS
        if self.work - self.steps * _STEP > self._limits[0]:
            raise Runaway("writes without end")
        if time.thread_time() > self._limits[1]:
            raise Runaway("does not come to an end")


METER: ContextVar[Allowance] = ContextVar("meter")


def charge(characters: int, steps: int = 0) -> None:
    meter = METER.get()
    meter.steps += steps
    meter.room -= characters + steps * _STEP
    if meter.room < 0:
        meter.look()


def joined(pieces: Iterable[str]) -> str:
    pieces = list(pieces)
    charge(sum(map(len, pieces)))
    return "".join(pieces)


def foresee(name: str, subject: Any, arguments: list[Any]) -> None:
    """Charge for the most that a filter, a method or an operator of this name can make."""
    if name == "tojson" and not any(arguments):
        return
    widest = max((abs(each) for each in arguments if isinstance(each, int)), default=0)
    if name in _PADS:
        charge(widest * 8)
    elif name in _FORMATS:
        pattern = str(subject)
        widths = [int(number[:20]) for found in _WIDTH.findall(pattern) for number in re.findall(r"\d+", found)]
        if _WIDTH_IN_ARGUMENT.search(pattern):
            widths += [int(number[:20]) for number in re.findall(r"\d+", repr(arguments))]
        charge((pattern.count("%") + pattern.count("{")) * (max(widths, default=0) + _size(arguments)))
    elif name == "replace" and len(arguments) > 1:
        charge(str(subject).count(str(arguments[0])) * len(str(arguments[1])))
    elif name == "join":
        charge(_size(subject) + len(subject) * len(str(arguments[0])) if arguments else _size(subject))
    else:
        charge(_size(subject) * max(widest, *(len(each) for each in arguments if isinstance(each, Sized)), 1))


def foresee_operator(operator: str, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        bits = left.bit_length() * abs(right) if operator == "**" else left.bit_length() + right.bit_length()
        if bits > _LARGEST_NUMBER_BITS:
            raise Runaway("makes a number without end")
    elif operator == "%" and isinstance(left, str):
        foresee("format", left, [right])
    elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
        charge(max(left * _size(right) if isinstance(left, int) else right * _size(left), 0))


def _size(value: Any) -> int:
    """About how long it is when written out. A list that holds one value twice counts it twice."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(_size(key) + _size(item) + 8 for key, item in value.items())
    return sum(_size(item) + 8 for item in value) if isinstance(value, list | tuple) else 8


# These are filters. Taking the context keeps Jinja from running them while it compiles.


@pass_context
def made(context: Context | None, value: Any) -> Any:
    meter = METER.get()  # as in `charge`, since this is the most frequent call of all
    meter.room -= len(value) if type(value) is str else _size(value)
    if meter.room < 0:
        meter.look()
    return value


@pass_context
def _looped(context: Context, items: Any) -> Any:
    if type(items) is list and len(items) < _SHORT_LOOP:
        charge(0, len(items))
        return items
    return _turn_by_turn(items)


def _turn_by_turn(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        charge(8, 1)
        yield item


@pass_context
def _foreseen(context: Context, value: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """In place of the filter `name`."""
    value = list(value) if name == "join" else value
    foresee(name, value, [*args, *kwargs.values()])
    return context.environment.call_filter(name, value, args, kwargs, context)


@pass_context
def _mapped(context: Context, items: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of `map`, which runs any filter by its name."""
    args = ("foreseen", *args) if args and args[0] in GROWING else args
    return (made(context, item) for item in context.environment.call_filter("map", items, args, kwargs, context))


FILTERS = {"made": made, "looped": _looped, "foreseen": _foreseen, "mapped": _mapped}


class Metering(NodeTransformer):
    """Puts the filters above into a template."""

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(node, nodes.Add) and isinstance(node.left, nodes.Add):
            # A sum of many terms is metered once for every few, since each meter costs time.
            return _through("made", self._term(node, 8))
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("looped", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [each if _is_metered(each) else _through("made", each) for each in node.nodes]
        elif isinstance(node, nodes.Filter) and node.name not in _HARMLESS:
            if node.name in GROWING:
                node.name, node.args = "foreseen", [nodes.Const(node.name), *node.args]
            node.name = "mapped" if node.name == "map" else node.name
            return _through("made", node)
        elif isinstance(node, nodes.Add | nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple):
            return node if _is_free(node) else _through("made", node)
        return node

    def _term(self, node: nodes.Expr, more: int) -> nodes.Expr:
        if not (more and isinstance(node, nodes.Add)):
            return self.visit(node)
        node.left, node.right = self._term(node.left, more - 1), self.visit(node.right)
        return node


def _is_metered(node: nodes.Node) -> bool:
    return isinstance(node, nodes.TemplateData | nodes.Const) or (
        isinstance(node, nodes.Filter) and node.name == "made"
    )


def _is_free(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Add):
        # It counts up, or adds a few items to a list.
        added = node.right.node if isinstance(node.right, nodes.Filter) and node.right.name == "made" else node.right
        return isinstance(added, nodes.List) or (isinstance(added, nodes.Const) and isinstance(added.value, int))
    is_target = isinstance(node, nodes.Tuple) and node.ctx != "load"
    return is_target or all(isinstance(child, nodes.Const) for child in node.iter_child_nodes())


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
