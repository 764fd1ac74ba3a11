"""Delegates that each hold the parameters of many configs in one tensor, so that a step takes few op calls."""

from quantmill.stages.training.flat.adaround import FlatAdaRound
from quantmill.stages.training.flat.biases import FlatBiases
from quantmill.stages.training.flat.rows import row_policy
from quantmill.stages.training.flat.scales import FlatScales
from quantmill.stages.training.flat.weights import FlatWeights

__all__ = ["FlatAdaRound", "FlatBiases", "FlatScales", "FlatWeights", "row_policy"]
