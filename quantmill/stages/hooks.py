"""Forward hooks on named tensors of the float model."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from quantmill.data import Batch, Samples, first
from quantmill.executor import TorchExecutor
from quantmill.executor.float32 import full_float32
from quantmill.executor.runner import Compute
from quantmill.graph.nodes import name_of
from quantmill.stages.batches import tracked_batches
from quantmill.stages.rng import seeded_rng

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

    def interceptor(
        batch: Batch, fed: dict[ir.Value, Any], node: ir.Node, inputs: list[Any], compute: Compute
    ) -> Sequence[Any]:
        outputs = compute(inputs)
        seen = dict(zip(node.outputs, outputs, strict=False))
        for value, tensor in zip(node.inputs, inputs, strict=True):
            # An input of the graph or of a subgraph has no producer, so its first consumer reports it.
            if value is not None and value.name in names and value.producer() is None and fed.get(value) is not tensor:
                seen[value] = fed[value] = tensor
        for value, tensor in seen.items():
            if value.name in names and tensor.numel():
                hook(name_of(value), tensor, batch)
        return outputs

    with torch.no_grad(), repeatable(executor.device):
        for batch in tracked_batches(samples, description) if names else ():
            executor.run_through(partial(interceptor, batch, {}), batch.inputs)


@contextmanager
def repeatable(device: torch.device | str) -> Iterator[None]:
    """Draw the same random numbers every time, with TF32 off. The caller's generators and settings come back after."""
    with seeded_rng(torch.device(device), 0), full_float32():
        yield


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
