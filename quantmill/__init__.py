"""Quantize ONNX models, and prove the result in the runtime that will serve it."""

import importlib
from typing import TYPE_CHECKING, Any

from quantmill.errors import InputError

if TYPE_CHECKING:
    from quantmill.api import export, load_plan, prepare, quantize
    from quantmill.backends import Backend, Kernel
    from quantmill.executor import TorchExecutor, TorchQuantizeDelegate
    from quantmill.findings import VerificationError
    from quantmill.numerics import Policy
    from quantmill.ops import register_op
    from quantmill.pipeline.gates import GateError
    from quantmill.quantization import (
        OperationQuantizationConfig,
        Plan,
        QuantableVariable,
        State,
        TensorQuantizationConfig,
    )
    from quantmill.result import Result
    from quantmill.stages.training import LSQDelegator, PACTFakeQuantize

__all__ = [
    "Backend",
    "GateError",
    "InputError",
    "Kernel",
    "LSQDelegator",
    "OperationQuantizationConfig",
    "PACTFakeQuantize",
    "Plan",
    "Policy",
    "QuantableVariable",
    "Result",
    "State",
    "TensorQuantizationConfig",
    "TorchExecutor",
    "TorchQuantizeDelegate",
    "VerificationError",
    "export",
    "load_plan",
    "prepare",
    "quantize",
    "register_op",
]

# The first of these modules that has a public name is its home. Later ones may use the name for something else.
_HOMES = (
    "findings",
    "result",
    "backends",
    "api",
    "pipeline.gates",
    "quantization",
    "numerics",
    "ops",
    "executor",
    "stages.training",
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that `quantmill --help` need not wait for torch."""
    for home in _HOMES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"quantmill.{home}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'quantmill' has no attribute '{name}'")
