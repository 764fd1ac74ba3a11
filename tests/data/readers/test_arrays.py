import io
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from quantmill.data.io import spill
from quantmill.errors import InputError
from quantmill.graph.interface import TensorSpec
from tests.data.builders import gathered, in_order, labels_of, model, opened, spec

MATRIX = model(spec("x", "n", 3, 4))
VALUES = np.arange(10 * 3 * 4, dtype=np.float32).reshape(10, 3, 4)


def with_value(value, dtype=np.float32):
    changed = VALUES.astype(dtype)
    changed[-1, -1, -1] = value
    return changed


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, lambda file, x: np.save(file, x)])
@pytest.mark.parametrize("stored", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f8"), VALUES.astype(np.uint8)])
def test_every_way_to_store_an_array_reads_alike(tmp_path, save, stored):
    save(tmp_path / "data", x=stored)
    samples = in_order(MATRIX, next(tmp_path.iterdir())).take([9, 0, 4])
    np.testing.assert_array_equal(gathered(samples), VALUES[[9, 0, 4]], strict=True)


def test_a_fortran_array_of_many_samples(tmp_path):
    values = np.arange(1100 * 1030, dtype=np.float32).reshape(1030, 1100).T
    np.save(tmp_path / "x.npy", values)
    np.testing.assert_array_equal(gathered(in_order(model(spec("x", "n", 1030)), tmp_path / "x.npy")), values)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"input": VALUES}, r"no array for the model's input x: float32\[n, 3, 4\]. It holds 'input'"),
        ({}, "It holds nothing"),
        ({"x": VALUES[:, :2]}, r"shape \[2, 4\], but the model takes x: float32\[n, 3, 4\]"),
        ({"x": VALUES[0]}, "Axis 0 must count the samples"),
        ({"x": VALUES[:0]}, "holds no samples"),
        ({"x": VALUES.reshape(5, 2, 3, 4)}, "one axis more"),
        ({"x": with_value(np.nan)}, "NaN or infinity"),
        ({"x": with_value(-np.inf)}, "NaN or infinity"),
        ({"x": with_value(1e300, np.float64)}, "does not fit"),
        ({"x": VALUES.astype(np.complex64)}, "complex64"),
        ({"x": VALUES.astype(str)}, "Save it as float32"),
        ({"x": VALUES.astype(object)}, "object array"),
        ({"x": VALUES, "labels": np.arange(9)}, "'x' has 10, 'labels' has 9"),
        ({"x": VALUES, "labels": np.full(10, np.nan)}, "'labels' in .* holds NaN"),
    ],
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_bad_arrays_are_refused_on_opening(tmp_path, save, arrays, message):
    save(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        opened(MATRIX, tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("dtype", "values", "message"),
    [
        ("int64", VALUES, "Save it as int64"),
        ("uint8", with_value(256, int), "holds 256"),
        ("bool", VALUES.astype(int), "holds 119"),
        ("float16", with_value(70000), "holds 70000"),
    ],
)
def test_a_conversion_that_loses_values_is_refused(dtype, values, message):
    with pytest.raises(InputError, match=message):
        opened(model(spec("x", "n", 3, 4, dtype=dtype)), source=values)


def test_channels_on_the_wrong_axis_are_named():
    with pytest.raises(InputError, match="transpose"):
        opened(model(spec("x", "n", 3, 8, 8)), source=np.zeros((4, 8, 8, 3)))


@pytest.mark.parametrize("name", ["data.npz", "data.npy"])
@pytest.mark.parametrize("keep", [0, 5, 60, -30])
def test_a_truncated_file_is_named(tmp_path, name, keep):
    path = tmp_path / name
    np.savez(path, x=VALUES) if name.endswith("z") else np.save(path, VALUES)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=f"{name} is empty, cut short"):
        opened(MATRIX, path)


def test_missing_and_unknown_paths(tmp_path):
    (tmp_path / "calib").mkdir()
    (tmp_path / "data.pkl").write_bytes(b"")
    for name, message in [("calob", "Did you mean calib"), ("calib", "holds no samples"), ("data.pkl", "no format")]:
        with pytest.raises(InputError, match=message):
            opened(MATRIX, tmp_path / name)
    with pytest.raises(InputError, match=r"data\.path is not set"):
        opened(MATRIX)


def test_an_archive_that_declares_too_much_is_refused_before_unpacking(tmp_path):
    buffer = io.BytesIO()
    np.save(buffer, VALUES)
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", buffer.getvalue())
        archive.getinfo("x.npy").file_size = spill.MAX_BYTES + 2**30
    with pytest.raises(InputError, match="65 GiB, above the limit of 64 GiB"):
        opened(MATRIX, tmp_path / "bomb.npz")


def test_a_damaged_member_fails_its_checksum(tmp_path):
    np.savez(tmp_path / "data.npz", x=VALUES)
    content = (tmp_path / "data.npz").read_bytes()
    (tmp_path / "data.npz").write_bytes(content.replace(struct.pack("<f", 100), struct.pack("<f", 101)))
    with pytest.raises(InputError, match="CRC"):
        opened(MATRIX, tmp_path / "data.npz")


def test_an_array_that_nothing_reads_is_reported():
    split = opened(MATRIX, source={"x": VALUES, "label": np.arange(10)})
    assert "Did you mean labels?" in split.warnings[0]


