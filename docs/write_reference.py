"""Writes reference.md from the code: `make reference`."""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

import tokenmill
from tokenmill import api
from tokenmill.cli.job_options import GROUPS, own_fields, shown_default
from tokenmill.cli.main import COMMANDS
from tokenmill.job import Job, Source
from tokenmill.job_kinds import KINDS
from tokenmill.settings import ClusterSettings, SourceDefaults

PAGE = Path(__file__).with_name("reference.md")
_FLOWS = [name for name, (module, _) in COMMANDS.items() if module == "stages"]
_INTRODUCTION = """\
# Reference

`make reference` writes this page from the code. A setting has one name everywhere:

```text
tokenmill run corpus/ --vocab-size 16k          an option
tokenmill.run("corpus/", vocab_size="16k")      a keyword
vocab_size: 16k                                 a line of a job file
```

A setting marked * can also be given to a single source. An option or a keyword that has no effect is refused, and so
is an option that is given twice, unless its help says to repeat it. A job file may serve several commands: each takes
its own part of it.
"""


def reference() -> str:
    return "\n".join([_INTRODUCTION, *_settings(), *_functions(), *_commands()])


def _settings() -> Iterator[str]:
    for title, group in GROUPS.items():
        yield f"## Settings: {title}\n\n| setting | default | for | meaning |\n|---|---|---|---|"
        for name, field in own_fields(group).items():
            flows = [flow for flow in _FLOWS if KINDS[flow].uses(Job.marks(name))]
            used = "all" if flows == _FLOWS else ", ".join(flows)
            yield _row(
                f"`{name}`" + " *" * (name in SourceDefaults.model_fields), _default(name, field), used, _meaning(field)
            )
        yield ""
    own = {name: field for name, field in Source.model_fields.items() if name not in SourceDefaults.model_fields}
    for title, fields in (("a source", own), ("the `cluster` section", ClusterSettings.model_fields)):
        yield f"## Settings of {title}\n\n| setting | default | meaning |\n|---|---|---|"
        yield from (_row(f"`{name}`", _default(name, field), _meaning(field)) for name, field in fields.items())
        yield ""


def _default(name: str, field: FieldInfo) -> str:
    return "" if field.is_required() or field.default in (None, [], {}) else f"`{shown_default(name, field.default)}`"


def _meaning(field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return f"{field.description}" + (f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else "")


def _functions() -> Iterator[str]:
    yield "## Functions and classes\n"
    for name in [*tokenmill.__all__, "DataModule", "TrainerMixin"]:
        value = getattr(tokenmill, name)
        has_call = inspect.isfunction(value) or ("__init__" in vars(value) and not issubclass(value, Exception))
        call = _call(value if inspect.isfunction(value) else value.__init__) if has_call else ""
        yield f"### {name}\n\n```text\ntokenmill.{name}{call}\n\n{inspect.getdoc(value)}\n```\n"
    for result in (api.Selected, api.Tokenized):
        fields = ", ".join(f"`{field.name}`" for field in dataclasses.fields(result))
        yield f"### {result.__name__}\n\n{inspect.getdoc(result)} Its fields are {fields}.\n"


def _call(function: Any) -> str:
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    text = str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))
    return re.sub(r"(.{1,90},) (?=.{15,})", r"\1\n    ", text) if len(text) > 100 else text


def _commands() -> Iterator[str]:
    yield "## Commands\n"
    for name, (module, summary) in COMMANDS.items():
        parser = argparse.ArgumentParser(f"tokenmill {name}", add_help=False)
        parser.set_defaults(command=name)
        import_module(f"tokenmill.cli.{module}").add_arguments(parser)
        takes_settings = any(action.dest == "sources" for action in parser._actions)
        own = [action for action in parser._actions if not (takes_settings and action.dest in Job.model_fields)]
        own = [action for action in own if action.help != argparse.SUPPRESS]
        yield (
            f"### tokenmill {name}\n\n{summary[0].upper()}{summary[1:]}."
            + " It takes the settings above." * takes_settings
        )
        yield "\n| argument | meaning |\n|---|---|"
        for action in own:
            yield _row(
                f"`{(action.option_strings or [action.metavar or action.dest])[0]}`", (action.help or "") % vars(action)
            )
        yield ""


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
