"""A large single file is read without its weights, and runs from a copy that has them as external data."""

import mmap

import numpy as np
import onnx
import pytest

import quantmill
from quantmill.errors import InputError
from quantmill.graph import open_model
from quantmill.graph.io import inline_weights
from quantmill.graph.io.protos import external_tensors
from tests.support.models import model_from, normal, weight


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(inline_weights, "MAX_PARSED_BYTES", 0)
    monkeypatch.setattr(inline_weights, "_CHUNK_BYTES", 5000)
    text = "g (float[N,63] x) => (float[N,63] y) { h = MatMul(x, w) s = Add(h, b) t = MatMul(s, u)  y = MatMul(t, v) }"
    model = model_from(text, w=weight(63, 63), b=weight(63), v=weight(63, 63, seed=1))
    model.graph.initializer.append(onnx.helper.make_tensor("u", onnx.TensorProto.FLOAT, (63, 63), np.eye(63).ravel()))
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_copy_is_the_same_model_with_aligned_weights(path, tmp_path):
    source = open_model(path, workspace=tmp_path)
    moved = external_tensors(onnx.load(source.loaded_from, load_external_data=False))
    offsets = {tensor.name: onnx.external_data_helper.ExternalDataInfo(tensor).offset for tensor in moved}
    assert source.path == path and list(offsets) == ["w", "v"] and offsets["v"] % mmap.PAGESIZE == 0
    copy = onnx.load(source.loaded_from)
    for tensor in copy.graph.initializer:
        tensor.ClearField("data_location")
    assert copy == onnx.load(path)


def test_a_run_gives_the_same_file_and_sizes(path, tmp_path, monkeypatch):
    mapped = quantmill.quantize(path, normal(64, 63), output_dir=tmp_path / "mapped")
    monkeypatch.undo()
    parsed = quantmill.quantize(path, normal(64, 63), output_dir=tmp_path / "parsed")
    assert mapped.model_path.read_bytes() == parsed.model_path.read_bytes()
    assert all(mapped.metrics[name] == parsed.metrics[name] for name in ("float_size_mb", "sqnr_db"))


def test_a_file_with_some_external_data_is_used_as_it_is(path, tmp_path):
    model = onnx.load(path)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.data")
    onnx.save(model, path)
    assert open_model(path, workspace=tmp_path).loaded_from == path


@pytest.mark.parametrize("kept", [1, 40, 20_000, -1])
def test_a_truncated_file_is_refused(path, tmp_path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="truncated or damaged"):
        open_model(path, workspace=tmp_path)
