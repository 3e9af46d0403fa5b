"""Which kind of example a job makes, and which of its settings cannot go together."""

from collections.abc import Sequence

from tokenmill.errors import TokenmillError
from tokenmill.job import Job, Source
from tokenmill.tokens.dataset.layout import PREFERENCE_COLUMNS, RowKind

_KINDS: dict[str, RowKind] = {
    "chat": "chat",
    "completion": "completion",
    "chosen": "preference",
    "pair": "pair",
    "target": "target",
}
_WITH_TURNS = ("chat", "completion", "preference")


def kind_of(source: Source) -> RowKind:
    without_parts: RowKind = "labelled" if source.label else "documents"
    return next((kind for setting, kind in _KINDS.items() if getattr(source, setting)), without_parts)


def check_examples(job: Job, sources: Sequence[Source], trains: bool) -> None:
    """`sources` are the job's, resolved. `trains` says whether the run learns a vocabulary."""
    for source in sources:
        if problem := _problem_of(source, job):
            raise TokenmillError(problem if len(sources) == 1 else f"Source {source.name}: {problem}")
    first = sources[0]
    for other in sources[1:]:
        if {kind_of(first), kind_of(other)} != {"chat", "completion"} and kind_of(other) != kind_of(first):
            raise TokenmillError(
                f"Source {first.name} gives {_rows_of(first)}, but {other.name} gives {_rows_of(other)}. "
                "A dataset holds one kind of row: tokenize them into two folders."
            )
        if bool(other.label) != bool(first.label):
            raise TokenmillError(
                f"Only one of the sources {first.name} and {other.name} has a label. Give one to both."
            )
    kind = kind_of(first)
    for_chats = {"--chat-template": job.chat_template, "--chat-template-kwargs": job.chat_template_kwargs}
    for option, is_given in (for_chats | {"--loss": job.loss != "assistant"}).items():
        if is_given and kind not in _WITH_TURNS:
            raise TokenmillError(f"{option} applies to chats. Name their column with --chat, or remove {option}.")
    if kind == "preference" and job.loss != "assistant":
        raise TokenmillError("--loss has no effect on preference pairs, whose two answers are learned. Remove it.")
    if trains and kind_of(first) != "documents":
        raise TokenmillError(
            f"A tokenizer is trained on plain text, not on {_rows_of(first)}. To use a model's tokenizer, run "
            "`tokenmill tokenize` with --tokenizer MODEL. To train your own first, name only the text, like "
            '`tokenmill train --column "messages[].content"`.'
        )


def _problem_of(source: Source, job: Job) -> str | None:
    kind, given = kind_of(source), [setting for setting in _KINDS if getattr(source, setting)]
    if bool(source.chosen) != bool(source.rejected):
        return "--chosen and --rejected go together. Name both columns."
    if bool(source.prompt) != bool(source.completion) and not source.chosen:
        return "--prompt and --completion go together. Name both columns, or --chosen and --rejected."
    if len(given) > 1:
        return f"--{given[0]} and --{given[1]} make different kinds of example. Remove one of them."
    if source.column and kind in _WITH_TURNS:
        return f"--{given[0]} says what the text is, so --column has no use. Remove one of them."
    if source.tools and kind not in _WITH_TURNS:
        return "--tools applies to chats. Name their column with --chat, or remove --tools."
    if source.prefix and kind not in ("target", "pair", "labelled"):
        return "--prefix goes before the input of an example with --target, --pair or --label. Add one, or remove it."
    if kind == "documents":
        return None
    if source.transform:
        return f"--transform changes a plain document, not {_rows_of(source)}. Change them with --query."
    if job.split_special_tokens and (kind == "chat" or job.chat_template):
        return "--split-special-tokens would turn the chat template's own tokens into text. Remove it."
    made = {"labels": kind in ("chat", "completion", "target"), "token_type_ids": kind == "pair", "label": source.label}
    made["attention_mask"] = kind in ("chat", "completion")
    made |= dict.fromkeys(PREFERENCE_COLUMNS, kind == "preference")
    if name := next((name for name in source.keep if made.get(name)), None):
        return f'The dataset gets a column "{name}" of its own, so it cannot keep yours. Leave it out of --keep.'
    return None


def _rows_of(source: Source) -> str:
    return {
        "documents": "plain documents",
        "chat": "chats",
        "completion": "prompts with completions",
        "preference": "preference pairs",
        "pair": "pairs",
        "target": "texts with targets",
        "labelled": "labelled texts",
    }[kind_of(source)]
