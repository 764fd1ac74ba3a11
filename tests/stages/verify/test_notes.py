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


def test_a_fused_embedding_is_not_said_to_feed_a_mask(tmp_path):
    text = """g (int32[N,4] ids) => (float[N,4,16] y) {
        e, lengths = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", gain, shift)
        a = com.microsoft.Attention<num_heads=2>(e, qkv, bias, lengths)  y = MatMul(a, w)
    }"""
    matrices = dict(words=normal(124, 16), places=normal(4, 16), qkv=weight(16, 48), w=weight(16, 16))
    model = model_from(text, gain=normal(16), shift=normal(16, seed=1), bias=normal(48), **matrices)
    ids = np.random.default_rng(0).integers(124, size=(160, 4), dtype=np.int32)
    result = quantmill.quantize(model, ids, output_dir=tmp_path, **QUICK)
    cause = "92% of the weights stay in float, in fused com.microsoft ops (Attention, EmbedLayerNormalization)."
    assert result.warnings == [f"{cause} {ADVICE}"]
    assert "In float, as it is a fused com.microsoft op: E." in result.notes
    assert speed_advice(backend_of(target_of("onnxruntime")), result.model_path, {}, 1).endswith(ADVICE)


def test_a_model_with_only_fused_layers_is_refused_with_the_remedy(tmp_path):
    text = 'g (float[N,16] x) => (float[N,8] y) { y = com.microsoft.FusedGemm<activation="Relu">(x, w) }'
    with pytest.raises(quantmill.InputError, match=f"Nothing would be quantized.*{ADVICE}"):
        quantmill.quantize(model_from(text, w=weight(16, 8)), normal(32, 16), output_dir=tmp_path, **QUICK)


def test_nan_weights_leak_no_numpy_warning():
    kernel = weight(16, 8)
    kernel[0, 0] = np.nan
    case = Case(dense(kernel), {"x": normal(32, 16)})
    plan = case.calibrated()
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert case.exported(plan).is_file()
