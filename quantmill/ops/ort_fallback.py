"""The ONNX Runtime fallback: runs a node that has no torch function. No gradient passes through it."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from onnx import helper, numpy_helper

from quantmill.ops.conversion import to_numpy, to_torch
from quantmill.ort_session import open_session, session_options

_IR_VERSION = 10  # Every supported runtime reads it, and none holds element types to it.
_SESSIONS_KEPT = 2  # A full batch and a short one. Each session holds a pool of threads.
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMPY_TENSORS = frozenset(f"tensor({name})" for name in ("float", "float16", "double", "bool", "string", *_INTEGERS))


class OrtFallback:
    """A kernel backed by one-node sessions.

    Each session is made for exact shapes, since the runtime expands some ops into others only when it knows them.
    """

    def __init__(self, node: ir.Node, opset_imports: Mapping[str, int]) -> None:
        self._node = node
        self._opset_imports = opset_imports
        self._sessions: dict[tuple[bytes, ...], ort.InferenceSession] = {}

    def __call__(self, inputs: Sequence[Any], subgraphs: Mapping[str, Any]) -> list[Any]:
        operands = [(input_name(index), value) for index, value in enumerate(self._node.inputs)]
        operands += [(value.name or "", value) for value in outer_values(self._node)]
        feed = {name: to_numpy(given) for (name, _), given in zip(operands, inputs, strict=True) if given is not None}
        types = {name: _type_of(feed[name], value) for name, value in operands if name in feed}
        results = iter(run_session(self._session(types), feed))
        device = next((x.device for x in inputs if isinstance(x, torch.Tensor) and not x.is_cpu), torch.device("cpu"))
        return [_on(device, to_torch(next(results))) if value.name else None for value in self._node.outputs]

    def _session(self, types: Mapping[str, onnx.TypeProto]) -> ort.InferenceSession:
        key = tuple(helper.make_value_info(*entry).SerializeToString() for entry in types.items())
        session = self._sessions.get(key)
        if session is None:
            options = session_options(optimize=False, threads=torch.get_num_threads())
            session = open_session(single_node_model(self._node, types, self._opset_imports), options)
            self._sessions = dict([*self._sessions.items(), (key, session)][-_SESSIONS_KEPT:])
        return session


def input_name(index: int) -> str:
    """Inputs are named by position, since one value may feed two of them and be quantized differently at each."""
    return f"quantmill::input_{index}"


def single_node_model(node: ir.Node, types: Mapping[str, onnx.TypeProto], opset_imports: Mapping[str, int]) -> bytes:
    """Return a model of the node alone. `types` has its inputs by `input_name`, and its outer values by name."""
    proto = ir.serde.serialize_node(node)
    proto.input[:] = [name if name in types else "" for name in map(input_name, range(len(node.inputs)))]
    inputs = [helper.make_value_info(name, type_proto) for name, type_proto in types.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output if name]
    opsets = [helper.make_opsetid(domain, version) for domain, version in opset_imports.items()]
    graph = helper.make_graph([proto], "single_node", inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()


def outer_values(node: ir.Node) -> list[ir.Value]:
    """Return the values that the node's subgraphs read from enclosing graphs."""
    found: dict[ir.Value, None] = {}
    for attribute in node.attributes.values():
        if attribute.type != ir.AttributeType.GRAPH:
            continue
        subgraph = attribute.as_graph()
        own = {
            *subgraph.inputs,
            *subgraph.initializers.values(),
            *(value for inner in subgraph for value in inner.outputs),
        }
        read = [value for inner in subgraph for value in (*inner.inputs, *outer_values(inner))]
        found |= {value: None for value in (*read, *subgraph.outputs) if value is not None and value not in own}
    return list(found)


def _type_of(given: Any, value: ir.Value | None) -> onnx.TypeProto:
    if not isinstance(given, list):
        return helper.make_tensor_type_proto(_element_type(given), given.shape)
    declared = None if value is None else value.dtype
    element = _element_type(given[0]) if given else declared or ir.DataType.FLOAT
    return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))


def _element_type(array: np.ndarray) -> int:
    return onnx.TensorProto.STRING if array.dtype.kind in "OSU" else helper.np_dtype_to_tensor_dtype(array.dtype)


def run_session(session: ort.InferenceSession, feed: Mapping[str, Any]) -> list[Any]:
    """The runtime exchanges numpy arrays only of numpy's own types; the others travel as raw bytes."""
    if not any(_is_raw(output.type) for output in session.get_outputs()):
        raw = {entry.name for entry in session.get_inputs() if _is_raw(entry.type)}
        return session.run(None, {name: _packed(x) if name in raw else _plain(x) for name, x in feed.items()})
    results = session.run_with_ort_values(None, {name: _packed(array) for name, array in feed.items()})
    return [_unpacked(result) for result in results]


def _is_raw(type_name: str) -> bool:
    return type_name.startswith("tensor(") and type_name not in _NUMPY_TENSORS


def _plain(given: Any) -> Any:
    if isinstance(given, list):
        return [_plain(item) for item in given]
    if given.dtype.kind in "OSU":  # The runtime would take the repr of a bytes object.
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in given.flat]
        return np.array(texts, object).reshape(given.shape)
    return given


def _packed(array: np.ndarray) -> ort.OrtValue:
    tensor = numpy_helper.from_array(array)
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, value.tensor_size_in_bytes())
    return value


def _unpacked(value: ort.OrtValue) -> np.ndarray:
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw))


def _on(device: torch.device, value: Any) -> Any:
    if isinstance(value, list):
        return [_on(device, item) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value
