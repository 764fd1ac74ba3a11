"""The kernels that ONNX Runtime makes of a file, between and beside the Convs."""

import numpy as np
import onnx
import pytest

import quantmill
from quantmill.findings import VerificationError
from quantmill.graph.io.reader import read_model
from quantmill.settings import choice
from quantmill.stages.refine.borrowed_scales import borrow_activations
from quantmill.stages.verify.rules import check_rules
from tests.support.models import Case, model_from, normal, optimized_op_types, run, sqnr_db, target_of, weight

QUICK = dict(refine="none", search__floor_db=None)
NUMBERS = dict(root=np.float32(2**0.5), one=np.float32(1), half=np.float32(0.5))


def between_convs(body, **settings):
    text = f"g (float[N,8,6,6] x) => (float[] y) {{ a = Conv(x, w)  {body}  y = Conv(b, v) }}"
    model = model_from(text, w=2 * weight(8, 8, 1, 1), v=weight(8, 8, 1, 1, seed=1), **NUMBERS)
    case = Case(model, {"x": normal(64, 8, 6, 6)}, **settings)
    plan = case.calibrated()
    path = case.exported(plan)
    assert case.verified(plan, path).metrics["sqnr_db"] > 30
    return optimized_op_types(path), path


@pytest.mark.parametrize(
    "body",
    [
        "b = HardSwish(a)",
        "b = HardSigmoid<alpha=0.3, beta=0.4>(a)",
        "m = ReduceMean<axes=[-1,2]>(a)  g = HardSigmoid(m)  b = Mul(a, g)",
    ],
)
def test_these_stay_in_integers(body):
    kernels, _ = between_convs(body)
    assert (kernels.count("QuantizeLinear"), kernels.count("DequantizeLinear")) == (1, 1)


def test_an_override_finds_a_rewritten_op_by_its_type_in_the_source():
    kernels, _ = between_convs("b = HardSwish(a)", overrides=({"op_type": "HardSwish", "precision": "float"},))
    assert "HardSigmoid" in kernels and "QLinearMul" not in kernels


def test_a_target_with_its_own_rule_for_an_op_keeps_that_op():
    target = choice("target", "onnxruntime")
    target["rules"].append({"ops": ["HardSwish"], "ports": ["input", "output"]})
    _, path = between_convs("b = HardSwish(a)", target=target)
    assert "HardSwish" in [node.op_type for node in onnx.load(path).graph.node]


def test_a_gelu_between_integer_convs_is_still_fused():
    kernels, _ = between_convs("d = Div(a, root)  e = Erf(d)  s = Add(e, one)  m = Mul(a, s)  b = Mul(m, half)")
    assert "Gelu" in kernels and kernels.count("DequantizeLinear") == 2


def test_no_q_is_moved_before_a_float_max_pool():
    kernels, _ = between_convs("t = Tanh(a)  b = MaxPool<kernel_shape=[2,2]>(t)")
    assert kernels.index("MaxPool") < len(kernels) - 1 - kernels[::-1].index("QuantizeLinear")


def test_a_max_pool_after_the_last_conv_stays_in_integers():
    text = "g (float[N,8,6,6] x) => (float[] y) { a = Conv(x, w)  r = Relu(a)  y = MaxPool<kernel_shape=[2,2]>(r) }"
    case = Case(model_from(text, w=weight(8, 8, 1, 1)), {"x": normal(16, 8, 6, 6)})
    kernels = optimized_op_types(case.exported(case.calibrated()))
    assert kernels.index("NhwcMaxPool") < kernels.index("DequantizeLinear")


def test_static_products_add_no_kernel_each_for_their_scale():
    layers = " ".join(f"m{n} = MatMul(h{n}, w{n})  a{n} = Add(m{n}, b)  h{n + 1} = Tanh(a{n})" for n in range(5))
    weights = {f"w{n}": weight(16, 16, seed=n) for n in range(5)}
    model = model_from(f"g (float[N,4,16] h0) => (float[] h5) {{ {layers} }}", b=normal(16), **weights)
    case = Case(model, {"h0": normal(16, 4, 16)})
    kernels = optimized_op_types(case.exported(case.calibrated()))
    assert [kernels.count(op) for op in ("MatMulIntegerToFloat", "DequantizeLinear", "Mul")] == [5, 2, 0]


