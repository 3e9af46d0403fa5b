"""Running a chat template in Jinja's sandbox, with the names and filters that transformers gives it."""

import json
import re
from collections.abc import Callable, Mapping
from copy import copy
from datetime import datetime
from typing import Any, Self

from jinja2 import TemplateError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from tokenmill.corpus.examples.values import BadExample, Message, Tools
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.chat import limits

_EDGE = "generation edge"  # with a space, so that no template has a variable of this name


class Renderer:
    """One compiled template. `names` are the tokenizer's special tokens, like `eos_token`."""

    def __init__(self, title: str, source: str, names: Mapping[str, Any], now: datetime) -> None:
        self.title, self.source = title, source
        self.has_generation_tags = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        sandbox = _Sandbox()
        sandbox.filters |= {"tojson": _to_json, **limits.FILTERS}
        del sandbox.globals["lipsum"]  # random words, of any amount
        sandbox.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda format: now.strftime(format),
            "dict": _DictMaker(),
            "namespace": _PublicNamespace,
        }
        tree = limits.Metering().visit(sandbox.parse(source))
        tree.set_environment(sandbox)
        self.stand_in_tools: Tools = None  # for trials of a template that is only ever given chats with tools
        self.variables: Mapping[str, Any] = {}
        self._template = sandbox.from_string(tree)  # type: ignore[arg-type]
        self._template.globals = {}  # they are among the names. Jinja would go through them for each rendering.
        self.reads = meta.find_undeclared_variables(tree)  # type: ignore[arg-type]
        names, used = {**sandbox.globals, **names, "documents": None}, {node.name for node in tree.find_all(nodes.Name)}
        self._names = {name: value for name, value in names.items() if name in used}

    def given(self, variables: Mapping[str, Any]) -> Self:
        """The same template with other `chat_template_kwargs`."""
        other = copy(self)
        other.variables, other._names = variables, {**self._names, **variables}
        return other

    def __call__(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """With `prompt`, the text ends as it does when the model is asked for the next turn."""
        return "".join(self.pieces(messages, tools, prompt))

    def pieces(self, messages: list[Message], tools: Tools = None, prompt: bool = False, edge: str = "") -> list[str]:
        """The text, as the template writes it out. `edge` goes on both sides of each `{% generation %}` block."""
        template, tools = self._template, tools or self.stand_in_tools
        names = {**self._names, "messages": messages, "tools": tools, "add_generation_prompt": prompt, _EDGE: edge}
        metered = limits.METER.set(limits.Allowance((messages, tools, self.variables)))
        try:
            # `Template.render` copies the globals twice more, which takes as long as a short chat does.
            pieces = list(template.root_render_func(template.new_context(names, shared=True)))
            limits.charge(sum(map(len, pieces)))
        except limits.Runaway as error:
            raise TokenmillError(f"{self.title} {error}. Mend it, or pass another as --chat-template FILE.") from None
        except Exception as error:  # a template is a program, and may raise anything
            raise BadExample(f"the chat template rejects it ({str(error).strip().rstrip('.')})") from None
        finally:
            limits.METER.reset(metered)
        return pieces


class _Sandbox(ImmutableSandboxedEnvironment):
    """Meters what a template does, and remembers the sandbox's answers, which are most of the time of rendering.

    It has no list of its own of what is safe. Jinja is asked about each attribute of each type, once.
    """

    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(limits.joined)  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self._handed_out: dict[type, set[str]] = {kind: set() for kind in (str, dict, LoopContext, _PublicNamespace)}
        self._fields: set[str] = set()  # names for which the sandbox gave a dict's item

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in self._fields:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        handed_out = self._handed_out.get(type(obj))
        if handed_out and attribute in handed_out and (value := getattr(obj, attribute, self)) is not self:
            return value
        value = super().getattr(obj, attribute)
        if handed_out is None:
            return value
        if (plain := getattr(obj, attribute, self)) is self:
            if type(obj) is dict and super().getattr({attribute: self}, attribute) is self:
                self._fields.add(attribute)
        elif type(plain) is type(value) and plain == value:  # it was neither refused nor wrapped
            handed_out.add(attribute)
        return value

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (name := getattr(function, "__name__", None)) in limits.GROWING:
            subject = getattr(getattr(function, "__wrapped__", function), "__self__", "")
            if name == "join" and args:
                args = (list(args[0]),)
                limits.foresee(name, args[0], [subject])
            else:
                limits.foresee(name, subject, [*args, *(kwargs[key] for key in kwargs if not key.startswith("_"))])
        result = super().call(context, function, *args, **kwargs)
        limits.charge(len(result) if type(result) in (str, bytes, list) else 0, 1)
        return result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        limits.foresee_operator(operator, left, right)
        return super().call_binop(context, operator, left, right)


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
        return limits.made(None, dict(*args, **kwargs))

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return limits.made(None, dict.fromkeys(*args))


class _PublicNamespace(Namespace):
    """Its values are plain attributes, which are quick to read. It has no private ones, and writes out none."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold the private name {name!r}")
        vars(self)[name] = value

    def __repr__(self) -> str:
        return "<Namespace>"


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> None:
    raise TemplateError(message)
