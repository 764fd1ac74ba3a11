"""Quantization-aware training (QAT) by distillation from the float model, so no labels are needed."""

from quantmill.stages.training.budget import fit_to_budget
from quantmill.stages.training.loop import TrainingStep
from quantmill.stages.training.lsq import LSQDelegator
from quantmill.stages.training.pact import PACTFakeQuantize
from quantmill.stages.training.stage import train

__all__ = ["LSQDelegator", "PACTFakeQuantize", "TrainingStep", "fit_to_budget", "train"]
