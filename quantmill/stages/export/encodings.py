"""Writes and reads an export's encodings.json: the plan, and all else that it takes to export again.

Refinement and training change the graph and its weights, so the source model cannot stand in. The file holds the
graph, and leaves the large tensors to model.onnx.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError

from quantmill import ops
from quantmill.backends.qdq import nbits
from quantmill.backends.qdq.containers import container, require_exportable
from quantmill.errors import InputError, first_line
from quantmill.graph import Interface, PreparedModel, clone_model
from quantmill.graph.io import protos, validation
from quantmill.graph.io.annotations import strip_annotations
from quantmill.graph.io.reader import read_model
from quantmill.graph.io.writer import is_large, to_proto
from quantmill.graph.nodes import name_of
from quantmill.numerics import Policy, along, extremes, valid_scale
from quantmill.output_ownership import ARRAYS, graph_name
from quantmill.quantization import Plan, TensorQuantizationConfig
from quantmill.quantization.encodings_file import ENCODINGS_FORMAT, resolve_arrays, write_encodings_file
from quantmill.settings import Target
from quantmill.storage import file_digest, json_digest, require_readable

MODEL_FILE = "model.onnx"
_EDITABLE = ("scale", "offset")
_SEALED = ("quantized", "others", "model_sha256", "data_sha256", "graph", "stored", "code_offsets")
_MAX_HASHED_AS_TEXT = 250_000  # A file of format 1 has no more numbers than this, so its digest stays as it was.


def write_encodings(
    plan: Plan, target: Target, exported: ir.Model, encoded: Mapping[str, Mapping[str, str]], folder: Path
) -> None:
    """`encoded` names, for each quantized parameter, its values and its scale in `exported`."""
    content = plan.to_dict(arrays=True) | {"target": target.name} | _model_digests(folder / MODEL_FILE)
    content |= _describe_graph(plan, exported, encoded) | {"code_offsets": _stored_zero_points(plan)}
    write_encodings_file(content | {"plan_sha256": _plan_digest(content)}, folder)


def _model_digests(model: Path) -> dict[str, str | None]:
    data = model.with_name(f"{MODEL_FILE}.data")
    return {"model_sha256": file_digest(model), "data_sha256": file_digest(data) if data.is_file() else None}


def _plan_digest(content: Mapping[str, Any], *, as_text: bool = False) -> str:
    """Cover all that describes the plan, but for the values that a user may edit.

    Many zero points are hashed as bytes. With `as_text` they are hashed as JSON, as in older files.
    """

    def blanked(ports: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [port | dict.fromkeys(port.keys() & _EDITABLE) for port in ports]

    quantized = [item | {side: blanked(item[side]) for side in ("inputs", "outputs")} for item in content["quantized"]]
    sealed = {key: content[key] for key in _SEALED} | {"quantized": quantized}
    if not as_text and sum(map(np.size, content["code_offsets"].values())) > _MAX_HASHED_AS_TEXT:
        sealed["code_offsets"] = {name: _array_digest(array) for name, array in content["code_offsets"].items()}
    text = json.dumps(sealed, default=np.ndarray.tolist)
    return json_digest(json.loads(text, parse_int=float))  # Other tools write 1.0 as 1.


def _array_digest(array: Any) -> str:
    numbers = np.ascontiguousarray(array, "<f8")
    return f"{numbers.shape} {hashlib.sha256(numbers.data).hexdigest()}"


def _describe_graph(plan: Plan, exported: ir.Model, encoded: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    model, stored = clone_model(plan.model.ir), dict[str, dict[str, str]]()
    biases = {port.value.name for port in plan.ports() if port.config.derived_from}
    for name, value in model.graph.initializers.items():
        assert value.const_value is not None
        parts = {} if name in biases else dict(encoded.get(name, {}))
        if name in exported.graph.initializers and (parts or is_large(value.const_value)):
            is_halved = exported.graph.initializers[name].const_value.dtype != value.const_value.dtype  # type: ignore[union-attr]
            parts["float16_values" if is_halved else "values"] = name
        if parts:
            stored[name], value.const_value = parts, ir.Tensor(np.zeros(0, np.float32), name=name)
        elif name in plan.tuned:
            value.const_value = ir.Tensor(plan.tuned[name].float().numpy(), name=name)
    strip_annotations(model, keeps_shapes=True)
    graph = to_proto(model).SerializeToString(deterministic=True)
    return {"stored": stored, "graph": base64.b64encode(graph).decode()}


def _stored_zero_points(plan: Plan) -> dict[str, Any]:
    """The stored values keep their meaning when a port's zero point is edited."""
    ports = (port for port in plan.ports() if port.value.is_initializer() and port.config.state.rounds)
    offsets = {name_of(port.value): port.config.offset for port in ports}
    return {name: offset.int().numpy() for name, offset in offsets.items() if offset is not None and offset.any()}


def encodings_digest(path: Path) -> str:
    """Covers the model beside the file too, whose digest the file holds."""
    arrays = path.with_name(ARRAYS)
    return json_digest([_read_json(path), file_digest(arrays) if arrays.is_file() else None])


