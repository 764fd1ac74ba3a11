"""ONNX's operators in torch. Importing a family's file registers its ops."""

from quantmill.ops import (  # noqa: F401
    activations,
    attention,
    casts,
    control_flow,
    creation,
    elementwise,
    indexing,
    layers,
    layout,
    normalization,
    pooling,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    signal,
)
from quantmill.ops.conversion import to_numpy, to_torch
from quantmill.ops.kernels import Kernel, is_native, kernel_for
from quantmill.ops.operands import is_passive, roles_of, weight_axis
from quantmill.ops.ort_fallback import outer_values
from quantmill.ops.registry import Role

__all__ = [
    "Kernel",
    "Role",
    "is_native",
    "is_passive",
    "kernel_for",
    "outer_values",
    "roles_of",
    "to_numpy",
    "to_torch",
    "weight_axis",
]