@pytest.mark.parametrize("state", [np.ones((5, 2, 1, 3)), np.ones((5, 2, 3))])
@pytest.mark.parametrize("rate", [np.array(8000), np.full(5, 8000)])
def test_inputs_without_a_batch_axis_make_batches_of_one(tmp_path, state, rate):
    inputs = spec("x", None, None), spec("state", 2, None, 3), spec("sr", dtype="int64"), spec("scales", 3)
    np.savez(tmp_path / "d.npz", x=np.ones((5, 7)), state=state, sr=rate, scales=np.arange(15).reshape(5, 3))
    samples = in_order(model(*inputs), tmp_path / "d.npz")
    last = list(samples.batches())[-1]
    assert (len(samples), samples.batch_size) == (5, 1)
    assert [value.shape for value in last.inputs.values()] == [(1, 7), (2, 1, 3), (), (3,)]
    assert (last.inputs["sr"], last.inputs["scales"].tolist()) == (8000, [12, 13, 14])
    assert all(value.flags.writeable for value in last.inputs.values())


def test_fill_supplies_the_inputs_that_the_data_lacks():
    interface = model(spec("x", "n", "t"), spec("state", 2, None, 3), spec("scales", 3), spec("gain", "n", "t"))
    fill = {"state": 0, "scales": [0.5, 1, 2], "gain": 3}
    samples = in_order(interface, source=np.ones((4, 5)), fill=fill)
    inputs = next(samples.batches()).inputs
    np.testing.assert_array_equal(inputs["state"], np.zeros((2, 1, 3), np.float32), strict=True)
    assert (inputs["scales"].tolist(), inputs["gain"].tolist()) == ([0.5, 1, 2], [[3] * 5])
    assert samples.digest != in_order(interface, source=np.ones((4, 5)), fill=fill | {"gain": 4}).digest
    with pytest.raises(InputError, match="Did you mean state"):
        opened(interface, source=np.ones((4, 5)), fill={"stat": 0})
    with pytest.raises(InputError, match="one array without a name"):
        opened(interface, source=np.ones((4, 5)))


def test_an_input_of_unknown_rank_is_batched_on_axis_0():
    samples = in_order(model(TensorSpec("x", "float32", None)), source=VALUES)
    assert [batch.inputs["x"].shape for batch in samples.batches()] == [(8, 3, 4), (2, 3, 4)]


def test_a_folder_may_mix_shards_and_single_samples_of_differing_shapes(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((3, 5)), labels=[0, 1, 2])
    np.savez(tmp_path / "b.npz", x=np.zeros(5), labels=3)
    np.savez(tmp_path / "c.npz", x=np.zeros(6), labels=4)
    samples = in_order(model(spec("x", "n", "t")), tmp_path)
    assert [batch.inputs["x"].shape for batch in samples.batches()] == [(4, 5), (1, 6)]
    assert labels_of(samples) == [0, 1, 2, 3, 4]


def test_a_folder_may_hold_one_file_for_each_input(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    np.save(tmp_path / "labels.npy", np.arange(10))
    assert labels_of(in_order(MATRIX, tmp_path)) == list(range(10))


def test_a_folder_may_hold_feeds_as_the_model_takes_them(tmp_path):
    for length in (2, 4):
        np.savez(tmp_path / f"{length}.npz", x=np.ones((1, length)), scales=[1.0, 2, 3])
    samples = in_order(model(spec("x", "n", "t"), spec("scales", 3)), tmp_path)
    assert [[v.shape for v in batch.inputs.values()] for batch in samples.batches()] == [[(1, 2), (3,)], [(1, 4), (3,)]]


def test_single_samples_take_labels_from_class_folders(tmp_path):
    for name in ("3", "7"):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "a.npy", VALUES[0])
    assert labels_of(in_order(MATRIX, tmp_path)) == [3, 7]


PEAK_GROWTH = """
import re, sys
from tests.data.builders import in_order, model, spec
def peak_after(path):
    for batch in in_order(model(spec("x", "n", 50_000)), path).batches():
        pass
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
small = peak_after(sys.argv[1])
print(max(map(peak_after, sys.argv[2:])) - small)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
def test_memory_does_not_grow_with_the_samples(tmp_path):
    np.savez(tmp_path / "small.npz", x=np.zeros((50, 50_000), np.float32))
    np.savez(tmp_path / "stored.npz", x=np.zeros((500, 50_000), np.float32))
    np.savez_compressed(tmp_path / "packed.npz", x=np.zeros((500, 50_000), np.float32))
    command = [sys.executable, "-c", PEAK_GROWTH, *(tmp_path / f"{n}.npz" for n in ("small", "stored", "packed"))]
    kilobytes = int(subprocess.check_output(command, cwd=Path(__file__).parents[3]))
    assert kilobytes < 30_000  # The large arrays hold 100 MB each.


def test_the_one_unnamed_array_of_an_npz_feeds_the_one_input(tmp_path):
    values = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.savez(tmp_path / "a.npz", values, labels=[2, 0, 1])
    samples = in_order(model(spec("x", "n", 2)), tmp_path / "a.npz")
    assert (gathered(samples).tolist(), labels_of(samples)) == (values.tolist(), [2, 0, 1])
    np.savez(tmp_path / "a.npz", values, values)
    with pytest.raises(InputError, match="Rename the right one to 'x'"):
        opened(model(spec("x", "n", 2)), tmp_path / "a.npz")
