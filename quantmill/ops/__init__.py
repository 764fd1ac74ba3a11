"""ONNX ops as torch functions. Every file here is imported, which registers its ops."""

import importlib
import pkgutil

from quantmill.ops.conversion import to_numpy, to_torch
from quantmill.ops.kernels import Kernel, is_native, kernel_for
from quantmill.ops.operands import is_passive, roles_of, weight_axis
from quantmill.ops.ort_fallback import outer_values
from quantmill.ops.registry import Role, plugin_digests, register_op

__all__ = [
    "Kernel",
    "Role",
    "is_native",
    "is_passive",
    "kernel_for",
    "outer_values",
    "plugin_digests",
    "register_op",
    "roles_of",
    "to_numpy",
    "to_torch",
    "weight_axis",
]

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
