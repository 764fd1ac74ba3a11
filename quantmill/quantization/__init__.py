"""Quantization as plain data beside a frozen graph."""

from quantmill.quantization.operation_config import OperationQuantizationConfig, Port
from quantmill.quantization.plan import Plan
from quantmill.quantization.states import Platform, State
from quantmill.quantization.tensor_config import TensorQuantizationConfig
from quantmill.quantization.variable import QuantableVariable

__all__ = [
    "OperationQuantizationConfig",
    "Plan",
    "Platform",
    "Port",
    "QuantableVariable",
    "State",
    "TensorQuantizationConfig",
]
