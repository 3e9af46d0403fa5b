"""The settings of a loader, checked."""

import copy
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real

from tokenmill.errors import TokenmillError
from tokenmill.tokens.dataset.stored_split import Documents, eos_to_add

OBJECTIVES = ("auto", "causal", "masked", "none")


def whole_number(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or (least is not None and int(value) < least):
        bound = "" if least is None else f" of at least {least}"
        raise TokenmillError(f"{name} cannot be {value!r}. Give a whole number{bound}.")
    return operator.index(value)


@dataclass
class Options:
    """See `data_loader`."""

    batch_size: int | None = None
    max_tokens: int | None = None
    max_length: int | None = None
    truncate: bool = False
    pad_to_multiple_of: int = 1
    pack: bool | str = False
    objective: str = "causal"
    mask_probability: float = 0.15
    add_eos: bool | None = None  # None: if documents are packed. After `for_rows`: whether one is added
    columns: Sequence[str] | None = None
    shuffle: bool = True
    seed: int = 0
    prefetch: int = 0
    held_out: bool = False  # the split is not the one to train on

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_tokens", "max_length", "pad_to_multiple_of"):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name), least=1))
        self.seed, self.prefetch = whole_number("seed", self.seed), whole_number("prefetch", self.prefetch, least=0)
        self._check_objective()
        self._check_sizes()

    @property
    def longest_row(self) -> int | None:
        """The most tokens in a row, such that padding it passes neither `max_length` nor `max_tokens`."""
        limits = [limit for limit in (self.max_length, self.max_tokens) if limit]
        return min(limits) // self.pad_to_multiple_of * self.pad_to_multiple_of if limits else None

    @property
    def same_epochs(self) -> bool:
        """Whether a mix draws the same rows in every epoch, so that scores can be compared."""
        return self.held_out and not self.shuffle

    def for_rows(self, documents: Documents) -> "Options":
        """With the objective that suits this kind of rows. Examples are never split, so they are packed whole."""
        kind, objective = documents.info.kind, self.objective
        if objective == "auto":
            objective = "causal" if kind in ("documents", "chat", "completion") else "none"
        elif kind == "target" and objective == "causal":
            objective = "none"
        if objective == "masked" and kind in ("chat", "completion", "target"):
            raise TokenmillError("These examples have labels, which the masked objective would replace. Leave it out.")
        if kind == "preference" and (self.pack or objective != "none"):
            raise TokenmillError(
                f"{documents.name} holds preference pairs. Each answer needs a row of its own, and the trainer makes "
                "the loss. Leave out pack and objective."
            )
        if self.pack and kind not in ("documents", "chat", "completion") and objective != "causal":
            raise TokenmillError(
                f"{documents.name} cannot be packed: each of its examples has a pair, a target or a label, and needs a "
                "row of its own. Leave pack out; batches grouped by length have little padding."
            )
        max_tokens = self.max_tokens
        if kind == "preference" and max_tokens:
            max_tokens //= 2  # a pair is planned as one row, and fills two
            if max_tokens < (self.max_length or 1):
                raise TokenmillError(f"A pair fills two rows, which do not fit max_tokens={self.max_tokens}. Raise it.")
        pack = "whole" if self.pack and kind != "documents" else self.pack
        return replace(self, objective=objective, pack=pack, max_tokens=max_tokens, add_eos=self._adds_eos(documents))

    def shared_by(self, world_size: int, world_size_now: int) -> "Options":
        """The options with which `world_size` ranks have the global batch that these give `world_size_now`."""
        other = copy.copy(self)
        other.batch_size = self.batch_size and self.batch_size * world_size_now // world_size
        other.max_tokens = self.max_tokens and self.max_tokens * world_size_now // world_size
        return other

    def _adds_eos(self, documents: Documents) -> bool:
        info = documents.info
        by_default = self.pack and info.kind == "documents" and info.eos_id is not None
        adds = bool((by_default if self.add_eos is None else self.add_eos) and eos_to_add(info))
        if adds and info.kind != "documents":
            raise TokenmillError(
                f"{documents.name} holds examples, and the loader cannot tell whether an added EOS is to be learned. "
                "Leave add_eos out, and add the token when you tokenize."
            )
        return adds

    def _check_objective(self) -> None:
        if self.objective not in OBJECTIVES:
            raise TokenmillError(f'There is no objective {self.objective!r}. Choose "causal", "masked" or "none".')
        if not isinstance(self.mask_probability, Real) or not 0 < self.mask_probability <= 1:
            raise TokenmillError(f"mask_probability cannot be {self.mask_probability!r}. Give a share like 0.15.")
        if self.pack not in (False, True, "whole"):
            raise TokenmillError(f'pack cannot be {self.pack!r}. Choose True, or "whole" to split no document.')
        if self.pack and self.objective == "masked":
            raise TokenmillError(
                "pack=True does not go with the masked objective: models like BERT would let the documents in a row "
                "see each other. Leave pack out; batches grouped by length have little padding."
            )
        if self.pack and self.columns:
            raise TokenmillError(
                "A packed row holds several documents, so it can pass no columns on. Remove pack or columns."
            )

    def _check_sizes(self) -> None:
        if (self.batch_size is None) == (self.max_tokens is None):
            raise TokenmillError("Give either batch_size (rows in a batch) or max_tokens (tokens in a batch).")
        for name in ("pack", "truncate"):
            if getattr(self, name) and self.max_length is None:
                raise TokenmillError(f"{name}={getattr(self, name)!r} needs max_length, the most tokens in a row.")
        if self.max_length and self.max_tokens and self.max_length > self.max_tokens:
            raise TokenmillError(
                f"A row of max_length={self.max_length} does not fit a batch of max_tokens={self.max_tokens}. "
                "Lower the first or raise the second."
            )
        if self.max_length and self.max_length % self.pad_to_multiple_of:
            raise TokenmillError(
                f"Padding to a multiple of {self.pad_to_multiple_of} would pass max_length={self.max_length}. "
                "Make max_length such a multiple."
            )
        if self.longest_row == 0:
            raise TokenmillError(f"max_tokens={self.max_tokens} is less than pad_to_multiple_of. Raise it.")
        if self.objective == "causal" and self.longest_row == 1:
            raise TokenmillError("A row of one token has nothing to predict. Raise max_length or max_tokens.")
