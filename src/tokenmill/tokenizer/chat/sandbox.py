"""Running a chat template in Jinja's sandbox, with the names and filters that transformers gives it."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from tokenmill.tokenizer.chat.messages import BadExample, Message, Tools

_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_LOOP_FIELDS = frozenset({"first", "last", "index", "index0", "length", "revindex", "revindex0"})
_PLAIN_TEXT_METHODS = frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace", "lower"})
_EDGE = "generation edge"  # with a space, so that no template has a variable of this name
_BUILT_IN_METHOD = type("".strip)


class Renderer:
    """One compiled template. `names` are the tokenizer's special tokens, like `eos_token`."""

    def __init__(self, source: str, names: Mapping[str, Any], now: datetime) -> None:
        self.has_generation_tags = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda format: now.strftime(format),
            "dict": _DictMaker(),
            "namespace": _PublicNamespace,
        }
        self.stand_in_tools: Tools = None  # for trials of a template that is only ever given chats with tools
        self._template = sandbox.from_string(source)
        self._names = {**sandbox.globals, **names, "documents": None}

    def __call__(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """With `prompt`, the text ends as it does when the model is asked for the next turn."""
        return "".join(self.pieces(messages, tools, prompt))

    def pieces(self, messages: list[Message], tools: Tools = None, prompt: bool = False, edge: str = "") -> list[str]:
        """The text, as the template writes it out. `edge` goes on both sides of each `{% generation %}` block."""
        template, tools = self._template, tools or self.stand_in_tools
        names = {**self._names, "messages": messages, "tools": tools, "add_generation_prompt": prompt, _EDGE: edge}
        try:
            # `Template.render` copies the globals twice more, which takes as long as a short chat does.
            return list(template.root_render_func(Context(template.environment, names, None, template.blocks)))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadExample(f"the chat template rejects it ({str(error).strip().rstrip('.')})") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    """Answers at once for what the sandbox always allows. Its general checks are most of the time of rendering."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict:
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if attribute == "get":
                return obj.get
        elif (kind is LoopContext and attribute in _PLAIN_LOOP_FIELDS) or (
            kind is str and attribute in _PLAIN_TEXT_METHODS
        ):
            return getattr(obj, attribute)
        elif kind is _PublicNamespace:
            # A namespace holds only what the template put there, which has been through these checks already.
            values = object.__getattribute__(obj, "_Namespace__attrs")
            if attribute in values:
                return values[attribute]
        return super().getattr(obj, attribute)

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        if type(__obj) is _BUILT_IN_METHOD:
            owner, name = type(__obj.__self__), __obj.__name__  # type: ignore[attr-defined]
            if (owner is str and name in _PLAIN_TEXT_METHODS) or (owner is dict and name == "get"):
                kwargs.pop("_loop_vars", None)
                kwargs.pop("_block_vars", None)
                return __obj(*args, **kwargs)
        return super().call(__context, __obj, *args, **kwargs)


class _GenerationTag(Extension):
    """`{% generation %}` renders its body, between two edges if those are asked for."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body", [nodes.ContextReference()]), [], [], body).set_lineno(line)

    def _body(self, context: Context, caller: Callable[[], str]) -> str:
        return context[_EDGE] + caller() + context[_EDGE]


class _DictMaker:
    """`dict` without the class's own methods, through which a template could change what it is given."""

    def __call__(self, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


class _PublicNamespace(Namespace):
    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private name {name!r}")
        object.__getattribute__(self, "_Namespace__attrs")[name] = value


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> None:
    raise TemplateError(message)
