"""A tensor's view of the configs around it."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.graph.nodes import name_of
from quantmill.quantization.operation_config import OperationQuantizationConfig
from quantmill.quantization.states import Platform
from quantmill.quantization.tensor_config import TensorQuantizationConfig


class _Plan(Protocol):
    @property
    def operations(self) -> Mapping[str, OperationQuantizationConfig]: ...
    @property
    def platforms(self) -> Mapping[str, Platform]: ...
    @property
    def tuned(self) -> MutableMapping[str, torch.Tensor]: ...


@dataclass(frozen=True)
class QuantableVariable:
    """A tensor with the configs of its producer and consumers. `Plan.variable` makes one.

    Args:
        graph_value: The tensor in the graph.
        plan: The plan that the configs and tuned values are read from.
    """

    graph_value: ir.Value
    plan: _Plan

    @property
    def name(self) -> str:
        return name_of(self.graph_value)

    @property
    def is_parameter(self) -> bool:
        return self.graph_value.is_initializer()

    @property
    def source_op_config(self) -> TensorQuantizationConfig | None:
        """None for an input, a parameter or the output of a float operation."""
        producer = self.graph_value.producer()
        operation = None if producer is None else self.plan.operations.get(name_of(producer))
        return None if operation is None else operation.outputs[self.graph_value.index() or 0]

    @property
    def dest_op_configs(self) -> list[TensorQuantizationConfig | None]:
        """One for each use; None for a float consumer."""
        uses = [(self.plan.operations.get(name_of(node)), index) for node, index in self.graph_value.uses()]
        return [None if operation is None else operation.inputs[index] for operation, index in uses]

    @property
    def source_op_platform(self) -> Platform | None:
        producer = self.graph_value.producer()
        return None if producer is None else self.plan.platforms[name_of(producer)]

    @property
    def dest_op_platforms(self) -> list[Platform]:
        return [self.plan.platforms[name_of(node)] for node, _ in self.graph_value.uses()]

    @property
    def stored_value(self) -> torch.Tensor | None:
        """The float parameter as the model holds it. Nothing ever writes to it."""
        return ops.to_torch(self.graph_value.const_value) if self.is_parameter else None

    @property
    def value(self) -> torch.Tensor:
        """The parameter that the quantized model uses: the tuned one if there is one, or else the stored one."""
        tuned = self.plan.tuned.get(self.name)
        current = self.stored_value if tuned is None else tuned.float()
        if current is None:
            raise ValueError(f"{self.name} is an activation, so has no value of its own.")
        return current
