"""Number formats and the arithmetic of rounding to them."""

from quantmill.numerics.fake_quantize import along, fake_quantize, quantize
from quantmill.numerics.learned_clip import clip_and_round
from quantmill.numerics.pairs import SAFE_PAIR_SUM, PairLimit
from quantmill.numerics.policy import NumberFormat, Policy
from quantmill.numerics.recomputation import recomputing_in_backward
from quantmill.numerics.rounding import Rounding
from quantmill.numerics.scales import extremes, scale_from_range, valid_scale

__all__ = [
    "SAFE_PAIR_SUM",
    "NumberFormat",
    "PairLimit",
    "Policy",
    "Rounding",
    "along",
    "clip_and_round",
    "extremes",
    "fake_quantize",
    "quantize",
    "recomputing_in_backward",
    "scale_from_range",
    "valid_scale",
]
