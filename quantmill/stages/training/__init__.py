"""Quantization-aware training (QAT). By default it distils the float model, and needs no labels."""

from quantmill.stages.training.budget import fit_to_budget
from quantmill.stages.training.loop import TrainingStep
from quantmill.stages.training.lsq import LSQDelegator
from quantmill.stages.training.pact import PACTFakeQuantize
from quantmill.stages.training.parallel.launch import require_launchable
from quantmill.stages.training.stage import train
from quantmill.stages.training.validation import require_selectable

__all__ = [
    "LSQDelegator",
    "PACTFakeQuantize",
    "TrainingStep",
    "fit_to_budget",
    "require_launchable",
    "require_selectable",
    "train",
]
