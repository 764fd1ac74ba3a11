"""Forward hooks on named tensors of the float model."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

import numpy as np
import torch

from quantmill.data import Batch, Samples, first
from quantmill.executor import TorchExecutor
from quantmill.stages.batches import tracked_batches
from quantmill.stages.blocks import walk

_MIN_SAMPLES = 32
_LARGE_SAMPLE = 1 << 16  # Elements.


def run_with_hook(
    executor: TorchExecutor,
    names: Collection[str],
    samples: Samples,
    description: str,
    hook: Callable[[str, torch.Tensor, Batch], None],
) -> None:
    """Call `hook` with each of the named tensors, in each batch and each iteration of a Loop. Nothing is kept."""
    for _ in walk_with_hook(executor, names, samples, description, hook):
        pass


def walk_with_hook(
    executor: TorchExecutor,
    names: Collection[str],
    samples: Samples,
    description: str,
    hook: Callable[[str, torch.Tensor, Batch], None],
    hook_bytes: Mapping[str, int] | None = None,
) -> Iterator[frozenset[str]]:
    """As `run_with_hook`, but yield the names that are done after each block."""

    def unless_empty(name: str, tensor: torch.Tensor, batch: Batch) -> None:
        if tensor.numel():
            hook(name, tensor, batch)

    batches = partial(tracked_batches, samples, description)
    return walk(executor.plan, executor.device, batches, names, unless_empty, hook_bytes=hook_bytes)


def halved_if_large(samples: Samples, count: int) -> int:
    """Return how many samples to read. A photo or a recording tells more than a sentence, and costs far more."""
    batch = next(first(samples, 1).batches())
    size = sum(np.size(array) for array in batch.inputs.values()) / (1 + batch.padding)
    return count // 2 if size >= _LARGE_SAMPLE else count


def enough_for(executor: TorchExecutor, axes: Mapping[str, int], samples: Samples, rows: int) -> Samples:
    """Return the first samples, as many as give most of the tensors that many values in each channel."""
    counts = sorted(count for _, count in rows_in_a_sample(executor, axes, samples))
    few = counts[len(counts) // 4] if counts else 1
    return first(samples, max(_MIN_SAMPLES, math.ceil(rows / few)))


def rows_in_a_sample(executor: TorchExecutor, axes: Mapping[str, int], samples: Samples) -> list[tuple[str, float]]:
    """`axes` gives each tensor's channel axis. A photo is worth hundreds of rows, and a sentence a dozen."""
    counts: list[tuple[str, float]] = []

    def count(name: str, tensor: torch.Tensor, batch: Batch) -> None:
        visible = tensor if axes[name] == 1 else batch.unmasked(tensor)
        copies = 1 + batch.padding  # A fixed batch size is filled with repeats.
        counts.append((name, visible.numel() / visible.shape[axes[name]] / copies))

    run_with_hook(executor, axes.keys(), first(samples, 1), "Measuring sizes", count)
    return counts
