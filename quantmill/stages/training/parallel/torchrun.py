"""The command under torchrun: rank 0 runs it, and the other ranks wait for its trainings."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
import torch.distributed as dist

from quantmill.errors import InputError
from quantmill.stages.training.parallel.follower import follow
from quantmill.stages.training.parallel.group import PATIENCE, post

_trainings: Iterator[dist.Store] | None = None  # On rank 0, while it runs the command.


def run_rank(command: Callable[[], int]) -> int:
    """Return the exit code."""
    global _trainings
    store, rank, size = next(dist.rendezvous("env://", timeout=PATIENCE))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives a restart.
    trainings = (dist.PrefixStore(f"quantmill/{attempt}/{number}", store) for number in itertools.count())
    if rank == 0:
        _trainings = trainings
        try:
            return command()
        finally:
            post(next(trainings), "device", None)
            _trainings = None
    with suppress(dist.DistError):  # The store may end with rank 0.
        while kind := json.loads((training := next(trainings)).get("device")):
            follow(training, rank, size, torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if kind == "cuda" else kind))
    return 0


def next_training(device: torch.device) -> dist.Store | None:
    """Call the other ranks to a training, if torchrun has started any."""
    if _trainings is None:
        return None
    post(store := next(_trainings), "device", device.type)
    return store


def require_size(processes: int) -> None:
    size = int(os.environ.get("WORLD_SIZE", 1)) if dist.is_torchelastic_launched() else 1
    if _trainings is not None and processes != size:
        raise InputError(f"torchrun has started {size} processes. Set train.processes={size}.")
    if _trainings is None and min(size, processes) > 1:
        raise InputError(
            "Each rank of torchrun would start train.processes of its own. Use torchrun -m quantmill, or give "
            "plan.to_module() to DistributedDataParallel."
        )
