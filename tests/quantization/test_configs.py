import json

import onnx_ir as ir
import pytest
import torch

from quantmill import OperationQuantizationConfig, TensorQuantizationConfig
from quantmill.errors import InputError
from quantmill.numerics import Policy
from quantmill.quantization import Plan, Platform, State
from tests.support.models import Case, images, model_from, normal, residual_cnn, run, value_named, weight

X = torch.tensor([0.26, -0.74])
ON_THE_GRID = [0.5, -0.5]


def activated(name="root", scale=0.5, **policy):
    config = TensorQuantizationConfig(name, Policy(**policy))
    config.activate(torch.tensor(scale))
    return config


def follower(root, state, name="follower"):
    config = TensorQuantizationConfig(name, root.policy)
    config.follow(root, state)
    return config


def test_initial_has_no_scale_and_does_not_round():
    config = TensorQuantizationConfig("a", Policy())
    assert (config.state, config.scale, config.dominated_by) == (State.INITIAL, None, config)
    assert config.fake_quantize(X) is X


def test_activated_rounds_with_its_own_scale():
    assert activated().fake_quantize(X).tolist() == ON_THE_GRID


def test_passive_rounds_with_the_current_scale_of_its_root():
    root = activated()
    config = follower(root, State.PASSIVE)
    assert config.fake_quantize(X).tolist() == ON_THE_GRID
    root.activate(torch.tensor(0.25))
    assert config.fake_quantize(X).tolist() == [0.25, -0.75]
    with pytest.raises(ValueError, match="does not own"):
        config.activate(torch.tensor(1.0))


def test_overlapped_has_its_roots_scale_but_does_not_round():
    config = follower(activated(), State.OVERLAPPED)
    assert config.scale == 0.5 and config.fake_quantize(X) is X


def test_fp32_has_a_reason_and_no_scale():
    config = TensorQuantizationConfig.in_float("a", "it is a mask")
    assert (config.state, config.reason, config.scale) == (State.FP32, "it is a mask", None)
    assert config.fake_quantize(X) is X


def test_a_bias_scale_is_never_stale():
    activation, kernel = activated("x", 0.5), activated("w", [2.0, 4.0], axis=0)
    bias = TensorQuantizationConfig("b", Policy(bits=32, axis=0))
    bias.derive_from(activation, kernel)
    assert (bias.state, bias.scale.tolist()) == (State.PASSIVE, [1, 2])
    activation.activate(torch.tensor(0.25))
    assert bias.scale.tolist() == [0.5, 1]


def test_followers_move_with_their_root():
    first, second = activated("first", 1.0), activated("second", 2.0)
    config = follower(first, State.PASSIVE)
    first.follow(second, State.PASSIVE)
    assert config.dominated_by is second and config.scale == 2


def test_cycles_and_incompatible_policies_are_errors():
    root = activated()
    config = follower(root, State.PASSIVE)
    for other in (config, root):
        with pytest.raises(ValueError, match="cycle"):
            root.follow(other, State.PASSIVE)
    with pytest.raises(ValueError, match="incompatible"):
        TensorQuantizationConfig("narrow", Policy(bits=4)).follow(root, State.PASSIVE)


def test_a_dynamic_config_rounds_as_the_runtime_does():
    config = TensorQuantizationConfig("a", Policy(signed=False, symmetric=False, dynamic=True))
    config.activate()
    model = model_from(
        "g (float[N] x) => (float[N] y) { q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }"
    )
    for values in (normal(100), 50 * normal(30) + 20):
        assert config.fake_quantize(torch.from_numpy(values)).tolist() == run(model, {"x": values})[0].tolist()


def add_node():
    return ir.node("Add", [ir.val("a"), ir.val("b")], name="add")


def test_an_operation_checks_type_and_arity():
    with pytest.raises(TypeError, match="TensorQuantizationConfig"):
        OperationQuantizationConfig(add_node(), [activated(), Policy()], [activated()])
    with pytest.raises(ValueError, match="2 inputs and 1 outputs"):
        OperationQuantizationConfig(add_node(), [activated()], [activated()])


def test_an_operation_iterates_inputs_then_outputs_and_copies():
    outside, output = activated("outside"), activated("out", 2.0)
    inputs = [follower(outside, State.OVERLAPPED, "in0"), follower(output, State.PASSIVE, "in1")]
    operation = OperationQuantizationConfig(add_node(), inputs, [output], is_active=False)
    twin = operation.copy()
    assert [(config.id, config.state, config.policy) for config in twin] == [
        ("in0", State.OVERLAPPED, Policy()),
        ("in1", State.PASSIVE, Policy()),
        ("out", State.ACTIVATED, Policy()),
    ]
    assert not twin.is_active
    assert twin.inputs[0].dominated_by is outside and twin.inputs[1].dominated_by is twin.outputs[0]
    twin.outputs[0].scale.mul_(3)
    assert (twin.inputs[1].scale, output.scale) == (6, 2)


def test_a_plan_survives_saving_whole(tmp_path):
    case = Case(residual_cnn(), images())
    plan = case.calibrated()
    plan.tuned["b1"] = torch.arange(8.0)
    plan.save(tmp_path)
    loaded = Plan.load(tmp_path, case.model)
    assert (loaded.platforms, loaded.reasons) == (plan.platforms, plan.reasons)
    assert case.exported(loaded).read_bytes() == case.exported(plan).read_bytes()
    for ours, theirs in zip(loaded.ports(), plan.ports(), strict=True):
        assert ours.config.to_dict() == theirs.config.to_dict()


def test_encodings_from_a_later_release_are_refused(tmp_path):
    (tmp_path / "encodings.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        Plan.load(tmp_path, None)


def test_a_variable_sees_each_use():
    model = model_from(
        """g (float[N,4,2,2] x) => (float[N,4,2,2] y, float[N,4,2,2] t, int64[4] s) {
            c = Conv(x, w)  m = Mul(c, c)  y = Conv(m, v)  t = Tanh(c)  s = Shape(c)
        }""",
        w=weight(4, 4, 1, 1, seed=1),
        v=weight(4, 4, 1, 1, seed=2),
    )
    plan = Case(model, {"x": normal(32, 4, 2, 2)}).calibrated()
    variable = plan.variable(value_named(plan, "c"))
    assert variable.source_op_config is plan.operations["C"].outputs[0]
    assert variable.source_op_platform is Platform.QUANTIZED
    assert variable.dest_op_configs == [*plan.operations["M"].inputs, None, None]
    assert variable.dest_op_platforms == [Platform.QUANTIZED, Platform.QUANTIZED, Platform.FLOAT, Platform.SHAPE]
    assert variable.stored_value is None

    parameter = plan.variable(value_named(plan, "w"))
    plan.tuned["w"] = torch.zeros(4, 4, 1, 1)
    assert (parameter.source_op_config, parameter.source_op_platform) == (None, None)
    assert parameter.stored_value.tolist() == weight(4, 4, 1, 1, seed=1).tolist()
    assert not parameter.value.any()
