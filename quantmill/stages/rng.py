"""Torch's random generators, for one device only. Its defaults reach every GPU, and so start CUDA at device=cpu."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from quantmill.executor.float32 import full_float32


def forked_rng(device: torch.device) -> AbstractContextManager[object]:
    """Leave the caller's generators, of the host and of `device`, as they were."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


def seed_rng(device: torch.device, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def seeded_rng(device: torch.device, seed: int) -> Iterator[None]:
    with forked_rng(device):
        seed_rng(device, seed)
        yield


@contextmanager
def repeatable(device: torch.device | str) -> Iterator[None]:
    """Draw the same random numbers every time, with TF32 off. The caller's generators and settings come back after."""
    with seeded_rng(torch.device(device), 0), full_float32():
        yield
