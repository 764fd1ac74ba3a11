"""The ONNX types that hold each policy's quantized values."""

import numpy as np
import onnx_ir as ir

from quantmill.errors import InputError
from quantmill.numerics import NumberFormat, Policy, Rounding
from quantmill.quantization import Plan, State, TensorQuantizationConfig
from quantmill.settings.export import BLOCKS_OPSET, FLOAT8_OPSET, LOWEST_OPSET

_DEAD_SCALE = 1e-12
_INTEGER_TYPES = {
    True: (ir.DataType.INT4, ir.DataType.INT8, ir.DataType.INT16, ir.DataType.INT32),
    False: (ir.DataType.UINT4, ir.DataType.UINT8, ir.DataType.UINT16),
}


def container(policy: Policy, min_bits: int = 4) -> ir.DataType:
    """Return the narrowest type that fits."""
    if policy.format is NumberFormat.FLOAT8_E4M3:
        return ir.DataType.FLOAT8E4M3FN
    return next(dtype for dtype in _INTEGER_TYPES[policy.signed] if dtype.bitwidth >= max(policy.bits, min_bits))


def opset_for(policy: Policy) -> int:
    if policy.block_size is not None or container(policy).bitwidth in (4, 16):
        return BLOCKS_OPSET
    return LOWEST_OPSET if policy.format is NumberFormat.INTEGER else FLOAT8_OPSET


def fits_float16(scales: np.ndarray) -> bool:
    """Whether each scale is within a hundredth of a float16. A dead channel's may be anything."""
    with np.errstate(over="ignore"):
        return bool(((np.abs(scales.astype(np.float16) - scales) <= scales / 100) | (scales < _DEAD_SCALE)).all())


def require_exportable(plan: Plan) -> None:
    for _, value, config in plan.ports():
        if config.state is State.INITIAL:
            raise InputError(f"{config.id} has no scale. Calibrate the plan, or call the config's activate().")
        if config.rounds and (reason := _why_not_exportable(config, value.is_initializer())):
            raise InputError(f"{config.id} cannot be exported: {reason}. Change its policy.")


def _why_not_exportable(config: TensorQuantizationConfig, is_parameter: bool) -> str | None:
    policy = config.policy
    if policy.axis is not None and not is_parameter:
        return "an activation has one scale"
    if policy.dynamic and not config.may_be_dynamic:
        return "the target has no dynamic kernel for this op"
    if policy.rounding is not Rounding.HALF_EVEN and not is_parameter:
        return "QuantizeLinear only rounds half to even"
    return None
