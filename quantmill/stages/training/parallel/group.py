"""The collectives of one training. It is no default process group, which belongs to the user's program."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from quantmill.errors import LostRankError
from quantmill.stages.training.losses import Shard

# A lost rank closes its connections, which is noticed at once. This only has to outlast rank 0's other work.
PATIENCE = timedelta(days=7)


class Group:
    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self._device = rank, size, device
        with _noticing_loss():
            self._host: Any = dist.ProcessGroupGloo(dist.PrefixStore("host", store), rank, size, PATIENCE)
            self._data: Any = self._host
            if device.type == "cuda":
                options = dist.ProcessGroupNCCL.Options()
                self._data = dist.ProcessGroupNCCL(dist.PrefixStore("data", store), rank, size, options)

    @property
    def shard(self) -> Shard:
        return Shard(self.rank, self.size, self.total)

    def send(self, content: bytes, rank: int) -> None:
        with _noticing_loss():
            self._host.send([torch.tensor([len(content)])], rank, 0).wait()
            if content:
                self._host.send([torch.from_numpy(np.frombuffer(content, np.uint8).copy())], rank, 0).wait()

    def receive(self) -> bytes:
        """From rank 0."""
        with _noticing_loss():
            self._host.recv([size := torch.tensor([0])], 0, 0).wait()
            content = torch.empty(int(size), dtype=torch.uint8)
            if len(content):
                self._host.recv([content], 0, 0).wait()
        return content.numpy().tobytes()

    def total(self, tensor: torch.Tensor) -> torch.Tensor:
        summed = tensor.detach().to(self._device, copy=True)
        with _noticing_loss():
            self._data.allreduce([summed]).wait()
        return summed

    def totals(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Sum float tensors in one collective."""
        return _split(self.total(torch.cat([tensor.flatten().float() for tensor in tensors])), tensors)

    @torch.no_grad()
    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Overwrite them with those of rank 0, in one collective for each type."""
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            flat = torch.cat([tensor.flatten().to(self._device) for tensor in alike])
            with _noticing_loss():
                self._data.broadcast(flat, 0).wait()
            for tensor, part in zip(alike, _split(flat, alike), strict=True) if self.rank else ():
                tensor.copy_(part)

    def abort(self) -> None:
        """NCCL does not notice a lost rank by itself."""
        if self._data is not self._host:
            self._data.abort()

    def close(self) -> None:
        """Dropping the last reference closes the connections, and so releases the ranks that wait."""
        self._host = self._data = None


def post(store: dist.Store, key: str, content: Any) -> None:
    store.set(key, json.dumps(content))


def _split(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, like, strict=True)]


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise LostRankError("A training process was lost. Check its host's log and free memory.") from error
