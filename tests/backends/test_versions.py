"""The opset, the IR version and the metadata of the exported file."""

import numpy as np
import onnx
import pytest

from quantmill.backends.qdq.versions import oldest_onnxruntime
from quantmill.errors import InputError
from quantmill.graph.io.reader import read_model
from quantmill.settings import ExportSettings
from tests.support.models import Case, images, model_from, normal, residual_cnn, run, sqnr_db, target_of, weight


def versions(path):
    model = onnx.load(path)
    return {item.domain: item.version for item in model.opset_import}, model.ir_version


def followed_by(tail, opset):
    text = f"g (float[N,4,16] x) => (float[N,A,B] y) {{ h = MatMul(x, w)  {tail} }}"
    constants = dict(axes=np.int64([1]), shape=np.int64([0, 8, 8]), pads=np.int64([0, 1, 0] * 2), gain=normal(16))
    return Case(model_from(text, opset, w=weight(16, 16), **constants), {"x": normal(32, 4, 16)})


@pytest.mark.parametrize(
    ("target", "precision", "expected"),
    [
        ("onnxruntime", "w8a8", (13, 7, "1.6")),
        ("onnxruntime", "w8a16", (21, 10, "1.18")),
        ("onnxruntime", "w4a8", (21, 10, "1.23")),
        ("academic", "w4a4", (21, 10, "1.19")),
        ("tensorrt", "fp8", (19, 9, "1.17")),
    ],
)
def test_the_number_formats_set_the_least_versions(target, precision, expected):
    case = Case(residual_cnn(), images(), target, precision)
    path = case.exported(case.calibrated())
    assert (*versions(path), oldest_onnxruntime(read_model(path))) == ({"": expected[0]}, *expected[1:])


@pytest.mark.parametrize(
    ("layer", "precision", "oldest"),
    [("MatMul(x, w)", "w4", "1.19"), ("MatMul(x, w)", "w8", "1.25"), ("Gemm(x, w, b)", "w4", "1.25")],
)
def test_weights_in_blocks_need_the_release_that_fuses_them(layer, precision, oldest):
    model = model_from(f"g (float[N,64] x) => (float[N,64] y) {{ y = {layer} }}", w=weight(64, 64), b=normal(64))
    case = Case(model, {"x": normal(32, 64)}, precision=precision)
    assert oldest_onnxruntime(read_model(case.exported(case.calibrated()))) == oldest


@pytest.mark.parametrize(
    ("tail", "lowest"),
    [
        ("y = ReduceMean<noop_with_empty_axes=0>(h, axes)", 13),
        ("y = Reshape<allowzero=0>(h, shape)", 13),
        ("y = Trilu(h)", 14),
        ("s = Shape<end=1>(h)  c = Cast<to=1>(s)  y = Add(h, c)", 15),
        ("y = LayerNormalization(h, gain)", 17),
        ("y, z = Split<axis=2, num_outputs=2>(h)", 18),
        ('y = Pad<mode="reflect">(h, pads)', 13),
        ('y = Pad<mode="wrap">(h, pads)', 19),
        ("y = Gelu(h)", 20),
    ],
)
def test_a_new_model_gets_the_lowest_opset_that_holds_its_ops(tail, lowest):
    case = followed_by(tail, 21)
    path = case.exported(case.calibrated())
    onnx.checker.check_model(path, full_check=True)
    assert versions(path)[0] == {"": lowest}
    assert sqnr_db(run(case.proto, case.feed)[0], run(path, case.feed)[0]) > 25


@pytest.mark.parametrize("opset", [13, 18, 22])
def test_an_opset_that_is_asked_for_is_honoured(opset):
    case = followed_by("y = ReduceMean(h, axes)", 18)
    path = case.exported(case.calibrated(), opset=opset)
    assert versions(path)[0] == {"": opset}
    assert sqnr_db(run(case.proto, case.feed)[0], run(path, case.feed)[0]) > 25


def test_an_opset_that_cannot_hold_the_model_is_refused_with_the_cause():
    case = followed_by("y = Gelu(h)", 21)
    for opset, message in ((17, "its Gelu node 'Y' needs 20"), (99, "Give 20 to")):
        with pytest.raises(InputError, match=message):
            case.exported(case.calibrated(), opset=opset)
    with pytest.raises(InputError, match="precision=w4a8 needs 21"):
        ExportSettings(opset=17).require_fits(target_of("onnxruntime"), "w4a8")


def test_the_models_metadata_is_kept():
    model = residual_cnn()
    model.doc_string, model.model_version, model.domain, model.producer_name = "Cats", 7, "org.example", "trainer"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    case = Case(model, images())
    exported = onnx.load(case.exported(case.calibrated()))
    for field in ("doc_string", "model_version", "domain", "producer_name", "metadata_props"):
        assert getattr(exported, field) == getattr(model, field)