def read_encodings(path: Path, interface: Interface | None, target: Target) -> Plan:
    """Return the plan that was exported, with any change that has been made to the file's scales since."""
    content = _read_json(path)
    beside = path.parent / graph_name(content)
    if content.get("target") != target.name:
        raise InputError(f"{path} was made for target={content.get('target')}, not {target.name}. Set that target.")
    _require_its_model(content, path, beside)
    try:
        resolve_arrays(content, path.parent)
        if all(_plan_digest(content, as_text=as_text) != content["plan_sha256"] for as_text in (False, True)):
            raise InputError(
                f"{path} was changed in more than the values of its scales and offsets. Undo that change. For another "
                "precision, or to keep an op in float, quantize again with overrides."
            )
        proto = onnx.ModelProto.FromString(base64.b64decode(content["graph"]))
        if interface is not None and _names(protos.interface_of(proto)) != _names(interface):
            raise InputError(f"{path} was made from a model with other inputs or outputs. Check model.path.")
        return _plan_from(content, proto, read_model(beside).graph.initializers)
    except InputError:
        raise
    except (AttributeError, DecodeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged: {cause}. Undo the edit, or quantize again.") from error


def _names(interface: Interface) -> list[str]:
    return [spec.name for spec in (*interface.inputs, *interface.outputs)]


def _require_its_model(content: dict[str, Any], path: Path, model: Path) -> None:
    found = _model_digests(model) if model.is_file() else {}
    for key, name in (("model_sha256", model.name), ("data_sha256", f"{model.name}.data")):
        expected = content.get(key)
        if not found or (expected is not None and found[key] != expected):
            raise InputError(f"{path} takes its weights from the {name} of the same run. Put that beside it.")
    validation.external_files(validation.read_proto(model), model)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), parse_float=_number)  # Given bytes, json finds the encoding by itself.
    except OSError as error:
        raise InputError(
            f"export.encodings {path} cannot be read: {error.strerror}. Give a run's encodings.json."
        ) from error
    except ValueError as error:
        raise InputError(f"export.encodings {path} is not JSON: {error}. Give a run's encodings.json.") from error
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise InputError(
            f"export.encodings {path} has no number as its format_version. Give the encodings.json that quantmill "
            "wrote beside a model.onnx."
        )
    if "graphs" in content:
        raise InputError(f"{path} is of several graphs, and holds no plan to export again. Quantize the model again.")
    if "layers" in content:
        raise InputError(f"{path} is a chat model's, and holds no plan to export again. Quantize the model again.")
    require_readable(str(path), content["format_version"], ENCODINGS_FORMAT)
    return content


def _number(text: str) -> float:
    """JSON has one kind of number, and some tools write 8 as 8.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _plan_from(content: dict[str, Any], proto: onnx.ModelProto, tensors: Mapping[str, ir.Value]) -> Plan:
    if protos.external_tensors(proto):
        raise ValueError("its graph refers to other files")
    protos.hide_map_types(proto)
    model = ir.serde.deserialize_model(proto)
    for port in (port for item in content["quantized"] for port in (*item["inputs"], *item["outputs"])):
        if any(np.asarray(port[key]).dtype.kind not in "iuf" for key in port.keys() & _EDITABLE):
            raise ValueError(f"{port['id']} has a scale or an offset that is not a number")
    plan = Plan.from_dict(content, PreparedModel(model))
    roots = {value.name: config.dominated_by for _, value, config in plan.ports() if config.state.rounds}
    for name, parts in content["stored"].items():
        found = {part: tensors[stored].const_value for part, stored in parts.items()}
        tensor = found.get("values")
        if (halved := found.get("float16_values")) is not None:
            tensor = ir.Tensor(halved.numpy().astype(np.float32), name=name)
        if found.keys() & {"codes", "packed"}:
            root, policy = roots[name], roots[name].policy
            quantized, scale = _stored_values(found, policy)
            shape = extremes(quantized, policy)[0].shape
            if root.encoding()[0].shape != shape:
                raise ValueError(f"{root.id} has the wrong number of scales: it takes {list(shape) or 'one'}")
            scale = scale.reshape(shape)
            offset = torch.tensor(content["code_offsets"].get(name, 0), dtype=scale.dtype).expand(shape)
            plan.tuned[name] = quantized.sub_(along(offset, quantized, policy)).mul_(along(scale, quantized, policy))
            tensor = ir.Tensor(plan.tuned[name].numpy(), name=name) if tensor is None else tensor
        assert tensor is not None
        value = model.graph.initializers[name]
        value.const_value, value.type, value.shape = tensor, ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    for root in plan.groups():
        _require_usable(root)
    _require_room_for_biases(plan)
    require_exportable(plan)
    return plan


def _stored_values(found: Mapping[str, Any], policy: Policy) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a parameter's quantized values and its scales, in its own layout."""
    scale = ops.to_torch(found["scale"]).float()
    if "codes" in found:
        return torch.from_numpy(found["codes"].numpy().astype(np.float32)), scale
    quantized = torch.from_numpy(nbits.unpacked(found["packed"].numpy(), container(policy).bitwidth))
    return (quantized, scale) if policy.axis == 1 else (quantized.T.contiguous(), scale.T)


def _require_usable(root: TensorQuantizationConfig) -> None:
    if root.policy.dynamic:
        return
    policy, (scale, offset) = root.policy, root.encoding()
    if scale.shape != offset.shape or (policy.axis is None and scale.ndim):
        raise ValueError(f"{root.id} has the wrong number of scales or offsets")
    if not torch.equal(scale, valid_scale(scale, policy)):
        allowed = "a power of two" if policy.power_of_two else "a number"
        raise ValueError(
            f"{root.id} has a scale that its policy does not allow, as it takes {allowed} from 2^-60 to 2^60"
        )
    low, high = (0, 0) if policy.symmetric else (policy.qmin, policy.qmax)
    if not torch.equal(offset, offset.round().clamp(low, high)):
        raise ValueError(f"{root.id} has an offset that is not a whole number from {low} to {high}")


def _require_room_for_biases(plan: Plan) -> None:
    for _, value, config in plan.ports():
        if config.derived_from and (plan.variable(value).value.abs() / config.encoding()[0] >= 2.0**31).any():
            sources = " and ".join(source.dominated_by.id for source in config.derived_from)
            raise ValueError(f"the scales of {sources} are so small that the bias {value.name} overflows int32")
