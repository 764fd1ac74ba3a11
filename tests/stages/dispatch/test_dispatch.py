import numpy as np
import pytest

from quantmill.errors import InputError
from quantmill.quantization import Platform, State
from quantmill.stages.calibration import observed_tensors
from tests.support.models import Case, images, model_from, normal, residual_cnn, run, sqnr_db, weight


def states(plan, name):
    return [config.state.name for config in plan.operations[name]]


def test_the_states_of_a_residual_network():
    plan = Case(residual_cnn(), images()).calibrated()
    assert {name: states(plan, name) for name in plan.operations} == {
        "C1": ["ACTIVATED", "ACTIVATED", "PASSIVE", "OVERLAPPED"],
        "R1": ["OVERLAPPED", "ACTIVATED"],
        "P": ["OVERLAPPED", "OVERLAPPED"],
        "C2": ["OVERLAPPED", "ACTIVATED", "PASSIVE", "ACTIVATED"],
        "A": ["OVERLAPPED", "OVERLAPPED", "OVERLAPPED"],
        "R2": ["OVERLAPPED", "ACTIVATED"],
        "M": ["OVERLAPPED", "ACTIVATED"],
        "F": ["OVERLAPPED", "OVERLAPPED"],
        "Y": ["OVERLAPPED", "ACTIVATED", "PASSIVE", "FP32"],
    }
    assert [name for name, operation in plan.operations.items() if not operation.is_active] == ["P", "F"]
    assert plan.operations["C2"].inputs[0].dominated_by is plan.operations["R1"].outputs[0]
    assert observed_tensors(plan) == ["c2", "m", "r1", "r2", "x"]


def test_no_stage_touches_the_graph_or_the_plan_that_it_is_given():
    case = Case(residual_cnn(), images())
    before = str(case.model.ir)
    case.exported(case.calibrated("auto"))
    assert str(case.model.ir) == before and "QuantizeLinear" not in before


def test_academic_rounds_only_the_inputs_of_layers_with_the_edges_at_8_bits():
    plan = Case(residual_cnn(), images(), "academic", "w3a5").calibrated()
    widths = {
        name: [config.policy.bits if config.rounds else None for config in operation]
        for name, operation in plan.operations.items()
    }
    assert widths == {"C1": [8, 8, None, None], "C2": [5, 3, None, None], "Y": [8, 8, None, None]}


@pytest.mark.parametrize(
    ("widths", "precision", "bits"),
    [
        ((32, 32, 512, 32, 2), "w4a8", [8, 4, 4, 8]),
        ((512, 32, 512, 32, 2), "w4a8", [4, 4, 4, 8]),
        ((32, 32, 32), "w4a8", [4, 4]),
        ((512, 32, 16, 32, 512, 64), "w4a8", [4, 8, 8, 4, 4]),
        ((32, 32, 512, 32, 2), "w4", [4, 4, 4, 4]),
    ],
)
def test_onnxruntime_keeps_8_bits_for_small_edges_and_the_smallest_layers_but_not_in_blocks(widths, precision, bits):
    lines = " ".join(f"h{index + 1} = MatMul(h{index}, w{index})" for index in range(len(bits)))
    text = f"g (float[N,{widths[0]}] h0) => (float[N,{widths[-1]}] h{len(bits)}) {{ {lines} }}"
    model = model_from(
        text, **{f"w{index}": weight(*widths[index : index + 2], seed=index) for index in range(len(bits))}
    )
    plan = Case(model, {"h0": normal(16, widths[0])}, precision=precision).dispatched()
    assert [operation.inputs[1].policy.bits for operation in plan.operations.values()] == bits


@pytest.mark.parametrize("floating", ["", "B", "C"])
def test_neither_a_table_nor_an_override_takes_the_room_of_the_last_layer(floating):
    text = """g (int64[N,4] x) => (float[N,4,42] y) {
        a = Gather(table, x)  b = MatMul(a, u)  c = MatMul(b, v)  y = MatMul(c, w)
    }"""
    model = model_from(text, table=normal(40, 32), u=weight(32, 200), v=weight(200, 32), w=weight(32, 42))
    overrides = ({"name": floating},) if floating else ()
    plan = Case(model, {"x": np.arange(64).reshape(16, 4) % 40}, precision="w4a8", overrides=overrides).dispatched()
    bits = {name: operation.inputs[1].policy.bits for name, operation in plan.operations.items() if name != "A"}
    assert bits == {name: width for name, width in dict(B=4, C=4, Y=8).items() if name != floating}


def test_two_readers_of_a_float_tensor_share_one_scale():
    model = model_from(
        "g (float[N,8] x) => (float[N,8] y, float[N,8] z) { y = MatMul(x, w) z = MatMul(x, v) }",
        w=weight(8, 8, seed=1),
        v=weight(8, 8, seed=2),
    )
    plan = Case(model, {"x": normal(32, 8)}).calibrated()
    second = plan.operations["Z"].inputs[0]
    assert (second.state, second.dominated_by) == (State.PASSIVE, plan.operations["Y"].inputs[0])