def recurrent(direction="forward", sides=1):
    text = f"""g (float[N,T,24] x) => (float[] y, float[] h, float[] c) {{
        t = Transpose<perm=[1,0,2]>(x)  y, h, c = LSTM<hidden_size=16, direction="{direction}">(t, w, r, b)
    }}"""
    constants = dict(w=normal(sides, 64, 24) / 5, r=normal(sides, 64, 16) / 4, b=normal(sides, 128) / 4)
    return model_from(text, **constants)


@pytest.mark.parametrize(
    ("direction", "sides", "settings"),
    [
        ("forward", 1, {}),
        ("bidirectional", 2, {}),
        ("bidirectional", 2, dict(target__weights__per_channel=False)),
        ("reverse", 1, dict(target="onnxruntime-avx2")),
        ("forward", 1, dict(precision="w4a8", target__edge_bits=None, train="lsq", train__steps=5)),
    ],
)
def test_an_lstm_gets_its_integer_kernel(direction, sides, settings, tmp_path):
    model, unseen = recurrent(direction, sides), {"x": normal(4, 30, 24)}
    result = quantmill.quantize(model, normal(64, 10, 24), output_dir=tmp_path, **QUICK | settings)
    assert "DynamicQuantizeLSTM" in optimized_op_types(result.model_path)
    assert result.metrics["integer_share"] == pytest.approx(100)
    assert sqnr_db(run(model, unseen)[0], run(result.model_path, unseen)[0]) > (15 if "precision" in settings else 33)


def test_a_static_calibration_leaves_an_lstm_without_dynamic_scales():
    case = Case(recurrent(), {"x": normal(32, 10, 24)})
    assert "LSTM" in optimized_op_types(case.exported(case.calibrated("mse")))


@pytest.mark.parametrize("method", ["auto", "minmax"])
@pytest.mark.parametrize("order", [1, -1])
def test_an_lstm_and_a_layer_with_the_same_input_keep_their_own_scales(method, order):
    nodes = ["y = LSTM<hidden_size=16>(t, w, r)", "z = MatMul(t, v)"][::order]
    text = f"g (float[N,T,24] x) => (float[] y, float[] z) {{ t = Transpose<perm=[1,0,2]>(x) {' '.join(nodes)} }}"
    model = model_from(text, w=normal(1, 64, 24), r=normal(1, 64, 16), v=normal(24, 8))
    case = Case(model, {"x": np.tanh(9 * normal(32, 6, 24))})
    plan = case.dispatched()
    borrow_activations(plan, case.calibrated(method))
    lstm, product = (plan.operations[name].inputs[0] for name in "YZ")
    assert lstm.policy.dynamic and product.rounds and not product.policy.dynamic


def test_an_lstm_with_lengths_only_stores_its_weights_small():
    text = """g (float[N,T,24] x, int32[N] lengths) => (float[] y) {
        t = Transpose<perm=[1,0,2]>(x)  y = LSTM<hidden_size=16>(t, w, r, "", lengths)
    }"""
    model = model_from(text, w=normal(1, 64, 24), r=normal(1, 64, 16))
    plan = Case(model, {"x": normal(32, 6, 24), "lengths": np.full(32, 3, np.int32)}).calibrated("auto")
    assert not plan.operations["Y"].reads_integers and plan.operations["Y"].inputs[2].rounds


def test_a_wrong_lstm_is_caught():
    case = Case(recurrent(), {"x": normal(32, 10, 24)})
    plan = case.calibrated("dynamic")
    model = onnx.load(path := case.exported(plan))
    (stored,) = (tensor for tensor in model.graph.initializer if tensor.name == "r_codes")
    stored.raw_data = onnx.numpy_helper.to_array(stored)[:, ::-1].tobytes()
    onnx.save(model, path)
    with pytest.raises(VerificationError, match="does not match the simulation"):
        case.verified(plan, path)


def test_the_pair_limit_of_an_lstm_is_checked():
    case = Case(recurrent(), {"x": normal(32, 10, 24)}, "onnxruntime-vnni")
    with pytest.raises(VerificationError, match="sum to more than 128"):
        check_rules(read_model(case.exported(case.calibrated("dynamic"))), target_of("onnxruntime"))


def test_the_file_has_no_annotations_but_the_users():
    model = recurrent()
    onnx.helper.set_metadata_props(model.graph.node[0], {"pkg.torch.onnx.stack_trace": "x" * 999, "owner": "me"})
    case = Case(model, {"x": normal(32, 10, 24)})
    graph = onnx.load(case.exported(case.calibrated())).graph
    assert not graph.value_info and [item.key for node in graph.node for item in node.metadata_props] == ["owner"]
