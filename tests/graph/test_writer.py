import errno
import json
import mmap
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from quantmill.errors import InputError
from quantmill.graph import PreparedModel, clone_model, load_model, open_model, save_onnx
from tests.graph.models import build, normal, run

FEED = {"x": normal(2, 64)}
TEXT = "g (float[N,64] x) => (float[N,64] y) { h = MatMul(x, w) r = Relu(h) y = Gemm(r, v, b) }"
SOURCE = build(TEXT, w=normal(64, 64), v=normal(64, 64, seed=1), b=normal(64))


def prepared_in(folder):
    return load_model(open_model(SOURCE, workspace=folder), FEED)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_saved_model_has_the_same_bytes_every_time(tmp_path):
    prepared_in(tmp_path).save(tmp_path / "a")
    prepared_in(tmp_path).save(tmp_path / "b")
    PreparedModel.load(tmp_path / "b").save(tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_saved_model_is_onnx_with_external_data(tmp_path):
    PreparedModel(prepared_in(tmp_path).ir, ("A note.",)).save(tmp_path / "a")
    assert (tmp_path / "a" / "prepared.onnx.data").read_bytes().startswith(normal(64, 64).tobytes())
    np.testing.assert_array_equal(run(tmp_path / "a" / "prepared.onnx", FEED), run(SOURCE, FEED))
    assert PreparedModel.load(tmp_path / "a").notes == ("A note.",)


def mapping_of(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return array.obj


def test_loaded_weights_share_one_mapping_and_survive_a_move(tmp_path):
    prepared_in(tmp_path).save(tmp_path / "a")
    weights = PreparedModel.load(tmp_path / "a").ir.graph.initializers
    (tmp_path / "a").rename(tmp_path / "b")
    first, second = (weights[name].const_value.numpy() for name in "wv")
    assert isinstance(mapping_of(first), mmap.mmap)
    assert mapping_of(first) is mapping_of(second)
    np.testing.assert_array_equal(second, normal(64, 64, seed=1))


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "prepared.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        PreparedModel.load(tmp_path)


@pytest.mark.parametrize(("limit", "files"), [(10**6, ["m.onnx"]), (1000, ["m.onnx", "m.onnx.data"])])
def test_save_onnx_splits_only_a_large_model_and_leaves_it_unchanged(tmp_path, limit, files):
    prepared_in(tmp_path).save(tmp_path / "a")
    model = PreparedModel.load(tmp_path / "a").ir
    before = ir.to_proto(model)
    (tmp_path / "out").mkdir()
    save_onnx(model, tmp_path / "out" / "m.onnx", single_file_limit=limit)
    assert sorted(contents(tmp_path / "out")) == files
    assert ir.to_proto(model) == before
    np.testing.assert_array_equal(run(tmp_path / "out" / "m.onnx", FEED), run(SOURCE, FEED))


def test_four_bit_weights_are_packed_in_external_data(tmp_path):
    weight = (np.arange(10001) % 16 - 8).astype(ir.DataType.INT4.numpy())
    model = ir.from_proto(build("g () => (float[10001] y) { y = Cast<to=1>(w) }", 21, w=weight))
    save_onnx(model, tmp_path / "m.onnx", single_file_limit=0)
    assert (tmp_path / "m.onnx.data").stat().st_size == 5001
    np.testing.assert_array_equal(
        onnx.numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0]), weight
    )


def test_a_clone_shares_the_weights_and_nothing_else(tmp_path):
    model = prepared_in(tmp_path).ir
    before, clone = ir.to_proto(model), clone_model(model)
    assert clone.graph.initializers["w"].const_value is model.graph.initializers["w"].const_value
    clone.graph.initializers["w"].name = "renamed"
    clone.graph[0].outputs[0].dtype = ir.DataType.INT8
    clone.graph[0].outputs[0].shape[1] = 1
    clone.opset_imports[""] = 21
    assert ir.to_proto(model) == before


def test_a_weight_after_one_of_odd_size_is_aligned(tmp_path):
    model = ir.from_proto(build(TEXT, mask=np.ones(5929, bool), w=normal(64, 64), v=normal(64, 64), b=normal(64)))
    PreparedModel(model).save(tmp_path)
    assert PreparedModel.load(tmp_path).ir.graph.initializers["w"].const_value.numpy().ctypes.data % 64 == 0


_LIMITED_WRITE = """
import pathlib, resource, sys
from quantmill.graph import PreparedModel, save_onnx
model = PreparedModel.load(pathlib.Path(sys.argv[1], "a")).ir
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
try:
    save_onnx(model, pathlib.Path(sys.argv[1], "out", "m.onnx"), single_file_limit=0)
except OSError as error:
    print(error.errno)
"""


def test_a_short_write_is_reported_as_a_lack_of_room_and_leaves_nothing(tmp_path):
    prepared_in(tmp_path).save(tmp_path / "a")
    (tmp_path / "out").mkdir()
    # In a process of its own, as the limit would also hit every other thread's files.
    done = subprocess.run([sys.executable, "-c", _LIMITED_WRITE, tmp_path], capture_output=True, text=True, check=True)
    assert int(done.stdout) in (errno.ENOSPC, errno.EFBIG)
    assert not contents(tmp_path / "out")
