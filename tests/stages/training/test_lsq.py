import math

import pytest
import torch

from quantmill import LSQDelegator, TensorQuantizationConfig, TorchExecutor
from quantmill.numerics import NumberFormat, Policy
from quantmill.quantization import State
from tests.support.models import Case, images, residual_cnn, value_named

ASYMMETRIC = dict(bits=3, signed=False, symmetric=False)


@pytest.fixture(scope="module")
def case():
    return Case(residual_cnn(), images())


@pytest.fixture
def plan(case):
    return case.calibrated()


def config_with(scale=0.5, offset=0.0, **policy):
    config = TensorQuantizationConfig("a", Policy(**policy))
    config.activate(torch.tensor(scale), torch.tensor(offset))
    return config


def variable(plan, name):
    return plan.variable(value_named(plan, name))


def trained_parts(delegate):
    listed = delegate.trainable_tensors()
    parts = [
        name for name in ("parameter", "scale", "offset") if any(getattr(delegate, name) is item for item in listed)
    ]
    assert len(parts) == len(listed)
    return parts


@pytest.mark.parametrize(
    ("policy", "name", "switches", "expected"),
    [
        (ASYMMETRIC, "w1", {}, ["parameter", "scale", "offset"]),
        (ASYMMETRIC, "w1", dict(is_parameter_trainable=False), ["scale", "offset"]),
        (ASYMMETRIC, "w1", dict(is_scale_trainable=False), ["parameter", "offset"]),
        (ASYMMETRIC, "w1", dict(is_offset_trainable=False), ["parameter", "scale"]),
        (ASYMMETRIC, "x", {}, ["scale", "offset"]),
        ({}, "x", {}, ["scale"]),
        (dict(ASYMMETRIC, power_of_two=True), "x", {}, ["offset"]),
        (dict(format=NumberFormat.FLOAT8_E4M3), "w1", {}, ["parameter"]),
    ],
)
def test_the_three_switches(plan, policy, name, switches, expected):
    assert trained_parts(LSQDelegator(config_with(**policy), variable(plan, name), **switches)) == expected


def test_only_an_activated_root_with_a_scale_trains_it(plan):
    root = config_with(**ASYMMETRIC)
    initial, passive, overlapped = (TensorQuantizationConfig(name, root.policy) for name in "abc")
    passive.follow(root, State.PASSIVE)
    overlapped.follow(root, State.OVERLAPPED)
    dynamic = TensorQuantizationConfig("d", Policy(**ASYMMETRIC, dynamic=True))
    dynamic.activate()
    for config in (initial, passive, overlapped, dynamic, TensorQuantizationConfig.in_float("e", "why not")):
        assert trained_parts(LSQDelegator(config, variable(plan, "x"))) == []


@pytest.mark.parametrize(
    ("x", "y", "to_x", "to_scale", "to_offset"),
    [
        (0.65, 0.5, 1, 1 - 1.3, 0),  # In range.
        (2.6, 2.5, 1, 5 - 5.2, 0),  # Rounds to the top code, so still in range.
        (-2.0, -1.0, 0, 0 - 2, -0.5),
        (4.0, 2.5, 0, 7 - 2, -0.5),
    ],
)
def test_the_gradient_table(plan, x, y, to_x, to_scale, to_offset):
    config = config_with(0.5, 2.0, **ASYMMETRIC)
    delegate, tensor = LSQDelegator(config, variable(plan, "x")), torch.full((4,), x, requires_grad=True)
    result = delegate(tensor, config)
    result.sum().backward()
    assert (result.tolist(), tensor.grad.tolist()) == ([y] * 4, [to_x] * 4)
    assert delegate.scale.grad.item() == pytest.approx(4 * to_scale / math.sqrt(4 * 7), rel=1e-5)
    assert delegate.offset.grad.item() == 4 * to_offset


def test_each_channel_counts_its_own_elements(plan):
    config = config_with([1.0, 0.5], [0.0, 0.0], bits=4, axis=0)
    delegate = LSQDelegator(config, variable(plan, "x"))
    delegate(torch.tensor([[0.25, 9.0, -9.0], [0.1, 0.1, 0.1]]), config).sum().backward()
    assert delegate.scale.grad.tolist() == pytest.approx([(-0.25 + 7 - 8) / math.sqrt(21), -0.6 / math.sqrt(21)])


def test_a_port_that_borrows_the_scale_sends_it_a_scaled_gradient(plan):
    root = config_with(1.0, bits=4)
    borrower = TensorQuantizationConfig("b", root.policy)
    borrower.follow(root, State.PASSIVE)
    delegate = LSQDelegator(root, variable(plan, "x"))
    (delegate(torch.full((1,), 20.0), root).sum() + borrower.fake_quantize(torch.full((9,), 20.0)).sum()).backward()
    assert delegate.scale.grad.item() == pytest.approx(7 / math.sqrt(7) + 63 / math.sqrt(63))


def disturbed_delegates(plan):
    delegates = [LSQDelegator(port.config, plan.variable(port.value)) for port in plan.operations["C1"].ports()]
    with torch.no_grad():
        for delegate in delegates:
            for tensor in delegate.trainable_tensors():
                tensor.mul_(1.3)
    return delegates


def test_withdraw_restores_scales_offsets_weights_and_biases_exactly(case, plan):
    before, output = case.exported(plan).read_bytes(), TorchExecutor(plan).run(case.feed)["y"]
    delegates = disturbed_delegates(plan)
    assert not torch.equal(TorchExecutor(plan).run(case.feed)["y"], output)
    for delegate in delegates:
        delegate.withdraw()
    assert plan.tuned == {} and case.exported(plan).read_bytes() == before


def test_finalize_leaves_plain_tensors_and_the_float_weights_untouched(plan):
    activation, kernel, bias = plan.operations["C1"].inputs
    scale, offset, stored = activation.scale.item(), activation.offset.item(), variable(plan, "w1").stored_value.clone()
    bias_scale = bias.scale
    delegates = disturbed_delegates(plan)
    torch.testing.assert_close(bias.scale, bias_scale * 1.69, rtol=1e-5, atol=0)
    for delegate in delegates:
        delegate.finalize()
    assert (activation.scale.item(), activation.offset.item()) == (pytest.approx(1.3 * scale), round(1.3 * offset))
    assert torch.equal(variable(plan, "w1").value, stored * 1.3) and torch.equal(
        variable(plan, "w1").stored_value, stored
    )
    assert {type(tensor) for tensor in (*activation.encoding(), *kernel.encoding(), *plan.tuned.values())} == {
        torch.Tensor
    }


def test_a_scale_driven_below_zero_or_to_nan_ends_positive(plan):
    config = config_with([1.0, 1.0], [0.0, 0.0], axis=0)
    delegate = LSQDelegator(config, variable(plan, "x"))
    delegate.scale.data = torch.tensor([-1.0, float("nan")])
    delegate.finalize()
    assert (config.scale > 0).all()