def chip(*rules):
    layer = {"ops": ["Conv"], "ports": ["input", "weight", "bias", "output"]}
    activations = {"symmetric": False, "signed": False}
    return {"name": "chip", "precisions": ["w8a8"], "activations": activations, "rules": [layer, *rules]}


def test_same_as_output_makes_one_group_whose_observer_sees_every_member():
    model = model_from(
        """g (float[N,1,1,1] x) => (float[N,1,1,1] y) {
            a = Conv(x, up)  b = Conv(x, down)  s = Add(a, b)  y = Conv(s, one)
        }""",
        **{name: np.full((1, 1, 1, 1), value, np.float32) for name, value in dict(up=4, down=-1.1, one=1).items()},
    )
    target = chip({"ops": ["Add"], "ports": ["input", "output"], "constraint": "same_as_output"})
    plan = Case(model, {"x": np.ones((32, 1, 1, 1), np.float32)}, target).calibrated()
    root = plan.operations["S"].outputs[0]
    for name in "AB":
        assert (plan.operations[name].outputs[0].state, plan.operations[name].outputs[0].dominated_by) == (
            State.PASSIVE,
            root,
        )
    assert (root.scale.item(), root.offset.item()) == (pytest.approx(5.1 / 255), 55)


def test_a_fixed_range_ignores_the_data():
    model = model_from(
        "g (float[N,3,8,8] x) => (float[N,3,8,8] y) { c = Conv(x, w) s = Sigmoid(c) y = Conv(s, v) }",
        w=weight(3, 3, 1, 1) / 10,
        v=weight(3, 3, 1, 1, seed=1),
    )
    case = Case(model, images(), chip({"ops": ["Sigmoid"], "ports": ["input", "output"], "fixed_range": [0, 1]}))
    plan = case.calibrated()
    assert plan.operations["S"].outputs[0].scale.item() == pytest.approx(1 / 255)
    assert sqnr_db(run(model, case.feed)[0], run(case.exported(plan), case.feed)[0]) > 30


def test_a_later_override_wins_and_its_neighbours_adapt():
    overrides = ({"op_type": "Conv", "precision": "w4a8"}, {"name": "C2*", "precision": "float"})
    plan = Case(residual_cnn(), images(), overrides=overrides).dispatched()
    assert plan.operations["C1"].inputs[1].policy.bits == 4
    assert plan.operations["Y"].inputs[1].policy.bits == 8
    assert (plan.platforms["C2"], plan.reasons["C2"]) == (Platform.FLOAT, "an override keeps it in float")
    assert plan.platforms["A"] is Platform.FLOAT


@pytest.mark.parametrize(
    ("override", "message"),
    [({"name": "C11"}, "Did you mean C1"), ({"op_type": "Gem"}, "Did you mean Gemm"), ({"name": "*"}, "Nothing would")],
)
def test_overrides_that_match_nothing_or_leave_nothing_are_errors(override, message):
    with pytest.raises(InputError, match=message):
        Case(residual_cnn(), images(), overrides=(override,)).dispatched()


def test_an_override_cannot_round_what_must_stay_exact():
    model = model_from(
        """g (float[N,8] x) => (float[N,8] y, float[N,1] z) {
            y = MatMul(x, w)  position = MatMul(x, v)  i = Cast<to=7>(position)  z = Gather(table, i)
        }""",
        w=weight(8, 8),
        v=weight(8, 1),
        table=normal(64),
    )
    plan = Case(model, {"x": normal(32, 8)}, overrides=({"op_type": "MatMul", "precision": "w4a8"},)).dispatched()
    assert (plan.platforms["Y"], plan.platforms["POSITION"]) == (Platform.QUANTIZED, Platform.SHAPE)


def test_layers_before_a_ranking_are_quantized():
    model = model_from(
        "g (float[N,8] x) => (float[N,1] y) { s = MatMul(x, w) i = ArgMax<axis=1>(s) y = Gather(table, i) }",
        w=weight(8, 8),
        table=normal(8),
    )
    assert Case(model, {"x": normal(32, 8)}).dispatched().platforms["S"] is Platform.QUANTIZED


@pytest.mark.parametrize(("activation", "reads_integers"), [("Relu", True), ("Tanh", False)])
def test_a_depthwise_conv_between_float_ops_only_stores_its_weights_small(activation, reads_integers):
    text = f"""g (float[N,3,8,8] x) => (float[N,3,8,8] y) {{
        a = Conv(x, w)  b = {activation}(a)  d = Conv<group=3>(b, depthwise)  e = {activation}(d)  y = Conv(e, v)
    }}"""
    model = model_from(text, w=weight(3, 3, 1, 1), depthwise=normal(3, 1, 1, 1), v=weight(3, 3, 1, 1, seed=1))
    layer = Case(model, images()).calibrated().operations["D"]
    assert layer.reads_integers is reads_integers and layer.inputs[1].rounds
