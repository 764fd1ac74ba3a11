"""Notes and warnings that must name the true cause."""

import warnings

import numpy as np
import pytest

import quantmill
from quantmill.backends import backend_of
from quantmill.stages.verify.latency import speed_advice
from tests.support.models import Case, model_from, normal, target_of, weight

QUICK = dict(calibration="minmax", refine="none", verify="none")
ADVICE = "Give the model as it was before ONNX Runtime's optimizer."


def dense(kernel):
    return model_from("g (float[N,16] x) => (float[N,8] y) { y = MatMul(x, w) }", w=kernel)


@pytest.mark.parametrize(("method", "count"), [("dynamic", 1), ("mse", 0)])
def test_dynamic_scales_get_a_note_with_the_batch_size(method, count):
    case = Case(dense(weight(16, 8)), {"x": normal(64, 16)})
    case.data, plan = case.data.with_batch_size(3), case.calibrated(method)
    notes = [note for note in case.verified(plan, case.exported(plan)).notes if "dynamic scales" in note]
    assert len(notes) == count and all("measured at 3. Set data.batch_size" in note for note in notes)


def unsplittable(tail):
    """Attention with a bias that is computed stays fused."""
    text = f"""g (float[N,4,16] x) => (float[N,4,16] y) {{
        m = ReduceMax<keepdims=0>(x)  bias = Mul(m, ones)
        a = com.microsoft.Attention<num_heads=2>(x, qkv, bias)  {tail}
    }}"""
    return model_from(text, ones=np.ones(48, np.float32), qkv=weight(16, 48), w=weight(16, 16))


def test_a_layer_that_stays_fused_is_named_with_the_remedy(tmp_path):
    result = quantmill.quantize(unsplittable("y = MatMul(a, w)"), normal(160, 4, 16), output_dir=tmp_path, **QUICK)
    assert result.warnings == [f"75% of the weights stay in float, in fused com.microsoft ops (Attention). {ADVICE}"]
    assert speed_advice(backend_of(target_of("onnxruntime")), result.model_path, {}, 1).endswith(ADVICE)


def test_a_model_with_only_such_layers_is_refused_with_the_remedy(tmp_path):
    with pytest.raises(quantmill.InputError, match=f"Nothing would be quantized.*{ADVICE}"):
        quantmill.quantize(unsplittable("y = Tanh(a)"), normal(32, 4, 16), output_dir=tmp_path, **QUICK)


def test_nan_weights_leak_no_numpy_warning():
    kernel = weight(16, 8)
    kernel[0, 0] = np.nan
    case = Case(dense(kernel), {"x": normal(32, 16)})
    plan = case.calibrated()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert case.exported(plan).is_file()
