import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

from quantmill.numerics import NumberFormat, Policy, Rounding, extremes, fake_quantize, scale_from_range, valid_scale
from tests.support.models import run

VALUES = [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, -1.2, 1.7]
ROUNDED = {
    Rounding.HALF_EVEN: [-2, -2, 0, 0, 2, 2, 0, -1, 2],
    Rounding.HALF_UP: [-2, -1, 0, 1, 2, 3, 0, -1, 2],
    Rounding.HALF_DOWN: [-3, -2, -1, 0, 1, 2, 0, -1, 2],
    Rounding.HALF_TOWARD_ZERO: [-2, -1, 0, 0, 1, 2, 0, -1, 2],
    Rounding.HALF_AWAY_FROM_ZERO: [-3, -2, -1, 1, 2, 3, 0, -1, 2],
    Rounding.UP: [-2, -1, 0, 1, 2, 3, 1, -1, 2],
}
TYPES = {
    TensorProto.INT4: dict(bits=4),
    TensorProto.UINT4: dict(bits=4, signed=False),
    TensorProto.INT8: dict(bits=8),
    TensorProto.UINT8: dict(bits=8, signed=False),
    TensorProto.INT16: dict(bits=16),
    TensorProto.UINT16: dict(bits=16, signed=False),
    TensorProto.FLOAT8E4M3FN: dict(format=NumberFormat.FLOAT8_E4M3),
}


@pytest.mark.parametrize("rounding", Rounding)
def test_each_rounding_mode(rounding):
    result = fake_quantize(torch.tensor(VALUES), torch.tensor(1.0), torch.tensor(0.0), Policy(rounding=rounding))
    assert result.tolist() == ROUNDED[rounding]


@pytest.mark.parametrize(
    ("policy", "limits"),
    [
        (Policy(), (-128, 127)),
        (Policy(bits=4), (-8, 7)),
        (Policy(bits=2, signed=False), (0, 3)),
        (Policy(limits=(-127, 127)), (-127, 127)),
        (Policy(format=NumberFormat.FLOAT8_E4M3), (-448, 448)),
    ],
)
def test_ranges(policy, limits):
    assert (policy.qmin, policy.qmax) == limits
    assert Policy.from_dict(policy.to_dict()) == policy


@pytest.mark.parametrize(
    "fields",
    [
        dict(bits=1),
        dict(bits=20),
        dict(block_size=32),
        dict(axis=0, block_size=1),
        dict(axis=-1),
        dict(dynamic=True, axis=0),
        dict(limits=(-200, 127)),
        dict(limits=(3, 100)),
        dict(format=NumberFormat.FLOAT8_E4M3, symmetric=False),
        dict(format=NumberFormat.FLOAT8_E4M3, bits=4),
        dict(format=NumberFormat.FLOAT8_E4M3, rounding=Rounding.UP),
    ],
)
def test_impossible_policies_are_refused(fields):
    with pytest.raises(ValueError, match="Impossible policy"):
        Policy(**fields)


@pytest.mark.parametrize(
    ("policy", "low", "high", "scale", "offset"),
    [
        (Policy(signed=False, symmetric=False), -1.0, 4.1, 0.02, 50),
        (Policy(symmetric=False), -1.0, 4.1, 0.02, -78),
        (Policy(signed=False, symmetric=False), 1.0, 5.1, 0.02, 0),
        (Policy(), -1.0, 2.54, 0.02, 0),
        (Policy(bits=4), -4.0, 1.0, 0.5, 0),
        (Policy(bits=4, signed=False), 0.0, 3.0, 0.2, 0),
        (Policy(power_of_two=True), -1.0, 2.54, 1 / 32, 0),
        (Policy(power_of_two=True), -4.0, 0.0, 1 / 32, 0),
    ],
)
def test_scale_from_range(policy, low, high, scale, offset):
    found = scale_from_range(torch.tensor(low), torch.tensor(high), policy)
    assert (found[0].item(), found[1].item()) == (pytest.approx(scale), offset)


def test_every_scale_and_every_product_of_two_is_finite_and_positive():
    scales = valid_scale(torch.tensor([0.0, -1.0, float("nan"), float("inf"), 1e-45, 3e38]), Policy())
    products = torch.outer(scales, scales)
    assert products.isfinite().all() and (products >= torch.finfo(torch.float32).tiny).all()


def test_extremes_by_channel_and_by_ragged_block():
    tensor = torch.tensor([[1.0, -2, 3, 4, -5], [6, 7, -8, 9, 10]])
    assert [side.tolist() for side in extremes(tensor, Policy(axis=0))] == [[-5, -8], [4, 10]]
    assert extremes(tensor, Policy(axis=1, block_size=2))[1].tolist() == [[1, 4, 0], [7, 9, 10]]


def runtime_round_trip(values, scale, offset, dtype, policy):
    attributes = {
        key: value for key, value in dict(axis=policy.axis, block_size=policy.block_size).items() if value is not None
    }
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], **attributes),
    ]
    constants = [
        onnx.numpy_helper.from_array(scale, "s"),
        helper.make_tensor("z", dtype, offset.shape, offset.flatten().tolist()),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, values.shape) for name in "xy")
    graph = helper.make_graph(nodes, "g", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return run(model, {"x": values}, optimize=False)[0]


@pytest.mark.parametrize("dtype", TYPES, ids=TensorProto.DataType.Name)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32 - 1),
    granularity=st.sampled_from([(None, None), (0, None), (1, None), (1, 16)]),
    exponent=st.integers(-20, 10),
    exact_ties=st.booleans(),
)
def test_fake_quantization_equals_the_runtime_bit_for_bit(dtype, seed, granularity, exponent, exact_ties):
    generator, (axis, block_size) = np.random.default_rng(seed), granularity
    is_float = "format" in TYPES[dtype]
    policy = Policy(**TYPES[dtype], symmetric=is_float, axis=axis, block_size=block_size)
    shape = () if axis is None else (6, 3) if block_size else ((6, 40)[axis],)
    scale = np.asarray(2.0**exponent * (np.ones(shape) if exact_ties else generator.uniform(1, 2, shape)), np.float32)
    offset = np.zeros(shape, int) if is_float else np.asarray(generator.integers(policy.qmin, policy.qmax + 1, shape))
    spread = [
        np.repeat(part, 16, 1)[:, :40] if block_size else part[:, None] if axis == 0 else part
        for part in (scale, offset)
    ]
    # Halves of a step, also beyond both ends, and their neighbours in float32.
    halves = generator.integers(2 * policy.qmin - 6, 2 * policy.qmax + 7, (6, 40)) / 2
    values = ((halves - spread[1]) * spread[0]).astype(np.float32)
    values[2:4] = np.nextafter(values[2:4], generator.choice(np.float32([-np.inf, np.inf]), (2, 40)))
    values[4] *= generator.uniform(-1.5, 1.5, 40).astype(np.float32)

    ours = fake_quantize(torch.from_numpy(values), torch.from_numpy(scale), torch.from_numpy(offset).float(), policy)
    theirs = runtime_round_trip(values, scale, offset, dtype, policy)
    np.testing.assert_array_equal(ours.numpy().view(np.uint32), theirs.view(np.uint32))
