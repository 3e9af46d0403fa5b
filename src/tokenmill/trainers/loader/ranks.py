"""Finding out which of how many processes this is."""

import os
import sys
from typing import Any, NamedTuple

import torch.distributed

from tokenmill.errors import TokenmillError
from tokenmill.trainers.loader.epochs import RankOfWorld
from tokenmill.trainers.loader.options import whole_number


class Sharing(NamedTuple):
    """How many processes share one copy of a model. transformers and accelerate lay their meshes out in this way."""

    neighbours: int = 1  # that follow each other, under tensor and context parallelism
    stages: int = 1  # of a pipeline, each with one run of the processes


def sharing_of(model: Any, tensor_parallel: int = 1, parallelism: Any = None) -> Sharing:
    """`parallelism` is accelerate's ParallelismConfig."""
    config = getattr(getattr(model, "config", None), "distributed_config", None)
    tensor = max(tensor_parallel, getattr(config, "tp_size", None) or 1)
    return Sharing(neighbours_of(parallelism, tensor), getattr(config, "pp_size", None) or 1)


def neighbours_of(parallelism: Any, tensor_parallel: int = 1) -> int:
    """Ranks under DeepSpeed's sequence parallelism do not count: each loads its own batch, and they exchange them."""
    return max(tensor_parallel, getattr(parallelism, "tp_size", 1)) * getattr(parallelism, "cp_size", 1)


def given_place(rank: int | None, world_size: int | None) -> RankOfWorld | None:
    if rank is None and world_size in (None, 1):
        return RankOfWorld(0, 1) if world_size else None
    if rank is None or world_size is None:
        raise TokenmillError("Give both rank and world_size, or neither to have them found.")
    place = RankOfWorld(whole_number("rank", rank, least=0), whole_number("world_size", world_size, least=1))
    if place.rank >= place.world_size:
        raise TokenmillError(f"rank cannot be {rank} with world_size={world_size}. Ranks count from 0.")
    return place


def data_parallel_place(sharing: Sharing) -> RankOfWorld | None:
    """Processes that hold parts of one copy of the model count as one rank."""
    if (place := _launched_place()) is None:
        return None
    neighbours = max(sharing.neighbours, _accelerate_neighbours())
    world_size = max(place.world_size // (neighbours * sharing.stages), 1)
    return RankOfWorld(place.rank // neighbours % world_size, world_size)


def _accelerate_neighbours() -> int:
    module = sys.modules.get("accelerate")
    if module is None or not module.state.is_initialized():
        return 1
    return neighbours_of(getattr(module.state.AcceleratorState(), "parallelism_config", None))


def _launched_place() -> RankOfWorld | None:
    """From the process group or, until there is one, from the variables that torchrun sets."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return RankOfWorld(torch.distributed.get_rank(), torch.distributed.get_world_size())
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return given_place(int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else None
