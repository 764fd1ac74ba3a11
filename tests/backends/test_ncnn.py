"""Files of target=ncnn in the real ncnn."""

import importlib.util

import numpy as np
import pytest

import quantmill
from quantmill import TorchExecutor
from quantmill.errors import InputError
from tests.support.models import images, model_from, normal, residual_cnn, run, sqnr_db, weight

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("pnnx"), reason="needs the ncnn extra")
QUICK = dict(target="ncnn", calibration="minmax", refine="none")


def test_the_files_hold_our_weights_and_scales_and_give_the_simulation(tmp_path):
    import ncnn

    result = quantmill.quantize(residual_cnn(), images(), target="ncnn", output_dir=tmp_path)
    assert result.metrics["integer_layers"] == 3 and result.metrics["integer_share"] == 100
    assert result.metrics["speedup"] > 0 and any("latency come from ncnn" in note for note in result.notes)
    photo = images(1, seed=5)["x"]
    with ncnn.Net() as net:
        assert not net.load_param(str(tmp_path / "ncnn/model.param"))
        assert not net.load_model(str(tmp_path / "ncnn/model.bin"))
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(photo[0]).clone())
            served = np.array(extractor.extract("out0")[1])
    assert sqnr_db(TorchExecutor(result.plan).run({"x": photo})["y"][0], served) > 80
    table = [np.float32(line.split()[1:]) for line in (tmp_path / "ncnn/model.table").read_text().splitlines()]
    layers = [result.plan.operations[name] for name in ("C1", "C2", "Y")]
    for reciprocals, config in zip(table, [layer.inputs[port] for port in (1, 0) for layer in layers], strict=True):
        np.testing.assert_allclose(reciprocals * config.scale.numpy(), 1, rtol=1e-6)


def test_each_kind_of_layer_matches_the_simulation_at_any_size(tmp_path):
    text = """g (float[N,4,10,W] x, float[N,5,16] v) => (float[N,8,A,B] y, float[N,5,8] z) {
        focus = Slice(x, one, end, rows, two)  first = Conv<pads=[1,1,1,1]>(focus, w1, b)  r = Relu(first)
        grouped = Conv<group=2>(r, w2)  depthwise = Conv<group=8, pads=[1,1,1,1]>(grouped, w3, b)
        kept = Conv(depthwise, w4)  p = PRelu(kept, slope)  again = Conv(p, w4)  y = ConvTranspose(again, w5, b)
        n = LayerNormalization(v, gain, gain)  m = MatMul(n, w6)  z = Add(m, b)
    }"""
    shapes = dict(w1=(8, 4, 3, 3), w2=(8, 4, 1, 1), w3=(8, 1, 3, 3), w4=(8, 8, 1, 1), w5=(8, 8, 2, 2), w6=(16, 8))
    constants = {name: weight(*shape) for name, shape in shapes.items()}
    constants |= {name: np.int64([number]) for name, number in dict(one=1, end=1 << 40, rows=2, two=2).items()}
    model = model_from(text, b=normal(8), slope=normal(8, 1, 1), gain=normal(16), **constants)
    data = {"x": normal(64, 4, 10, 7), "v": normal(64, 5, 16)}
    result = quantmill.quantize(model, data, overrides=[{"name": "KEPT"}], output_dir=tmp_path, **QUICK)
    assert result.metrics["integer_layers"] == 5 and result.metrics["simulation_sqnr_db"] > 55
    assert " 8=102" in (tmp_path / "ncnn/model.param").read_text()


def test_a_layer_with_no_int8_form_stays_in_float_with_the_reason(tmp_path):
    text = "g (float[N,4,9] x) => (float[N,8,3] y) { c = Conv(x, w)  y = MatMul(c, v) }"
    model = model_from(text, w=weight(8, 4, 2), v=weight(8, 3))
    result = quantmill.quantize(model, normal(64, 4, 9), output_dir=tmp_path, **QUICK)
    assert "only for 2-D convolutions" in result.plan.reasons["C"] and result.metrics["integer_layers"] == 1


def test_an_op_that_does_not_convert_is_named_before_calibration(tmp_path, monkeypatch):
    monkeypatch.setattr("quantmill.stages.calibration.collect_statistics", None)
    text = "g (float[N,3,8,8] x) => (float[N,4,8,8] y) { c = Conv(x, w)  y = Hardmax(c) }"
    with pytest.raises(InputError, match=r"ncnn has no layer for Hardmax \('Y'\)"):
        quantmill.quantize(model_from(text, w=weight(4, 3, 1, 1)), images(), output_dir=tmp_path, **QUICK)


def test_centering_gains_a_bit_after_a_relu_and_leaves_the_float_model_as_it_was(tmp_path):
    text = """g (float[N,8,6,6] x) => (float[N,8,3,3] y) {
        r = Relu(x)  c = Conv<pads=[1,1,0,0], strides=[2,2], group=8>(r, w)  s = Relu(c)  y = Conv(s, v, b)
    }"""
    model, data = model_from(text, w=weight(8, 1, 3, 3), v=weight(8, 8, 1, 1), b=normal(8)), normal(160, 8, 6, 6)
    settings = dict(target="ncnn", calibration="minmax", output_dir=tmp_path)
    plain, centered = (quantmill.quantize(model, data, refine=name, **settings) for name in ("none", "centering"))
    assert centered.metrics["sqnr_db"] > plain.metrics["sqnr_db"] + 3 and centered.metrics["simulation_sqnr_db"] > 55
    in_float = TorchExecutor(centered.plan).run({"x": data}, quantized=False)["y"]
    assert sqnr_db(run(model, {"x": data})[0], in_float) > 100
