"""Which examples tokenizing will drop. They are found before the copies, so that none stands for a good one."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from tokenmill.core.workspace.keys import make_key
from tokenmill.core.workspace.steps import check_stop
from tokenmill.corpus.examples.canonical import parse_example
from tokenmill.corpus.examples.values import BadExample, LeftOut
from tokenmill.job import Job, Source
from tokenmill.tokenizer.base import Base
from tokenmill.tokens.encoding.markers import plan_layout
from tokenmill.tokens.fine_tuning.example_layout import ExamplePlan, plan_examples
from tokenmill.tokens.fine_tuning.kinds import kind_of
from tokenmill.tokens.fine_tuning.rendering import RowReader


@dataclass(frozen=True)
class TemplateScreen:
    base: Base
    plan: ExamplePlan
    has_labels: bool
    renders: bool  # only if bad rows are skipped: otherwise one that the template refuses ends the run

    @property
    def key(self) -> str:
        return make_key(self.base.key, self.plan.key, self.has_labels, self.renders)

    def __call__(self, examples: pa.Array, split: str) -> np.ndarray:
        """For each, whether it is of no use."""
        unusable = np.zeros(len(examples), np.bool_)
        for position, text in enumerate(examples.cast(pa.binary()).to_pylist()):
            check_stop()
            example = parse_example(text)
            unusable[position] = self.has_labels and split == "train" and "label" not in example
            try:
                if self.renders:
                    self._read(example, "", Counter())
                else:
                    self._read.check_without_template(example)
            except (BadExample, LeftOut):
                unusable[position] = True
        return unusable

    @cached_property
    def _read(self) -> RowReader:
        return RowReader(self.base, self.plan)


def screen_for(job: Job, base: Base | None, source: Source) -> TemplateScreen | None:
    """`base` is None if the job does not tokenize."""
    if base is None or (kind := kind_of(source)) == "documents":
        return None
    layout, info = plan_layout(base, job)
    plan = plan_examples(kind, base, layout, job, info.eos_id)
    return TemplateScreen(base, plan, bool(source.label), source.on_error == "skip")
