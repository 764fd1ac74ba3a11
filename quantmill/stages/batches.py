"""Batches with a progress bar."""

import math
from collections.abc import Iterator

from quantmill.data import Batch, Samples
from quantmill.progress import track


def tracked_batches(samples: Samples, description: str) -> Iterator[Batch]:
    return track(samples.batches(), description, math.ceil(len(samples) / samples.batch_size))
