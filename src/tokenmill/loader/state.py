"""A loader's position, and its stored form."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.loader.epochs import EpochSegment

STATE_FORMAT = 1  # raise it when the same settings give another order


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    step: int = 0  # batches handed out, in this epoch or since the last of `segments`
    finished: bool = False
    world_size: int = 1
    segments: tuple[EpochSegment, ...] = ()


def stored_state(position: Position, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Plain values only, for JSON and `torch.load(weights_only=True)`."""
    values = {name: value for name, value in vars(position).items() if name != "segments"}
    segments = [list(segment) for segment in position.segments]
    return {"format_version": STATE_FORMAT, **values, "legs": segments, "settings": dict(settings)}


def restored_position(state: Mapping[str, Any], settings: Mapping[str, Any]) -> Position:
    """The position in `state`, if it means the same rows to a loader with `settings`."""
    try:
        if state["format_version"] != STATE_FORMAT:
            raise TokenmillError("Cannot resume: another version of tokenmill saved this loader state. Use that one.")
        segments = tuple(EpochSegment(*segment) for segment in state["legs"])
        position = Position(state["epoch"], state["step"], state["finished"], state["world_size"], segments)
        check_settings(state["settings"], settings)
    except (KeyError, TypeError, IndexError):
        raise TokenmillError("Cannot resume: this is not what a tokenmill loader's state_dict() returns.") from None
    return position


def check_settings(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """Only a loader that draws by a mix has the settings `mix` and `epoch_tokens`."""
    unmixed = {"mix": None, "epoch_tokens": None}
    saved = {**unmixed, **saved}
    for name, value in {**unmixed, **settings}.items():
        if saved[name] != value:
            raise TokenmillError(
                f"Cannot resume: the loader's {name} was {saved[name]} when its state was saved, and is {value} now, "
                f"so rows would be skipped or repeated. Use the same {name}, or load the model's weights alone."
            )
