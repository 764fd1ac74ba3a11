"""What Qualcomm's converters take: a float model, and an encoding for each quantized tensor, in two layouts."""

import json
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from quantmill.backends.qdq.editor import ExportEditor, put_tuned_floats
from quantmill.backends.qdq.versions import set_opset
from quantmill.graph import clone_model, save_onnx
from quantmill.graph.analysis.operands import permutation, stored_weight, weight_indices
from quantmill.graph.editor import operand
from quantmill.graph.nodes import name_of
from quantmill.quantization import OperationQuantizationConfig, Plan, State, TensorQuantizationConfig
from quantmill.settings.export import LOWEST_OPSET

Config = TensorQuantizationConfig

CONVERTER_FILES = ("qnn/model.onnx.data", "qnn/model.onnx", "qnn/encodings-0.6.1.json", "qnn/encodings-1.0.0.json")


def write_converter_files(plan: Plan, folder: Path, opset: int | None) -> None:
    model = clone_model(plan.model.ir)
    set_opset(model, LOWEST_OPSET, opset)
    put_tuned_floats(plan, model)
    encoder = _Encoder(plan, model)
    for node in list(model.graph.all_nodes()):
        if node.name in plan.operations:
            encoder.encode(node, plan.operations[name_of(node)])
    RemoveUnusedNodesPass()(model)
    save_onnx(model, folder / "qnn/model.onnx")
    sides = {"activation_encodings": encoder.activations, "param_encodings": encoder.parameters}
    layouts: dict[str, dict[str, Any]] = {
        "0.6.1": {key: {name: _by_channel(config) for name, config in side.items()} for key, side in sides.items()},
        "1.0.0": {key: [_as_one(name, config) for name, config in side.items()] for key, side in sides.items()},
    }
    for version, content in layouts.items():
        text = json.dumps({"version": version, **content}, indent=1, allow_nan=False)
        (folder / f"qnn/encodings-{version}.json").write_text(text + "\n", encoding="utf-8")


class _Encoder:
    """An encoding belongs to a tensor, and so to all its consumers. Those that differ get copies of it."""

    def __init__(self, plan: Plan, model: ir.Model) -> None:
        self.activations: dict[str, Config] = {}
        self.parameters: dict[str, Config] = {}
        self._plan, self._editor = plan, ExportEditor(model)
        self._quantized_weights: dict[ir.Value, ir.Value] = {}
        self._copies: dict[tuple[ir.Value, Config, int], ir.Value] = {}

    def encode(self, node: ir.Node, operation: OperationQuantizationConfig) -> None:
        if node.op_type == "Transpose" and stored_weight(operation.node.outputs[0]):
            return
        weights = weight_indices(operation.node)
        for index in range(len(operation.inputs)):
            if operation.inputs[index].state is State.FP32:
                continue
            value, config = operand(operation.node, index), operation.inputs[index]
            if index in weights or value.is_initializer():
                node.replace_input_with(index, self._weight(value, config))
            elif config.rounds:
                self._encode_input(node, index, value, config)
        for value, config in zip(operation.node.outputs, operation.outputs, strict=True):
            if config.rounds or (config.state is State.OVERLAPPED and not operation.is_active):
                self.activations[name_of(value)] = config

    def _weight(self, value: ir.Value, config: Config) -> ir.Value:
        """The values lie on the grid already, so that no converter can round them another way."""
        if value not in self._quantized_weights:
            content = config.dominated_by.fake_quantize(self._plan.variable(stored_weight(value) or value).value)
            if (transpose := value.producer()) is not None:
                content = content.permute(permutation(transpose, content.ndim))
            tensor = ir.Tensor(content.contiguous().numpy())
            if transpose is None and None not in self._plan.variable(value).dest_op_configs:
                weight = self._editor.model.graph.initializers[name_of(value)]
                weight.const_value = tensor
            else:
                weight = self._editor.constant(f"{value.name}_rounded", tensor)
            self._quantized_weights[value] = weight
            if not config.derived_from:  # Converters derive a bias's encoding as we do.
                self.parameters[name_of(weight)] = config
        return self._quantized_weights[value]

    def _encode_input(self, node: ir.Node, index: int, value: ir.Value, config: Config) -> None:
        variable, root = self._plan.variable(value), config.dominated_by
        consumers_agree = all(other is not None and other.dominated_by is root for other in variable.dest_op_configs)
        is_float = variable.source_op_config is None or variable.source_op_config.state is State.FP32
        if consumers_agree and is_float and not value.is_graph_output():
            self.activations[name_of(value)] = config
            return
        if (key := (value, root, id(node.graph))) not in self._copies:
            one = self._editor.stored("one", torch.ones(()))  # Converters remove an Identity.
            self._copies[key] = self._editor.before(node, "Mul", [operand(node, index), one])
            self.activations[name_of(self._copies[key])] = config
        node.replace_input_with(index, self._copies[key])


def _as_one(name: str, config: Config) -> dict[str, Any]:
    """Real = (q + offset) x scale, with q unsigned."""
    policy, (scale, offset) = config.policy, config.encoding()
    lowest = -(2 ** (policy.bits - 1)) if policy.signed else 0
    return {
        "name": name,
        "enc_type": "PER_TENSOR" if policy.axis is None else "PER_CHANNEL",
        "dtype": "INT",
        "bw": policy.bits,
        "is_sym": policy.symmetric and policy.signed,
        "scale": scale.flatten().tolist(),
        "offset": (lowest - offset).int().flatten().tolist(),
    }


def _by_channel(config: Config) -> list[dict[str, Any]]:
    whole = _as_one("", config)
    common = {"dtype": "int", "bitwidth": whole["bw"], "is_symmetric": str(whole["is_sym"])}
    return [
        common
        | {"min": offset * scale, "max": (2 ** whole["bw"] - 1 + offset) * scale, "offset": offset, "scale": scale}
        for scale, offset in zip(whole["scale"], whole["offset"], strict=True)
    ]
