"""A model without its large weights, which fits in a protobuf whatever the model's size."""

import onnx
import onnx_ir as ir
import onnxruntime as ort

from quantmill import ort_session
from quantmill.graph.io.writer import is_large, to_proto
from quantmill.graph.nodes import name_of

_NUMPY_KINDS = "fiub"


def skeleton_of(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """Return the model with its large weights turned into inputs, and those weights by name."""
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
    return dtype.numpy().kind in _NUMPY_KINDS and dtype.numpy().type.__module__ == "numpy"


def lean_options(*, optimize: bool = False, threads: int = 0) -> ort.SessionOptions:
    """Return options for a session that runs once, and so should hold no second copy of anything."""
    options = ort_session.session_options(optimize=optimize, threads=threads)
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    return options
