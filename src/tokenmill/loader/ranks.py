"""Finding out which of how many processes this is."""

import os

import torch.distributed

from tokenmill.errors import TokenmillError
from tokenmill.loader.epochs import RankOfWorld
from tokenmill.loader.options import whole_number


def given_place(rank: int | None, world_size: int | None) -> RankOfWorld | None:
    if rank is None and world_size in (None, 1):
        return RankOfWorld(0, 1) if world_size else None
    if rank is None or world_size is None:
        raise TokenmillError("Give both rank and world_size, or neither to have them found.")
    place = RankOfWorld(whole_number("rank", rank, least=0), whole_number("world_size", world_size, least=1))
    if place.rank >= place.world_size:
        raise TokenmillError(f"rank cannot be {rank} with world_size={world_size}. Ranks count from 0.")
    return place


def launched_place() -> RankOfWorld | None:
    """From the process group or, until there is one, from the variables that torchrun sets."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return RankOfWorld(torch.distributed.get_rank(), torch.distributed.get_world_size())
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return given_place(int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else None
