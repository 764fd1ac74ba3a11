"""The configs of one operation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from quantmill.graph.analysis.operands import activation_indices
from quantmill.quantization.states import State
from quantmill.quantization.tensor_config import TensorQuantizationConfig


class Port(NamedTuple):
    """One place where a value enters or leaves an operation."""

    node: ir.Node
    value: ir.Value
    config: TensorQuantizationConfig


class OperationQuantizationConfig:
    """A config for every input and output of `node`, quantized or not.

    Args:
        node: The op in the graph.
        inputs: One config for each of the node's inputs, in their order.
        outputs: One for each of its outputs.
        is_active: False for a passive op, such as Reshape, which only moves values and keeps its input's scale.
    """

    def __init__(
        self,
        node: ir.Node,
        inputs: Sequence[TensorQuantizationConfig],
        outputs: Sequence[TensorQuantizationConfig],
        is_active: bool = True,
    ) -> None:
        for config in (*inputs, *outputs):
            if not isinstance(config, TensorQuantizationConfig):
                raise TypeError(f"A port of {node.name} needs a TensorQuantizationConfig, not {type(config).__name__}.")
        if (len(inputs), len(outputs)) != (len(node.inputs), len(node.outputs)):
            raise ValueError(
                f"{node.name} has {len(node.inputs)} inputs and {len(node.outputs)} outputs, "
                f"but got configs for {len(inputs)} and {len(outputs)}."
            )
        self.node = node
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.is_active = is_active

    def __iter__(self) -> Iterator[TensorQuantizationConfig]:
        return iter(self.inputs + self.outputs)

    @property
    def reads_integers(self) -> bool:
        """False for a layer of which only the weights are quantized, and for an op that also reads floats."""
        indices = activation_indices(self.node)
        return bool(indices) and all(self.inputs[index].state is not State.FP32 for index in indices)

    def keep_float(self, reason: str) -> None:
        """Leave the op's weights and inputs unquantized. Its output stays quantized for the ops that read it."""
        for config in self.inputs:
            if config.state is not State.FP32:
                config.keep_float(reason)

    def ports(self) -> list[Port]:
        pairs = zip((*self.node.inputs, *self.node.outputs), self, strict=True)
        return [Port(self.node, value, config) for value, config in pairs if value is not None]

    def copy(self) -> "OperationQuantizationConfig":
        """Clone the scales. Links within the operation lead to the clones, and links out of it stay."""
        twins = {config.id: config.copy() for config in self}
        for twin in twins.values():
            twin.relink(twins)
        inputs, outputs = ([twins[config.id] for config in side] for side in (self.inputs, self.outputs))
        return OperationQuantizationConfig(self.node, inputs, outputs, self.is_active)

    def to_dict(self, *, arrays: bool = False) -> dict[str, Any]:
        def side(values: Sequence[ir.Value | None], configs: Sequence[TensorQuantizationConfig]) -> list[Any]:
            names = [None if value is None else value.name for value in values]
            return [
                {"tensor": name, **config.to_dict(arrays=arrays)} for name, config in zip(names, configs, strict=True)
            ]

        return {
            "name": self.node.name,
            "op_type": self.node.op_type,
            "is_active": self.is_active,
            "inputs": side(self.node.inputs, self.inputs),
            "outputs": side(self.node.outputs, self.outputs),
        }

    @classmethod
    def from_dict(
        cls, content: dict[str, Any], node: ir.Node, configs: Mapping[str, TensorQuantizationConfig]
    ) -> "OperationQuantizationConfig":
        """Rebuild it around `configs`, which come from `TensorQuantizationConfig.from_dicts`."""
        inputs, outputs = ([configs[port["id"]] for port in content[side]] for side in ("inputs", "outputs"))
        return cls(node, inputs, outputs, content["is_active"])
