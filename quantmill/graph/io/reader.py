"""Reads a model, leaving its external weights on disk until they are used."""

import mmap
import os
import weakref
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from quantmill.graph.io import protos

SMALL_BYTES = 4096  # Tensors up to this size stay inside the graph, where shape inference can read them.


class _WeightFile:
    """One mapping for all tensors of a file, kept only while an array looks into it.

    onnx-ir maps the file once for each tensor and for good, which exhausts file descriptors and keeps every
    page that was ever read resident.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)  # Held open, so that the file may be moved.
        self._mapping: weakref.ref[mmap.mmap] | None = None
        weakref.finalize(self, os.close, self._descriptor)

    def view(self, offset: int, size: int) -> np.ndarray:
        mapping = None if self._mapping is None else self._mapping()
        if mapping is None:
            # Copy on write, because torch does not take read-only arrays.
            mapping = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY)
            self._mapping = weakref.ref(mapping)
        return np.frombuffer(mapping, np.uint8, size, offset)


class MappedTensor(ir.LazyTensor):
    """A weight that takes memory only while an array looks into its file."""


def read_model(path: Path) -> ir.Model:
    proto = onnx.ModelProto.FromString(path.read_bytes())
    protos.densify(proto)
    protos.hide_map_types(proto)
    model = ir.serde.deserialize_model(proto)
    open_file = cache(lambda location: _WeightFile(path.parent / location))
    roots = model.graph, *(function.graph for function in model.functions.values())
    for graph in (graph for root in roots for graph in (root, *root.subgraphs())):
        for value in graph.initializers.values():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                value.const_value = _mapped(tensor, open_file(str(tensor.location)))
        for node in graph:
            for name, item in node.attributes.items():
                if isinstance(tensor := item.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, _mapped(tensor, open_file(str(tensor.location))))
    return model


def _mapped(tensor: ir.ExternalTensor, file: _WeightFile) -> ir.TensorProtocol:
    offset, size, dtype, shape = tensor.offset or 0, tensor.nbytes, tensor.dtype, tensor.shape
    if size <= SMALL_BYTES or dtype.bitwidth < 8:
        content = file.view(offset, size).tobytes() if size else b""
        return ir.tensor(onnx.TensorProto(name=tensor.name, data_type=dtype, dims=shape.numpy(), raw_data=content))
    return MappedTensor(
        lambda: ir.Tensor(file.view(offset, size).view(dtype.numpy()).reshape(shape.numpy()), dtype),
        dtype=dtype,
        shape=shape,
        name=tensor.name,
    )
