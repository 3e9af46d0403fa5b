"""All that the ids of examples depend on, settled before the first shard."""

import re
from collections import Counter
from dataclasses import astuple, dataclass, replace

from tokenmill.core.workspace.keys import make_key
from tokenmill.corpus.examples.values import BadExample, Chat
from tokenmill.errors import TokenmillError
from tokenmill.job import Job
from tokenmill.tokenizer.base import Base
from tokenmill.tokenizer.chat.template import TRIAL_CHAT, ChatTemplate, TemplateSource, template_source
from tokenmill.tokens.dataset.layout import RowKind
from tokenmill.tokens.encoding.markers import FIRST_TEXT, SECOND_TEXT, IdLayout, Slot, marked_places
from tokenmill.tokens.fine_tuning.labels import Labels

EXAMPLES_VERSION = 3  # raise it when anything in this package, or in tokenizer/chat, changes a result

_LANGUAGE_TOKEN = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]+|__[a-z]{2,3}__")


@dataclass(frozen=True)
class ExamplePlan:
    kind: RowKind
    layout: IdLayout
    places: tuple[Slot, ...]
    has_token_types: bool
    loss: str
    always_chats: bool  # prompts and answers go through the template even if they are plain texts
    eos: int | None
    ends_texts: bool  # whether a text that the model writes gets that EOS
    ends_all: bool  # whether all do, since the user has asked for it
    why_no_texts: str = ""  # if plain completions cannot be used
    template: TemplateSource | None = None
    template_key: str = ""
    why_no_chats: str = ""  # if there is no template
    ends_chats: bool = False  # whether EOS is learned after a chat's last turn
    stop_token: str | None = None  # the token that ends a turn, if it is to take the place of EOS
    labels: Labels | None = None

    @property
    def key(self) -> str:
        labels = self.labels and astuple(self.labels)
        settings = (self.kind, self.places, self.has_token_types, self.loss, self.always_chats)
        endings = (self.eos, self.ends_texts, self.ends_all, self.ends_chats, bool(self.why_no_texts))
        return make_key(EXAMPLES_VERSION, astuple(self.layout), settings, endings, self.template_key, labels)

    @property
    def has_loss(self) -> bool:
        """Whether only some of an example's tokens are learned."""
        return self.kind in ("chat", "completion", "preference", "target")

    @property
    def outer_markers(self) -> tuple[list[int], list[int]]:
        """The ids that every example starts with, and ends with, unless it is a chat."""
        ids = [place.id for place in self.places]
        texts = [at for at, number in enumerate(ids) if number in (FIRST_TEXT, SECOND_TEXT)]
        suffix = ids[texts[-1] + 1 :]
        adds_eos = self.ends_texts if self.kind == "completion" else self.ends_all
        return ids[: texts[0]], [*suffix, self.eos] if adds_eos and self.eos is not None and suffix[-1:] != [
            self.eos
        ] else suffix

    @property
    def bare_layout(self) -> IdLayout:
        """For encoding a text without any marker."""
        return replace(self.layout, add_special_tokens=False, prefix=(), suffix=(), repeats_text=False, added_eos=None)


def plan_examples(kind: RowKind, base: Base, layout: IdLayout, job: Job, eos_id: int | None) -> ExamplePlan:
    places = marked_places(base, job.add_special_tokens, kind == "pair")
    if kind == "target":
        _check_target_markers(base, places)
    # As the tokenizer's own call does. GPT-2 would add token types to its embeddings, and DistilBERT refuses them.
    has_token_types = kind == "pair" and "token_type_ids" in base.config.get("model_input_names", ())
    # What a model writes needs an end. A tokenizer that has no EOS may put a marker there, like BERT's [SEP].
    is_marked = places[-1].id != FIRST_TEXT
    writes = kind in ("chat", "completion", "preference") or (kind == "target" and not is_marked)
    ends_texts = eos_id is not None and (writes if job.add_eos is None else job.add_eos)
    plan = ExamplePlan(
        kind, layout, places, has_token_types, job.loss, bool(job.chat_template), eos_id, ends_texts, bool(job.add_eos)
    )
    if writes and job.add_eos is None and eos_id is None and not is_marked:
        if kind == "target":
            raise TokenmillError(_no_eos(base))
        plan = replace(plan, why_no_texts=_no_eos(base))
    if kind not in ("chat", "completion", "preference"):
        return plan
    try:
        return _with_template(plan, base, job)
    except TokenmillError as error:
        if kind == "chat" or job.chat_template or job.chat_template_kwargs:
            raise
        return replace(plan, why_no_chats=str(error))  # it is needed only if the prompts turn out to be messages


def as_trained(base: Base, plan: ExamplePlan) -> Base:
    """The tokenizer to save beside chats: it writes them as they were learned, and stops where the model does."""
    assert plan.template
    config = base.config | ({"eos_token": plan.stop_token} if plan.stop_token else {})
    if plan.always_chats or plan.template.variables:
        sources = plan.template.with_defaults()
        config["chat_template"] = sources if len(sources) > 1 else sources["default"]
    return replace(base, config=config)


def _with_template(plan: ExamplePlan, base: Base, job: Job) -> ExamplePlan:
    source = template_source(base, job.chat_template, job.chat_template_kwargs)
    template = ChatTemplate(source, "all" if plan.kind == "preference" else job.loss)
    try:
        text, spans = template(Chat(TRIAL_CHAT), Counter())
    except BadExample as error:
        raise TokenmillError(f"{source.name} fails on a trial chat: {error}.") from None
    # The text has the date, if the template writes that.
    plan = replace(plan, template=source, template_key=make_key(dict(source.sources), dict(source.variables), text))
    ending = (text[slice(*spans[-1])] if spans else "").rpartition(TRIAL_CHAT[-1]["content"])[2]
    if job.add_eos or (plan.eos is not None and base.config["eos_token"] in ending):
        return replace(plan, ends_chats=bool(job.add_eos))
    closings = [token for token in base.added_tokens if token.strip() and ending.rstrip().endswith(token)]
    if closings and "eos_token" not in template.reads:  # or the saved tokenizer would write other text
        return replace(plan, stop_token=max(closings, key=len))
    if job.add_eos is None and plan.eos is None:
        raise TokenmillError(_no_eos(base))
    return replace(plan, ends_chats=job.add_eos is None)


def _no_eos(base: Base) -> str:
    return (
        f"{base.name} has no EOS token, so a model would not learn to stop. "
        "Set the tokenizer's eos_token, or pass --no-add-eos if the texts end in a way of their own."
    )


def _check_target_markers(base: Base, places: tuple[Slot, ...]) -> None:
    markers = {place.id for place in places}
    for token, number in base.token_ids().items():
        if number in markers and _LANGUAGE_TOKEN.fullmatch(token):
            raise TokenmillError(
                f"{base.name} marks each text with its language ({token}), and a target needs another one. "
                "Pass --no-add-special-tokens, and put the markers into the texts with --query."
            )
