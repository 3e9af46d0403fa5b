"""All that the ids of examples depend on, settled before the first shard."""

import re
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from tokenmill.encoding.examples.labels import Labels
from tokenmill.encoding.examples.settings import Kind
from tokenmill.encoding.markers import Layout, ids_by_token
from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.splitting.reference import build
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.chat.template import ChatTemplate, TemplateSource, template_source
from tokenmill.workspace.keys import make_key

EXAMPLES_VERSION = 1  # raise it when anything in this package, or in tokenizer/chat, changes a result
FIRST_TEXT, SECOND_TEXT = 2**32 - 1, 2**32 - 2  # they stand for the texts, in a trial of the post-processor

_LANGUAGE_TOKEN = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]+|__[a-z]{2,3}__")


class Place(NamedTuple):
    """One place of what the post-processor makes: a marker's id or a text, and its token type."""

    id: int
    type: int


@dataclass(frozen=True)
class ExamplePlan:
    kind: Kind
    layout: Layout
    places: tuple[Place, ...]
    has_token_types: bool
    eos: int | None  # if each example is to end with it
    loss: str
    template: TemplateSource | None
    template_key: str
    always_chats: bool  # a prompt and a completion go through the template even if they are plain texts
    labels: Labels | None = None

    @property
    def key(self) -> str:
        labels = self.labels and astuple(self.labels)
        settings = (self.kind, self.places, self.has_token_types, self.eos, self.loss, self.always_chats)
        return make_key(EXAMPLES_VERSION, astuple(self.layout), settings, self.template_key, labels)

    @property
    def has_loss(self) -> bool:
        """Whether the dataset gets the column `labels`."""
        return self.kind in ("chat", "completion", "target")

    @property
    def outer_markers(self) -> tuple[list[int], list[int]]:
        """The ids that every example starts with, and ends with, unless it is a chat."""
        ids = [place.id for place in self.places]
        texts = [at for at, number in enumerate(ids) if number in (FIRST_TEXT, SECOND_TEXT)]
        suffix = ids[texts[-1] + 1 :]
        return ids[: texts[0]], suffix if self.eos is None or suffix[-1:] == [self.eos] else [*suffix, self.eos]

    @property
    def bare_layout(self) -> Layout:
        """For encoding a text without any marker."""
        return replace(self.layout, add_special_tokens=False, prefix=(), suffix=(), repeats_text=False, added_eos=None)


def plan_examples(kind: Kind, base: Base, layout: Layout, job: Job, eos_id: int | None) -> ExamplePlan:
    template, template_key = None, ""
    if kind == "chat" or job.chat_template:
        template, template_key = _tried_template(base, job)
    elif kind == "completion":  # it is needed only if the prompts turn out to be messages
        with suppress(TokenmillError):
            template, template_key = _tried_template(base, job)
    places = _places(base, job.add_special_tokens, kind == "pair")
    if kind == "target":
        _check_target_markers(base, places)
    # As the tokenizer's own call does. GPT-2 would add token types to its embeddings, and DistilBERT refuses them.
    has_token_types = kind == "pair" and "token_type_ids" in base.config.get("model_input_names", ())
    eos = eos_id if job.add_eos else None
    return ExamplePlan(
        kind, layout, places, has_token_types, eos, job.loss, template, template_key, bool(job.chat_template)
    )


def _tried_template(base: Base, job: Job) -> tuple[TemplateSource, str]:
    source = template_source(base, job.chat_template)
    return source, make_key(dict(source.sources), ChatTemplate(source, job.loss).trial_text)


def _places(base: Base, add_special_tokens: bool, is_pair: bool) -> tuple[Place, ...]:
    model = {"type": "WordLevel", "vocab": {"first": FIRST_TEXT, "second": SECOND_TEXT}, "unk_token": "first"}
    trial = build({"post_processor": base.spec["post_processor"]}, model)
    encoding = trial.encode("first", "second" if is_pair else None, add_special_tokens=add_special_tokens)
    return tuple(map(Place, encoding.ids, encoding.type_ids))


def _check_target_markers(base: Base, places: tuple[Place, ...]) -> None:
    markers = {place.id for place in places}
    for token, number in ids_by_token(base).items():
        if number in markers and _LANGUAGE_TOKEN.fullmatch(token):
            raise TokenmillError(
                f"{base.name} marks each text with its language ({token}), and a target needs another one. "
                "Pass --no-add-special-tokens, and put the markers into the texts with --query."
            )
