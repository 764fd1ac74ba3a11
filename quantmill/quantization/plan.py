"""The snapshot that passes from stage to stage: a frozen model, and all that was decided about it."""

import importlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from safetensors.torch import load_file, save_file

from quantmill.errors import InputError, suggest
from quantmill.findings import Findings
from quantmill.graph import PreparedModel
from quantmill.graph.nodes import all_values, name_of
from quantmill.quantization.encodings_file import ENCODINGS_FORMAT, resolve_arrays, write_encodings_file
from quantmill.quantization.operation_config import OperationQuantizationConfig, Port
from quantmill.quantization.states import Platform, State
from quantmill.quantization.tensor_config import TensorQuantizationConfig
from quantmill.quantization.variable import QuantableVariable
from quantmill.settings import Settings
from quantmill.storage import read_versioned_json

ENCODINGS_FILE = "encodings.json"
_TUNED_FILE = "tuned.safetensors"


@dataclass(frozen=True)
class Origin:
    """What `quantmill.export` needs beside the plan."""

    settings: Settings
    float_model: str | None  # Its path, if it is at hand.
    has_float_weights: bool = True  # A plan that was read from encodings has only the quantized ones.
    findings: Findings = field(default_factory=Findings)  # Of the stages that made the plan.
    workspace: object = None  # Keeps a temporary float model from being deleted.
    is_chat: bool = False  # The plan cannot be exported again.


@dataclass(eq=False, repr=False)
class Plan:
    """A float model with the quantization of each of its ops, as plain data beside the graph.

    Attributes:
        operations: The config of each quantized op, by node name, in graph order.
        reasons: Why each other node is not quantized.
        tuned: The parameters that refinement or training changed, by name.
        fallback: The precision of each op that the default fallback raised.
    """

    model: PreparedModel
    operations: dict[str, OperationQuantizationConfig]
    platforms: dict[str, Platform]  # Of every node.
    reasons: dict[str, str] = field(default_factory=dict)
    tuned: dict[str, torch.Tensor] = field(default_factory=dict)
    fallback: dict[str, str] = field(default_factory=dict)
    origin: Origin | None = None
    _awaits_finalize: bool = field(default=False, init=False, compare=False)  # A module of it has trained since.

    def __repr__(self) -> str:
        return f"Plan({len(self.operations)} of {len(self.platforms)} ops quantized)"

    def variable(self, value: ir.Value | str) -> QuantableVariable:
        """Return a tensor's view of its configs and, for a parameter, its values.

        Args:
            value: The tensor's name, or its value in the graph.
        """
        if isinstance(value, str):
            values = {name_of(item): item for item in all_values(self.model.ir)}
            if value not in values:
                raise InputError(f"The plan has no tensor '{value}'. {suggest(value, values)}")
            value = values[value]
        return QuantableVariable(value, self)

    def to_module(self, method: str = "lsq") -> Any:
        """Return an `nn.Module` with learnable quantizers. The plan changes only at the module's `finalize()`.

        Args:
            method: `lsq`, or `pact` to learn the activations' clips.
        """
        # By name, since training builds on this package.
        return importlib.import_module("quantmill.stages.training.module").QuantizedModule(self, method)

    def ports(self) -> list[Port]:
        return [port for operation in self.operations.values() for port in operation.ports()]

    def groups(self) -> dict[TensorQuantizationConfig, list[Port]]:
        """Return, for each config that owns a scale, the ports that use it."""
        groups = defaultdict(list)
        for port in self.ports():
            if port.config.state is not State.FP32 and not port.config.derived_from:
                groups[port.config.dominated_by].append(port)
        return dict(groups)

    def rounded_parameters(self) -> set[ir.Value]:
        """These are tuned for their rounding, so a float op that shares one reads it as it was stored."""
        return {value for _, value, config in self.ports() if value.is_initializer() and config.state.rounds}

    def copy(self) -> "Plan":
        """Return a plan that can change without touching this one. Tuned tensors are replaced, never written to."""
        operations = {name: operation.copy() for name, operation in self.operations.items()}
        configs = {config.id: config for operation in operations.values() for config in operation}
        for config in configs.values():
            config.relink(configs)
        tables = dict(self.platforms), dict(self.reasons), dict(self.tuned), dict(self.fallback)
        return Plan(self.model, operations, *tables, self.origin)

    def to_dict(self, *, arrays: bool = False) -> dict[str, Any]:
        others = [
            {"name": name, "platform": self.platforms[name].value, "reason": reason}
            for name, reason in self.reasons.items()
        ]
        quantized = [operation.to_dict(arrays=arrays) for operation in self.operations.values()]
        return {"quantized": quantized, "others": others} | ({"fallback": self.fallback} if self.fallback else {})

    def save(self, folder: Path) -> None:
        write_encodings_file(self.to_dict(arrays=True), folder)
        save_file({name: tensor.contiguous() for name, tensor in self.tuned.items()}, folder / _TUNED_FILE)

    @classmethod
    def load(cls, folder: Path, model: PreparedModel) -> "Plan":
        resolve_arrays(content := read_versioned_json(folder / ENCODINGS_FILE, ENCODINGS_FORMAT), folder)
        plan = cls.from_dict(content, model)
        plan.tuned = load_file(folder / _TUNED_FILE)
        return plan

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], model: PreparedModel) -> "Plan":
        quantized: list[dict[str, Any]] = content["quantized"]
        nodes = {name_of(node): node for node in model.ir.graph.all_nodes()}
        configs = TensorQuantizationConfig.from_dicts(
            [port for entry in quantized for port in entry["inputs"] + entry["outputs"]]
        )
        operations = {
            entry["name"]: OperationQuantizationConfig.from_dict(entry, nodes[entry["name"]], configs)
            for entry in quantized
        }
        platforms = dict.fromkeys(operations, Platform.QUANTIZED)
        platforms |= {entry["name"]: Platform(entry["platform"]) for entry in content["others"]}
        reasons = {entry["name"]: entry["reason"] for entry in content["others"]}
        return cls(model, operations, platforms, reasons, fallback=dict(content.get("fallback", {})))
