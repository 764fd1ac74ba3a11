"""Clones models, and serializes them for a file or an ONNX Runtime session without copying large weights."""

import copy
import errno
import os
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime as ort

from quantmill import ort_session
from quantmill.graph.io import protos
from quantmill.graph.io.reader import SMALL_BYTES
from quantmill.graph.nodes import all_values, name_of

SINGLE_FILE_LIMIT = 2**30  # Half of protobuf's limit, since writing one file takes three times its size in memory.
_PAGE_BYTES = 4096  # Weights are memory-mapped, and an unaligned one would have to be copied.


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
    tensors = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    if sum(tensor.nbytes for tensor in tensors if tensor is not None and is_large(tensor)) > single_file_limit:
        model = _with_external_data(model, path.with_name(path.name + ".data"))
    path.write_bytes(to_proto(model).SerializeToString(deterministic=True))


def _with_external_data(model: ir.Model, path: Path) -> ir.Model:
    try:
        return ir.external_data.unload_from_model(
            clone_model(model),
            path.parent,
            path.name,
            size_threshold_bytes=SMALL_BYTES + 1,
            alignment=_PAGE_BYTES,
            align_threshold=0,
        )
    except OSError as error:
        if error.errno is None:  # numpy reports a short write without its cause.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        raise


def is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > SMALL_BYTES


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    protos.restore_map_types(proto)
    return proto


def skeleton_of(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """Return the model with its large weights turned into inputs, so that it fits a protobuf, and those weights."""
    clone = model.clone()
    weights = {}
    for value in list(clone.graph.initializers.values()):
        tensor = value.const_value
        if tensor is not None and is_large(tensor) and is_feedable(tensor.dtype):
            weights[name_of(value)] = tensor
            del clone.graph.initializers[name_of(value)]
            value.const_value = None
            clone.graph.inputs.append(value)
    return to_proto(clone), weights


def is_feedable(dtype: ir.DataType) -> bool:
    """Tell whether ONNX Runtime exchanges this type as a plain numpy array."""
    return dtype.numpy().kind in "fiub" and dtype.numpy().type.__module__ == "numpy"


def lean_options(*, optimize: bool = False, threads: int = 0) -> ort.SessionOptions:
    """Return options for a session that runs once, and so should hold no second copy of anything."""
    options = ort_session.session_options(optimize=optimize, threads=threads)
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options
