"""Training: the quantized graph learns to imitate the float one, so no labels are needed."""

from quantmill.stages.training.lsq import LSQDelegator
from quantmill.stages.training.pact import PACTFakeQuantize
from quantmill.stages.training.stage import TrainingStep, train

__all__ = ["LSQDelegator", "PACTFakeQuantize", "TrainingStep", "train"]
