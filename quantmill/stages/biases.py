"""The scales of int32 biases, which follow those of the input and the weight."""

import torch

from quantmill.graph.editor import input_at, is_op
from quantmill.numerics import valid_scale
from quantmill.quantization import Plan

# Half of int32's range: the kernel adds the products to the same accumulator.
_MAX_QUANTIZED_BIAS = 2.0**30


def settle_biases(plan: Plan) -> None:
    """Update each bias after the scale of its layer's input or weight was set or changed."""
    for _, _, config in plan.ports():
        if config.derived_from and config.scale is None:
            config.keep_float("its layer's input has no static scale")
    make_room_for_biases(plan)


def make_room_for_biases(plan: Plan) -> None:
    """Raise each weight scale at which a bias would overflow int32. The bias itself is never clipped."""
    for operation in plan.operations.values():
        # A bias that the file keeps in float counts too, since a runtime quantizes it on loading.
        bias = input_at(operation.node, 2) if is_op(operation.node, "Conv", "ConvTranspose", "Gemm") else None
        if bias is None or not bias.is_initializer() or not operation.reads_integers:
            continue
        activation, weight = (config.dominated_by for config in operation.inputs[:2])
        if activation.scale is None or weight.scale is None or weight.policy.block_size is not None:
            continue
        scale, zero_point = weight.encoding()
        needed = plan.variable(bias).value.abs() / activation.scale / _MAX_QUANTIZED_BIAS
        needed = needed if needed.shape == scale.shape else needed.amax()
        weight.activate(valid_scale(torch.maximum(scale, needed), weight.policy), zero_point)
