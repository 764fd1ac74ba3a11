"""Calibration for post-training quantization (PTQ): one pass collects histograms, from which observers set scales."""

from quantmill.stages.calibration.stage import calibrate, needs_only_extremes
from quantmill.stages.calibration.statistics import Statistics, collect_statistics, observed_tensors

__all__ = ["Statistics", "calibrate", "collect_statistics", "needs_only_extremes", "observed_tensors"]
