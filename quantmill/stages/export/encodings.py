"""An export's encodings.json: the plan, and all else that it takes to export again.

Refinement and training change the graph and its weights, so the source model cannot stand in. The file holds the
graph, and leaves the large tensors to model.onnx.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from quantmill.graph import clone_model
from quantmill.graph.io.writer import is_large, to_proto
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan
from quantmill.quantization.plan import ENCODINGS_FILE, ENCODINGS_FORMAT
from quantmill.settings import Target
from quantmill.storage import file_digest, json_digest, write_versioned_json

MODEL_FILE = "model.onnx"
EDITABLE = ("scale", "offset")
_SEALED = ("quantized", "others", "model_sha256", "data_sha256", "graph", "stored", "code_offsets")


def write_encodings(
    plan: Plan, target: Target, exported: ir.Model, encoded: Mapping[str, Mapping[str, str]], folder: Path
) -> None:
    """`encoded` names, for each quantized parameter, its values and its scale in `exported`."""
    content = plan.to_dict() | {"target": target.name} | model_digests(folder / MODEL_FILE)
    content |= _describe_graph(plan, exported, encoded) | {"code_offsets": _stored_zero_points(plan)}
    write_versioned_json(folder / ENCODINGS_FILE, ENCODINGS_FORMAT, content | {"plan_sha256": plan_digest(content)})


def model_digests(model: Path) -> dict[str, str | None]:
    data = model.with_name(f"{model.name}.data")
    return {"model_sha256": file_digest(model), "data_sha256": file_digest(data) if data.is_file() else None}


def plan_digest(content: Mapping[str, Any]) -> str:
    """Cover all that describes the plan, but for the values that a user may edit."""

    def blanked(ports: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [port | dict.fromkeys(port.keys() & EDITABLE) for port in ports]

    quantized = [item | {side: blanked(item[side]) for side in ("inputs", "outputs")} for item in content["quantized"]]
    sealed = {key: content[key] for key in _SEALED} | {"quantized": quantized}
    return json_digest(json.loads(json.dumps(sealed), parse_int=float))  # Other tools write 1.0 as 1.


def ports_of(content: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    return (port for item in content["quantized"] for port in (*item["inputs"], *item["outputs"]))


def _describe_graph(plan: Plan, exported: ir.Model, encoded: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    model, stored = clone_model(plan.model.ir), dict[str, dict[str, str]]()
    biases = {port.value.name for port in plan.ports() if port.config.derived_from}
    for name, value in model.graph.initializers.items():
        assert value.const_value is not None
        parts = {} if name in biases else dict(encoded.get(name, {}))
        if name in exported.graph.initializers and (parts or is_large(value.const_value)):
            parts["values"] = name
        if parts:
            stored[name], value.const_value = parts, ir.Tensor(np.zeros(0, np.float32), name=name)
        elif name in plan.tuned:
            value.const_value = ir.Tensor(plan.tuned[name].float().numpy(), name=name)
    graph = to_proto(model).SerializeToString(deterministic=True)
    return {"stored": stored, "graph": base64.b64encode(graph).decode()}


def _stored_zero_points(plan: Plan) -> dict[str, Any]:
    """The stored values keep their meaning when a port's zero point is edited."""
    ports = (port for port in plan.ports() if port.value.is_initializer() and port.config.state.rounds)
    offsets = {name_of(port.value): port.config.offset for port in ports}
    return {name: offset.int().tolist() for name, offset in offsets.items() if offset is not None and offset.any()}
