"""Runs a model proto through the executor, and through ONNX Runtime for comparison."""

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx import helper, numpy_helper

from quantmill import ops
from quantmill.executor.runner import GraphRunner
from quantmill.ort_session import open_session, session_options

CPU = torch.device("cpu")


def runner_for(proto, device=CPU):
    """Float weights go to the device; other constants stay on the host, as shape arithmetic does."""

    def parameter(value):
        tensor = ops.to_torch(value.const_value)
        is_shape = any(ops.roles_of(node)[index] is ops.Role.SHAPE for node, index in value.uses())
        is_weight = isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and not is_shape
        return tensor.to(device) if is_weight else tensor

    return GraphRunner(ir.from_proto(proto), device, parameter)


def output_names(proto):
    return [output.name for output in proto.graph.output]


def run_in_torch(proto, feed):
    tensors = {name: ops.to_torch(array) for name, array in feed.items()}
    return ops.to_numpy(runner_for(proto).run(tensors, output_names(proto)))


def run_in_runtime(proto, feed):
    return open_session(proto.SerializeToString(), session_options(optimize=False, threads=1)).run(None, feed)


def one_node(op_type, inputs, *, outputs=1, opset=21, domain="", **attributes):
    """Return a model of one node, and its feed. An input of None is absent."""
    names = ["" if array is None else f"x{index}" for index, array in enumerate(inputs)]
    feed = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    node = helper.make_node(op_type, names, [f"y{index}" for index in range(outputs)], domain=domain, **attributes)
    declared = [
        helper.make_tensor_value_info(name, numpy_helper.from_array(array).data_type, array.shape)
        for name, array in feed.items()
    ]
    graph = helper.make_graph([node], op_type, declared, [*map(helper.make_empty_tensor_value_info, node.output)])
    opsets = [helper.make_opsetid(name, version) for name, version in {domain: 1, "": opset}.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def from_text(graph_text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> {graph_text}')


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Equal in type and shape, and close in value."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, list | tuple):
        assert isinstance(actual, list)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other, rtol, atol)
    elif expected.dtype.kind in "OSU":
        assert actual.astype(str).tolist() == expected.astype(str).tolist()
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=atol)
