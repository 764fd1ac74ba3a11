"""Samples from files, memory or the user's loader, split once and batched to fit a model; and their scores."""

from quantmill.data.batch import Batch
from quantmill.data.bootstrap import score_changes
from quantmill.data.opening import first_inputs, open_data
from quantmill.data.samples import Samples, first
from quantmill.data.scorer import Scorer
from quantmill.data.scoring import make_scorer
from quantmill.data.split import Split

__all__ = ["Batch", "Samples", "Scorer", "Split", "first", "first_inputs", "make_scorer", "open_data", "score_changes"]
