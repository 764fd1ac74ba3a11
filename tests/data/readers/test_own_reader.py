"""A reader from outside the package."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import quantmill
from quantmill.errors import InputError
from tests.data.builders import gathered, in_order, model, opened, spec
from tests.support.models import model_from, normal, weight

ROWS = normal(24, 2, 4).astype(np.float16)
MATRIX = model(spec("x", "n", 2, 4))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    (tmp_path / "raw").mkdir()
    for index, row in enumerate(ROWS):
        row.tofile(tmp_path / "raw" / f"{index:02}.raw")
    return tmp_path / "raw"


def test_a_reader_gets_the_files_the_interface_and_its_arguments(folder):
    loader = {"_target_": "own_reader.read_raw", "dtype": "float16"}
    np.testing.assert_array_equal(gathered(in_order(MATRIX, folder, loader=loader)), ROWS)
    with pytest.raises(InputError, match=r"cannot reshape .*own_reader\.py"):
        opened(MATRIX, folder, loader=loader | {"dtype": "float32"})


def test_a_reader_given_as_an_object_gives_the_file_that_arrays_give(folder, tmp_path):
    network = model_from("g (float[N,2,4] x) => (float[N,2,3] y) { y = MatMul(x, w) }", w=weight(4, 3))
    quick = dict(calibration="minmax", refine="none", verify="none")
    own = dict(data__loader=importlib.import_module("own_reader").read_raw, data__loader__dtype="float16")
    read = quantmill.quantize(network, folder, output_dir=tmp_path / "a", **own, **quick)
    given = quantmill.quantize(network, ROWS, output_dir=tmp_path / "b", **quick)
    assert Path(read.model_path).read_bytes() == Path(given.model_path).read_bytes()


def test_a_built_in_reader_can_be_named_as_the_users_own(tmp_path):
    (tmp_path / "table.dat").write_text("a,b\n1,2\n3,4\n")
    loader = {"_target_": "quantmill.data.readers.tables.read_table"}
    assert gathered(in_order(model(spec("x", "n", 2)), tmp_path / "table.dat", loader=loader)).tolist() == [
        [1, 2],
        [3, 4],
    ]


def repeated(*, request):
    return np.full((3, 2, 4), request)


def test_a_loaders_own_argument_named_request_is_left_to_it():
    assert gathered(opened(MATRIX, loader={"_target_": f"{__name__}.repeated", "request": 7}).fit).max() == 7
