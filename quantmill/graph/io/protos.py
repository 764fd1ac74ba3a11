"""Traverses and edits a raw ModelProto, for checks that come before onnx-ir reads it and for what it cannot hold."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from quantmill.graph.interface import Dimension, Interface, TensorSpec

_HIDDEN_TYPE = "quantmill.type"


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [subgraph for item in node.attribute for subgraph in ([item.g] if item.HasField("g") else item.graphs)]


def _nodes_under(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for subgraph in subgraphs_of(node):
            yield from _nodes_under(subgraph.node)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of the graph, its functions and all their subgraphs."""
    yield from _nodes_under(model.graph.node)
    for function in model.functions:
        yield from _nodes_under(function.node)


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(subgraph for node in all_nodes(model) for subgraph in subgraphs_of(node))]


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    sparse: list[onnx.SparseTensorProto] = []
    for graph in all_graphs(model):
        yield from graph.initializer
        sparse += graph.sparse_initializer
    attributes = [item for node in all_nodes(model) for item in node.attribute]
    for item in attributes + [item for function in model.functions for item in function.attribute_proto]:
        yield from [item.t] if item.HasField("t") else item.tensors
        sparse += [item.sparse_tensor] if item.HasField("sparse_tensor") else item.sparse_tensors
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in all_tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL]


def densify(model: onnx.ModelProto) -> None:
    """Store sparse constants in full, as ONNX Runtime does on loading."""
    for graph in all_graphs(model):
        graph.initializer.extend(_dense(tensor) for tensor in graph.sparse_initializer)
        del graph.sparse_initializer[:]
    for node in all_nodes(model):
        if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "sparse_value":
            node.attribute[0].CopyFrom(onnx.helper.make_attribute("value", _dense(node.attribute[0].sparse_tensor)))


def _dense(tensor: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = numpy_helper.to_array(tensor.values), numpy_helper.to_array(tensor.indices)
    full = np.zeros(tuple(tensor.dims), values.dtype)
    full.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), full.shape)] = values
    return numpy_helper.from_array(full, tensor.values.name)


def hide_map_types(model: onnx.ModelProto) -> None:
    """Move map types, which scikit-learn's classifiers return and onnx-ir cannot hold, into the value's metadata."""
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField("map_type"):
            value.metadata_props.add(key=_HIDDEN_TYPE, value=value.type.SerializeToString().hex())
            value.ClearField("type")


def restore_map_types(model: onnx.ModelProto) -> None:
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for entry in [entry for entry in value.metadata_props if entry.key == _HIDDEN_TYPE]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)


def interface_of(model: onnx.ModelProto) -> Interface:
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}
    inputs = tuple(_spec(value) for value in graph.input if value.name not in stored)
    return Interface(inputs, tuple(_spec(value) for value in graph.output))


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name if known else "object"
    return TensorSpec(value.name, dtype, tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None)


def _size(dimension: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None  # Paddle writes -1 for "any".
    return dimension.dim_param or None
