"""Native ops against ONNX Runtime, with attributes and optional inputs mixed at random."""

import numpy as np
import pytest
import torch

from quantmill import ops
from tests.ops.running import assert_same, one_node, output_names, run_in_runtime, run_in_torch, runner_for
from tests.ops.variants import VARIANTS


@pytest.mark.parametrize("name", VARIANTS)
def test_native_op_equals_the_runtime(name, fallbacks):
    for seed in range(60):
        model, feed = VARIANTS[name](seed)
        assert_same(run_in_torch(model, feed), run_in_runtime(model, feed), atol=1e-4)
    assert not fallbacks


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", VARIANTS)
def test_half_precision_stays_half_and_close(name, dtype):
    for seed in range(12):
        model, feed = VARIANTS[name](seed)
        exact = {"x1", "x2"} if name == "resize" else set()
        tensors = {key: ops.to_torch(array) for key, array in feed.items()}
        halves = {key: x.to(dtype) for key, x in tensors.items() if x.is_floating_point() and key not in exact}
        actual = runner_for(model).run(tensors | halves, output_names(model))[0]
        expected = runner_for(model).run(tensors | {key: x.float() for key, x in halves.items()}, ["y0"])[0]
        assert actual.dtype == (dtype if expected.is_floating_point() else expected.dtype)
        assert (actual.double() - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.double().norm()


@pytest.mark.parametrize("window", [{"kernel_shape": [1], "strides": [3]}, {"kernel_shape": [2], "dilations": [2]}])
def test_pools_that_the_runtime_pads_its_own_way_follow_it(window):
    model, feed = one_node("AveragePool", [np.arange(9, dtype=np.float32)[None, None]], auto_pad="SAME_UPPER", **window)
    assert_same(run_in_torch(model, feed), run_in_runtime(model, feed))


NO_BOXES, NO_IMAGES, TINY = (
    np.ones((0, 4), np.float32),
    np.ones((0, 4, 4, 4), np.float32),
    np.ones((1, 1, 2, 2), np.float32),
)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("ReduceMean", [NO_BOXES, [0]], {}),
        ("ReduceMax", [NO_BOXES, [1]], {}),
        ("Reshape", [NO_BOXES, [-1, 2, 2]], {}),
        ("Slice", [NO_BOXES, [-1], [-99], [0], [-1]], {}),
        ("GatherND", [NO_BOXES, np.zeros((0, 1), np.int64)], {}),
        ("SpaceToDepth", [NO_IMAGES], {"blocksize": 2}),
        ("Resize", [NO_IMAGES, None, np.float32([1, 1, 2, 2])], {"mode": "linear"}),
        ("MaxPool", [TINY], {"kernel_shape": [3, 3], "strides": [2, 2]}),
        ("AveragePool", [TINY], {"kernel_shape": [3, 3], "strides": [2, 2]}),
        ("AveragePool", [TINY], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
    ],
)
def test_empty_and_tiny_inputs_equal_the_runtime(op_type, inputs, attributes):
    model, feed = one_node(op_type, inputs, **attributes)
    assert_same(run_in_torch(model, feed), run_in_runtime(model, feed))
