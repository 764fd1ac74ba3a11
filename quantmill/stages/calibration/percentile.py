"""`calibration=percentile`: clips the same share of the values at each end."""

import torch

from quantmill.numerics import Policy
from quantmill.settings.methods import OBSERVERS, CalibrationSettings
from quantmill.stages.calibration.histogram import Histogram, Range


@OBSERVERS.register("percentile", order=20)
def percentile_range(histogram: Histogram, policy: Policy, percentile: float = CalibrationSettings.percentile) -> Range:
    low, high = histogram.quantiles(1 - percentile / 100, percentile / 100)
    # A sparse tensor can be zero at both ranks, and a range of nothing would erase it.
    is_empty = max(-low, high) < torch.finfo(torch.float32).tiny
    return (histogram.low, histogram.high) if is_empty else (low, high)
