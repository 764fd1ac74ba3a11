"""Passes that only save the runtime work. `prepare` checks that the outputs stay the same."""

import numpy as np
import onnxruntime as ort
import pytest

from quantmill.graph import save_onnx
from tests.graph.models import build, ints, normal, op_types, prepare

IMAGE = {"x": normal(2, 3, 8, 12)}
SLICES = {"two": ints(2, 2), "end": ints(2**62, 2**62), "short": ints(6, 12), "sides": ints(2, 3)}
SLICES |= {f"at{row}{column}": ints(row, column) for row in (0, 1) for column in (0, 1)}


def focus(corners, end="end"):
    parts = " ".join(f"p{at} = Slice(x, at{corner}, {end}, sides, two)" for at, corner in enumerate(corners))
    return f"{parts} s = Concat<axis=1>(p0, p1, p2, p3)"


@pytest.mark.parametrize(
    ("step", "conv", "is_folded"),
    [
        (focus(["00", "10", "01", "11"]), "Conv<pads=[1,1,1,1]>(s, w)", True),
        (focus(["11", "01", "00", "10"]), "Conv<pads=[0,1,2,0], strides=[2,1]>(s, w)", True),
        ("s = SpaceToDepth<blocksize=2>(x)", "Conv(s, w)", True),
        (focus(["00", "10", "01", "01"]), "Conv(s, w)", False),
        (focus(["00", "10", "01", "11"], "short"), "Conv(s, w)", False),
        ("s = SpaceToDepth<blocksize=2>(x)", "Conv<dilations=[1,2]>(s, w)", False),
    ],
)
def test_space_to_depth_is_folded_into_its_conv(step, conv, is_folded, tmp_path):
    model = build(f"g (float[N,3,8,12] x) => (float[] y) {{ {step} y = {conv} }}", w=normal(4, 12, 3, 3), **SLICES)
    assert (op_types(prepare(model, IMAGE, tmp_path)) == ["Conv"]) == is_folded


@pytest.mark.parametrize(("length", "transposes"), [(1, 0), (2, 2)])
def test_transposes_of_one_token_are_folded_into_reshapes(length, transposes, tmp_path):
    text = f"""g (float[N,{length},8] x) => (float[] y) {{
        r = Reshape(x, heads) t = Transpose<perm=[0,2,1,3]>(r) s = Softmax(t) u = Transpose<perm=[0,2,1,3]>(s)
        y = Reshape(u, flat) }}"""
    model = build(text, heads=ints(-1, length, 2, 4), flat=ints(-1, length, 8))
    assert op_types(prepare(model, {"x": normal(3, length, 8)}, tmp_path)).count("Transpose") == transposes


@pytest.mark.parametrize("inverse", ["Reciprocal(root)", "Div(one, root)"])
def test_the_runtime_fuses_an_rms_normalization(inverse, tmp_path):
    text = f"""g (float[N,T,8] x) => (float[] y) {{ squares = Pow(x, two) mean = ReduceMean<axes=[-1]>(squares)
        safe = Add(mean, small) root = Sqrt(safe) inverse = {inverse} unit = Mul(x, inverse) y = Mul(gain, unit) }}"""
    model = build(text, two=np.float32(2), small=np.float32(1e-6), one=np.float32(1), gain=normal(8))
    save_onnx(prepare(model, {"x": normal(2, 3, 8)}, tmp_path), tmp_path / "cleaned.onnx")
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(tmp_path / "cleaned.onnx", options)
    assert b"SimplifiedLayerNormalization" in (tmp_path / "fused.onnx").read_bytes()
