"""What the user is told about the examples of a run: all that happened to them without being asked for."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenmill.encoding.examples.plan import FIRST_TEXT, ExamplePlan
from tokenmill.tokenizer.base import Base
from tokenmill.wording import counted

_OTHER_TEMPLATE = "To train on that, pass another template as --chat-template FILE."
_SENTENCES = {
    "tools_left_out": f"The chat template leaves out the tools of {{}}. {_OTHER_TEMPLATE}",
    "tool_calls_left_out": f"The chat template leaves out the tool calls of {{}}. {_OTHER_TEMPLATE}",
    "reasoning_left_out": f"The chat template leaves out the reasoning of {{}}. {_OTHER_TEMPLATE}",
    "think_tags_left_out": f"The chat template cuts the <think> block out of the last turn of {{}}. {_OTHER_TEMPLATE}",
    "arguments_rewritten": "In {}, the arguments of tool calls were turned from JSON text into an object, or back, "
    "since the chat template reads only one of the two.",
    "surrogates": "In {}, halves of surrogate pairs, like \\ud83d alone, were replaced by U+FFFD.",
}


def notices_of(base: Base, plan: ExamplePlan, shard_facts: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for facts in shard_facts:
        counts.update(
            facts["notices"] | {name: facts[name] for name in ("documents", "chats", "special_tokens_in_text")}
        )
    for name, sentence in _SENTENCES.items():
        if counts[name]:
            yield sentence.format(counted(counts[name], "example"))
    has_plain_ends = plan.kind in ("completion", "target") and counts["documents"] > counts["chats"]
    if has_plain_ends and plan.eos is None and plan.places[-1].id == FIRST_TEXT and "eos_token" in base.config:
        yield (
            f"{base.name} puts no token after a {plan.kind}, so a model trained on these will not learn to stop. "
            "Add --add-eos, unless the texts end with one."
        )
    if counts["chats"] and counts["special_tokens_in_text"] and base.config.get("sanitize_control_tokens"):
        yield (
            f"{base.name} asks for special tokens in messages to be kept as text, which tokenmill does not do: "
            f"{counts['special_tokens_in_text']:,} became real tokens. Drop those rows with --where."
        )
