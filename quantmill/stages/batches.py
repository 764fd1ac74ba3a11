"""How the stages read samples: with a progress bar, and in batches whose results fit in memory."""

import math
from collections.abc import Iterator

from quantmill.data import Batch, Samples, first
from quantmill.graph import PreparedModel
from quantmill.progress import track

_MAX_LOGITS = 1 << 23  # In a batch. The allocator reuses blocks up to this size, and maps larger ones anew.


def tracked_batches(samples: Samples, description: str) -> Iterator[Batch]:
    return track(samples.batches(), description, math.ceil(len(samples) / samples.batch_size))


def with_bounded_logits(samples: Samples, model: PreparedModel) -> Samples:
    """A language model's results for a batch can be larger than its weights."""
    shapes = (value.shape for value in model.ir.graph.outputs)
    widths = [shape[2] for shape in shapes if shape is not None and len(shape) == 3 and isinstance(shape[2], int)]
    if not widths or not (batch := next(first(samples, 1).batches())).is_tokens:
        return samples
    tokens = next(iter(batch.inputs.values())).shape[1]
    return samples.with_batch_size(min(samples.batch_size, max(_MAX_LOGITS // max(tokens * max(widths), 1), 1)))
