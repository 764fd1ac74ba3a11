"""Keeping int32 biases within their type."""

import torch

from quantmill.numerics import valid_scale
from quantmill.quantization import Plan

# Half of int32's range: the kernel adds the products to the same accumulator.
_LARGEST_BIAS_CODE = 2.0**30


def make_room_for_biases(plan: Plan) -> None:
    """Widen each weight scale beside which a bias would overflow. The bias itself is never clipped."""
    for port in plan.ports():
        if not port.config.derived_from:
            continue
        activation, weight = (config.dominated_by for config in port.config.derived_from)
        scale, offset = weight.encoding()
        needed = plan.variable(port.value).value.abs() / activation.encoding()[0] / _LARGEST_BIAS_CODE
        needed = needed.amax() if weight.policy.axis is None else needed
        weight.activate(valid_scale(torch.maximum(scale, needed), weight.policy), offset)
