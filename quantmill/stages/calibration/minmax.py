"""`calibration=minmax`: the whole observed range."""

from quantmill.numerics import Policy
from quantmill.settings.methods import OBSERVERS
from quantmill.stages.calibration.histogram import Histogram, Range


@OBSERVERS.register("minmax", order=10, extremes_only=True)
def minmax(histogram: Histogram, policy: Policy) -> Range:
    return histogram.low, histogram.high
