import warnings

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import torch

from quantmill.ops import to_numpy, to_torch


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.ulonglong, np.bool_])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_round_trip_shares_memory(dtype, shape):
    array = np.ones(shape, dtype)
    for source in (array, ir.tensor(array)):
        tensor = to_torch(source)
        back = to_numpy(tensor)
        assert isinstance(tensor, torch.Tensor)
        assert (back.dtype, back.shape, back.tolist()) == (array.dtype, shape, array.tolist())
        assert np.shares_memory(back, array) or not array.size


def test_a_read_only_mapped_file_is_not_copied_and_outlives_its_array(tmp_path):
    np.save(tmp_path / "weights.npy", np.arange(6, dtype=np.float32))
    mapped = np.load(tmp_path / "weights.npy", mmap_mode="r")
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(action="error"):
            tensor = to_torch(mapped)
    finally:
        torch.set_warn_always(False)
    assert tensor.data_ptr() == mapped.ctypes.data
    del mapped
    assert tensor.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(4.0)[::-1],
        np.arange(4.0).astype(">f4"),
        np.frombuffer(b"\0" + np.arange(4.0).tobytes(), offset=1),
        np.array([(1, 2.0), (3, 4.0)], "i1,f4")["f1"],
    ],
    ids=["reversed", "big-endian", "unaligned", "field"],
)
def test_layouts_that_torch_lacks_are_copied(array):
    assert to_torch(array).tolist() == array.tolist()


@pytest.mark.parametrize("array", [np.array(["a"], object), np.array([1, -2], ml_dtypes.int4)])
def test_types_that_torch_lacks_pass_through(array):
    assert to_numpy(to_torch(array)) is array


def test_sequences_convert_item_by_item_and_leave_autograd():
    (tensor,) = to_torch([np.float32([1, 2])])
    assert to_numpy([tensor.requires_grad_() * 2])[0].tolist() == [2, 4]
