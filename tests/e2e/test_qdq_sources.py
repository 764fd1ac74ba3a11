"""Sources that already hold QDQ nodes: from QAT, from ONNX Runtime's quantizer, and from quantmill."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import quantization

import quantmill
from quantmill import InputError
from quantmill.graph import PreparedModel
from tests.support.models import images, model_from, normal, residual_cnn, run, sqnr_db, weight

DATA, FRESH = images(128), images(64, seed=9)


def as_written(model, feed):
    """Without the runtime's fusions, whose kernels saturate on some processors."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(content, options).run(None, feed)[0]


def scales_in(path):
    graph = onnx.load(path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    return {float(scale) for node in nodes for scale in constants[node.input[1]].flat}


def from_qat():
    """As PyTorch and Brevitas export: float weights, here of 4 bits by a Clip, and a Transpose after the pair."""
    return model_from(
        """g (float[N,32] x) => (float[N,8] y) {
            same = Identity(sx)  xq = QuantizeLinear(x, same, zero)  xd = DequantizeLinear(xq, sx, zero)
            wq = QuantizeLinear<axis=0>(w, sw, zeros)  narrow = Clip(wq, low, high)
            wd = DequantizeLinear<axis=0>(narrow, sw, zeros)  wt = Transpose(wd)
            h = MatMul(xd, wt)  r = Relu(h)  y = MatMul(r, v)
        }""",
        sx=np.float32(0.03),
        zero=np.int8(0),
        w=weight(16, 32),
        sw=np.linspace(0.03, 0.06, 16, dtype=np.float32),
        zeros=np.zeros(16, np.int8),
        low=np.int8(-7),
        high=np.int8(7),
        v=weight(16, 8),
    )


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "qnn", "tensorrt"])
def test_trained_scales_reach_the_file_of_any_target(target, tmp_path):
    result = quantmill.quantize(
        from_qat(), normal(1024, 32), data__samples=768, target=target, verify="none", output_dir=tmp_path
    )
    expected = np.float32([0.03, *np.linspace(0.03, 0.06, 16)]).tolist()
    assert set(expected) <= scales_in(result.model_path)
    assert any(note.startswith("2 of ") for note in result.notes)
    feed = {"x": normal(64, 32, seed=9)}
    assert sqnr_db(as_written(from_qat(), feed), as_written(result.model_path, feed)) > 30


@pytest.fixture(scope="module")
def from_ort(tmp_path_factory):
    """Its Relus are gone, and its weights and biases are stored as integers."""
    folder, batches = tmp_path_factory.mktemp("ort"), iter([DATA])
    onnx.save(residual_cnn(), folder / "float.onnx")
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(batches, None)})()
    options = dict(per_channel=True, activation_type=quantization.QuantType.QUInt8)
    quantization.quantize_static(folder / "float.onnx", folder / "qdq.onnx", reader, **options)
    assert "Relu" not in {node.op_type for node in onnx.load(folder / "qdq.onnx").graph.node}
    return folder / "qdq.onnx"


def test_another_quantizers_file_is_reproduced_where_the_target_can_hold_it(from_ort, tmp_path):
    result = quantmill.quantize(from_ort, DATA, target="onnxruntime-vnni", verify="none", output_dir=tmp_path)
    assert sqnr_db(as_written(from_ort, FRESH), as_written(result.model_path, FRESH)) > 42
    assert not any("Refinement" in note for note in result.notes)


def test_full_range_weights_become_safe_and_are_measured_against_the_unsaturated_source(from_ort, tmp_path):
    result = quantmill.quantize(from_ort, DATA, eval=FRESH, output_dir=tmp_path)
    served = sqnr_db(as_written(from_ort, FRESH), run(result.model_path, FRESH)[0])
    assert served > 30 and result.metrics["sqnr_db"] == pytest.approx(served, abs=0.1)


def test_it_trains_further_at_fewer_bits(from_ort, tmp_path):
    def sqnr(**train):
        given = dict(target="academic", precision="w3a4", refine="none", verify="none", output_dir=tmp_path)
        result = quantmill.quantize(from_ort, DATA, train=train, **given)
        return sqnr_db(as_written(from_ort, FRESH), run(result.model_path, FRESH)[0])

    assert sqnr(method="lsq", steps=60, scope="model", batch_size=32, weight_rate=0.01) > sqnr(method="none") + 1


@pytest.mark.parametrize("precision", ["w8a8", "w4a8", "w8a16"])
def test_our_own_file_comes_out_the_same_and_its_scales_survive_the_cache(precision, tmp_path):
    given = dict(precision=precision, verify="none", calibration="mse")
    first = quantmill.quantize(residual_cnn(), DATA, output_dir=tmp_path / "first", **given)
    second = quantmill.quantize(first.model_path, images(32, seed=5), output_dir=tmp_path / "second", **given)
    assert sqnr_db(run(first.model_path, FRESH)[0], run(second.model_path, FRESH)[0]) > 70
    second.plan.model.save(tmp_path / "stored")
    assert PreparedModel.load(tmp_path / "stored").encodings == second.plan.model.encodings != ()


@pytest.mark.parametrize("precision", ["w4", "w8"])
def test_our_own_file_with_transposed_blocks_loads_with_its_weights(precision, tmp_path):
    model = model_from("g (float[N,64] x) => (float[N,8] y) { y = Gemm<transB=1>(x, w) }", w=weight(8, 64))
    feed = {"x": normal(64, 64)}
    first = quantmill.quantize(model, feed, precision=precision, verify="none", output_dir=tmp_path)
    assert "Transpose" in {node.op_type for node in onnx.load(first.model_path).graph.node}
    loaded = quantmill.TorchExecutor(quantmill.prepare(first.model_path, feed)).run(feed, quantized=False)["y"]
    assert sqnr_db(as_written(first.model_path, feed), loaded) > 100


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("q = QuantizeLinear(x, s)  y = Cast<to=1>(q)", "are not just dequantized"),
        ("q = QuantizeLinear(x, s)  t = Transpose<perm=[0,1]>(q)  y = DequantizeLinear(t, s)", "does not undo"),
        ("m = ReduceMax<keepdims=0>(x)  q = QuantizeLinear(x, m)  y = DequantizeLinear(q, m)", "computes its scale"),
    ],
)
def test_what_cannot_be_taken_over_is_refused_with_its_cause(body, cause, tmp_path):
    model = model_from(f"g (float[N,4] x) => (float[N,4] y) {{ {body} }}", s=np.float32(0.1))
    with pytest.raises(InputError, match=f"already quantized.*{cause}.*Give the float model"):
        quantmill.quantize(model, normal(16, 4), output_dir=tmp_path)
