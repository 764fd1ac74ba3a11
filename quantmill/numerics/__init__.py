"""Number formats, and the arithmetic of quantization."""

from quantmill.numerics.fake_quantize import (
    along,
    fake_quantize,
    fused_fake_quantize,
    pact_fake_quantize,
    quantize,
    recomputing_in_backward,
    sharded,
)
from quantmill.numerics.pairs import SAFE_PAIR_SUM, PairLimit
from quantmill.numerics.policy import NumberFormat, Policy, Rounding
from quantmill.numerics.scales import extremes, scale_from_range, valid_scale

__all__ = [
    "SAFE_PAIR_SUM",
    "NumberFormat",
    "PairLimit",
    "Policy",
    "Rounding",
    "along",
    "extremes",
    "fake_quantize",
    "fused_fake_quantize",
    "pact_fake_quantize",
    "quantize",
    "recomputing_in_backward",
    "scale_from_range",
    "sharded",
    "valid_scale",
]
