"""A loader's position, and its stored form: plain values only, for JSON and `torch.load(weights_only=True)`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenmill.errors import TokenmillError
from tokenmill.tokens.dataset.mixing import Mix, Phase, SourceShare, drawn_tokens
from tokenmill.trainers.loader.epochs import EpochSegment, Segments

StoredState = dict[str, Any]  # as PyTorch's `state_dict` has it

STATE_FORMAT = 2  # 2 added phases and changes of the mix. The order that some settings give never changes


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    step: int = 0  # batches handed out, in this epoch or since the last of `segments`
    finished: bool = False
    world_size: int = 1
    segments: Segments = ()

    @property
    def steps_in_all(self) -> int:
        return self.step + sum(segment.steps for segment in self.segments)


class MixChange(NamedTuple):
    """Where a run left one mix, and where it took up the next."""

    mix: Mix | None  # the one that it left
    left_at: Position
    epoch: int
    step: int
    done: float  # the share of the new mix's epoch that counts as over


class State(NamedTuple):
    position: Position
    mix: Mix | None
    changes: tuple[MixChange, ...]
    settings: Mapping[str, Any]  # all else that gives the position its meaning


def stored_state(state: State) -> StoredState:
    changes = [
        change._asdict() | {"mix": _stored_mix(change.mix), "left_at": _stored_position(change.left_at)}
        for change in state.changes
    ]
    settings = {**_stored_mix(state.mix), **state.settings}
    return {
        "format_version": STATE_FORMAT,
        **_stored_position(state.position),
        "settings": settings,
        "changes": changes,
    }


def restored_state(stored: Mapping[str, Any], names: list[str]) -> State:
    """`names` are those of the dataset's sources."""
    try:
        if stored["format_version"] > STATE_FORMAT:
            raise TokenmillError("Cannot resume: a later tokenmill saved this loader state. Upgrade to load it.")
        changes = tuple(
            MixChange(**change | {"mix": _restored_mix(change["mix"], names), "left_at": _position(change["left_at"])})
            for change in stored.get("changes", ())
        )
        return State(_position(stored), _restored_mix(stored["settings"], names), changes, stored["settings"])
    except (KeyError, TypeError, IndexError):
        raise TokenmillError("Cannot resume: this is not what a tokenmill loader's state_dict() returns.") from None


def check_settings(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if saved.get(name) != value:
            raise TokenmillError(
                f"Cannot resume: the loader's {name} was {saved.get(name)} when its state was saved, and is {value} "
                f"now, so rows would be skipped or repeated. Use the same {name}, or load the model's weights alone."
            )


def settled(mix: Mix, parts: Sequence[Sequence[SourceShare]]) -> Mix:
    """With the shares and the tokens that its defaults stand for."""
    return Mix(mix.names, [Phase([part.share for part in own], round(drawn_tokens(own))) for own in parts], mix.strict)


def same_mix(one: Mix | None, other: Mix | None) -> bool:
    """Of two that are `settled`. Format 1 stored the shares rounded."""

    def facts(mix: Mix) -> object:
        return mix.strict, [([round(share, 12) for share in shares or ()], tokens) for shares, tokens in mix.phases]

    return (one and facts(one)) == (other and facts(other))


def _stored_position(position: Position) -> StoredState:
    values = {name: value for name, value in vars(position).items() if name != "segments"}
    return values | {"legs": [list(segment) for segment in position.segments]}


def _position(stored: Mapping[str, Any]) -> Position:
    segments = tuple(EpochSegment(*segment) for segment in stored["legs"])
    return Position(stored["epoch"], stored["step"], stored["finished"], stored["world_size"], segments)


def _stored_mix(mix: Mix | None) -> StoredState:
    if mix is None:
        return {}
    phases = [
        {
            "mix": {name: share for name, share in zip(mix.names, shares or (), strict=True) if share},
            "epoch_tokens": tokens,
        }
        for shares, tokens in mix.phases
    ]
    return {"phases": phases} if mix.strict else phases[0]


def _restored_mix(stored: Mapping[str, Any], names: list[str]) -> Mix | None:
    """A dataset without sources is named by its path, which may have changed."""
    phases = [
        Phase([phase["mix"].get(name, 0.0) for name in names] if len(names) > 1 else [1.0], phase["epoch_tokens"])
        for phase in stored.get("phases", [stored] if "mix" in stored else [])
    ]
    return Mix(names, phases, strict="phases" in stored) if phases else None
