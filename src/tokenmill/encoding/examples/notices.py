"""What the user is told about the examples of a run: what is right, but was not asked for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenmill.tokenizer.base import Base
from tokenmill.wording import counted


def notices_of(given: Base, saved: Base, shard_facts: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if count := sum(facts["notices"].get("earlier_reasoning", 0) for facts in shard_facts):
        yield (
            f"In {counted(count, 'example')}, the chat template leaves out the reasoning of earlier turns, as it does "
            "when the model is used. To learn that reasoning too, give each such turn a row that ends with it."
        )
    if (eos := saved.config.get("eos_token")) != given.config.get("eos_token"):
        yield f"The model learns to end its turn with {eos}, so that is the EOS token of the saved tokenizer."
