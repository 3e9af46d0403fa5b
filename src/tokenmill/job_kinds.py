"""The kinds of job: what each command, function and flow does, and so which settings have an effect on it."""

from dataclasses import dataclass, replace
from typing import Literal

from tokenmill.job import Job, Source
from tokenmill.setting_types import Marks
from tokenmill.settings import names_function


@dataclass(frozen=True)
class JobKind:
    name: str
    learns: Literal["train", "extend", "prune"] | None = None  # how it makes a tokenizer
    tokenizes: bool = False
    writes_shards: bool = False
    adapts: bool = False  # it uses or extends a tokenizer that it is given, and otherwise trains one

    @property
    def needs_tokenizer(self) -> bool:
        return self.learns != "train" and bool(self.learns or self.tokenizes)

    def uses(self, marks: Marks) -> bool:
        """Whether a setting with these marks can have an effect."""
        return (
            self.adapts or not marks.only or self.learns in marks.only or (self.tokenizes and "tokenize" in marks.only)
        )

    def for_job(self, job: Job, has_tokenizer: bool) -> "JobKind":
        if not self.adapts:
            return self
        return replace(self, adapts=False, learns="extend" if job.new_tokens else None if has_tokenizer else "train")


KINDS = {
    kind.name: kind
    for kind in (
        JobKind("run", "train", tokenizes=True, adapts=True),
        JobKind("select", writes_shards=True),
        JobKind("train", "train"),
        JobKind("extend", "extend"),
        JobKind("prune", "prune"),
        JobKind("tokenize", tokenizes=True),
        JobKind("compare"),
    )
}


def idle_settings(kind: JobKind, job: Job, settings: Job | Source) -> dict[str, str]:
    """What the job, or one of its sources, sets to no effect, each with the reason."""
    idle = {}
    sources = [source for source in job.sources if isinstance(source, Source)]
    if settings is job and sources and len(sources) == len(job.sources):
        overridden = set.intersection(*(source.own_settings for source in sources))
        idle = dict.fromkeys(overridden, "because every source has its own")
    users: list[Job | Source] = [job, *sources]
    draws = any(user.validation or (user.sample < 1 and kind.learns) for user in users)
    if job.superwords and kind.learns == "train":
        idle.pop("seed", None)  # their sample is drawn with the job's seed, whatever the sources have
    elif not draws:
        idle["seed"] = "without validation, sample or superwords: rows keep their order, and the loader shuffles"
    if not any(user.transform or names_function(user.score) for user in users):
        idle["code_version"] = "without a transform or a scoring function"
    call = "a run that is given its tokenizer" if KINDS[kind.name].adapts else kind.name
    idle |= dict.fromkeys(settings.marked(lambda marks: not kind.uses(marks)), f"on {call}")
    return {name: idle[name] for name in settings.changed() if name in idle}
