"""Samples from files, memory or the user's loader, split once and batched to fit a model."""

from quantmill.data.dataset import first_inputs, open_data
from quantmill.data.samples import Batch, Samples, first
from quantmill.data.split import Split

__all__ = ["Batch", "Samples", "Split", "first", "first_inputs", "open_data"]
