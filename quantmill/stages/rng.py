"""Torch's random generators, for one device only. Its defaults reach every GPU, and so start CUDA at device=cpu."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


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
