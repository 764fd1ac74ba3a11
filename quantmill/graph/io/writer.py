"""Copies and writes models, one tensor at a time when they are large."""

import copy
import json
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from quantmill.graph.io import protos
from quantmill.graph.io.reader import SMALL_BYTES
from quantmill.graph.nodes import all_values, name_of

SINGLE_FILE_LIMIT = 2**30  # Half of protobuf's limit, since writing one file takes three times its size in memory.
_ALIGNMENT = 64
_SAFETENSORS_TYPES = {
    ir.DataType.BOOL: "BOOL",
    ir.DataType.BFLOAT16: "BF16",
    ir.DataType.FLOAT16: "F16",
    ir.DataType.FLOAT: "F32",
    ir.DataType.DOUBLE: "F64",
    **{ir.DataType[f"INT{bits}"]: f"I{bits}" for bits in (8, 16, 32, 64)},
    **{ir.DataType[f"UINT{bits}"]: f"U{bits}" for bits in (8, 16, 32, 64)},
}


def clone_model(model: ir.Model) -> ir.Model:
    """Return a new graph that shares only the weight tensors, which nothing changes in place."""
    clone = model.clone()
    for value in all_values(clone):
        # Setting a value's dtype changes its type object in place.
        kind = value.type
        if isinstance(kind, ir.TensorType):
            value.type = ir.TensorType(kind.dtype, denotation=kind.denotation)
        else:
            value.type = copy.deepcopy(kind)
    return clone


def save_onnx(model: ir.Model, path: Path, *, single_file_limit: int = SINGLE_FILE_LIMIT) -> None:
    """Write `path`, and `path` + ".data" if the weights take more than `single_file_limit` bytes."""
    if sum(_tensor(value).nbytes for value in _large_weights(model)) > single_file_limit:
        model = clone_model(model)
        _move_out(_large_weights(model), path.with_name(path.name + ".data"), b"", _ALIGNMENT)
    _write_graph(model, path)


def save_with_safetensors(model: ir.Model, path: Path, weights_path: Path) -> None:
    """Write an ONNX file whose external data is a valid safetensors file."""
    model = clone_model(model)
    weights = [value for value in _large_weights(model) if _tensor(value).dtype in _SAFETENSORS_TYPES]
    weights.sort(key=lambda value: -_tensor(value).dtype.bitwidth)  # The format has no gaps; this aligns every tensor.
    _move_out(weights, weights_path, _safetensors_header(weights), alignment=1)
    _write_graph(model, path)


def _tensor(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value


def _large_weights(model: ir.Model) -> list[ir.Value]:
    stored = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value for value in stored if is_large(_tensor(value))]


def is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > SMALL_BYTES


def _safetensors_header(weights: Sequence[ir.Value]) -> bytes:
    entries, end = {}, 0
    for value in weights:
        tensor = _tensor(value)
        start, end = end, end + tensor.nbytes
        dtype, shape = _SAFETENSORS_TYPES[tensor.dtype], list(tensor.shape.numpy())
        entries[name_of(value)] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    return struct.pack("<Q", len(text)) + text


def _move_out(weights: Sequence[ir.Value], path: Path, header: bytes, alignment: int) -> None:
    """Write the weights to `path`, and leave references to it in their place."""
    partial = path.with_name(path.name + ".partial")  # The weights may be mapped from `path` itself.
    try:
        with partial.open("wb") as file:
            file.write(header)
            for value in weights:
                tensor = _tensor(value)
                file.write(bytes(-file.tell() % alignment))
                value.const_value = ir.ExternalTensor(
                    path.name,
                    file.tell(),
                    tensor.nbytes,
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=name_of(value),
                )
                file.write(_content(tensor))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _content(tensor: ir.TensorProtocol) -> bytes | memoryview:
    if tensor.dtype.bitwidth < 8:
        return tensor.tobytes()
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def _write_graph(model: ir.Model, path: Path) -> None:
    path.write_bytes(to_proto(model).SerializeToString(deterministic=True))


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    protos.restore_map_types(proto)
    return proto
