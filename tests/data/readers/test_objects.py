import os
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from quantmill.data import first_inputs
from quantmill.errors import InputError
from quantmill.metrics import make_scorer
from quantmill.settings import DataSettings, EvalSettings
from tests.data.builders import gathered, in_order, labels_of, model, opened, spec

VECTOR = model(spec("x", "n", 2))
VALUES = np.arange(12, dtype=np.float32).reshape(6, 2)
DATASET = TensorDataset(torch.tensor(VALUES), torch.arange(6))
FORMS = [VALUES, torch.tensor(VALUES, requires_grad=True).bfloat16(), list(VALUES), VALUES.tolist(), DATASET]
LOADER = """
import numpy as np
def rows(path="0", count=3):
    for index in range(count):
        yield np.full(2, float(path) + index), index
def broken():
    yield np.zeros(2)
    raise KeyError("gone")
"""


@pytest.mark.parametrize("source", [*FORMS, {"x": VALUES}, {"x": VALUES.tolist()}, [{"x": row} for row in VALUES]])
def test_every_form_in_memory_reads_alike(source):
    np.testing.assert_array_equal(gathered(in_order(VECTOR, source=source)), VALUES, strict=True)


def test_a_dataset_gives_labels():
    assert labels_of(in_order(VECTOR, source=DATASET)) == list(range(6))


def test_a_data_loader_gives_samples_that_can_be_scored():
    samples = in_order(VECTOR, source=DataLoader(DATASET, batch_size=4))
    scorer = make_scorer(EvalSettings(), samples, VECTOR)
    for batch in samples.batches():
        scorer.update({"y": np.eye(10)[(batch.inputs["x"][:, 0] // 2).astype(int) % 3]}, batch)
    np.testing.assert_array_equal(gathered(samples), VALUES)
    assert scorer.result()["score"] == 50


@pytest.mark.parametrize("wrap", [list, lambda rows: {"x": rows}])
def test_samples_of_differing_shapes_never_share_a_batch(wrap):
    samples = in_order(model(spec("x", "n", "t")), source=wrap([np.ones(n) for n in (2, 2, 3, 2)]))
    assert [batch.inputs["x"].shape for batch in samples.batches()] == [(2, 2), (1, 3), (1, 2)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([np.zeros(2), np.array([0, np.nan])], "sample 1 of the data argument holds NaN"),
        ([np.zeros(2), np.zeros(3)], r"sample 1 .* shape \[3\]"),
        ([(np.zeros(2), 1, 2)], "3 parts"),
        ([], "no samples"),
        (5, "of type int"),
        ([None], "type object"),
    ],
)
def test_bad_objects_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        opened(VECTOR, source=source)


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_loader.py").write_text(LOADER)
    yield tmp_path / "my_loader.py"
    sys.modules.pop("my_loader", None)


def test_a_loader_gets_the_path_and_its_arguments(module):
    loader = {"_target_": "my_loader.rows", "count": 2}
    split = opened(VECTOR, "10", loader=loader, evaluation=EvalSettings(path="20"))
    assert sorted(gathered(split.fit)[:, 0]) == [10, 11]
    assert (gathered(split.verify)[:, 0].tolist(), labels_of(split.verify)) == ([20, 21], [0, 1])


def test_the_digest_covers_the_loaders_code(module):
    def digest(code):
        module.write_text(code)
        os.utime(module, (0, 0))  # As if it had been saved before this process began.
        sys.modules.pop("my_loader", None)
        return opened(VECTOR, loader={"_target_": "my_loader.rows"}).digest

    assert digest(LOADER) == digest(LOADER) != digest(LOADER + "# changed\n")


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ({"_target_": "my_loader.broken"}, r"KeyError: 'gone' \(.*my_loader.py, line 8\)"),
        ({"_target_": "my_loader.absent"}, "cannot be imported"),
        ({"_target_": "my_loader.np"}, "neither a function nor a class"),
        ({"_target_": "my_loader.rows", "cuont": 1}, "cuont"),
    ],
)
def test_a_failing_loader_is_bad_input(module, loader, message):
    with pytest.raises(InputError, match=message):
        opened(VECTOR, loader=loader)


@pytest.mark.parametrize("source", [*FORMS, VALUES.astype(np.float64), DataLoader(DATASET, batch_size=4)])
def test_first_inputs_are_a_batch_of_two(source):
    (pair,) = first_inputs(DataSettings(), source)
    np.testing.assert_array_equal(pair, VALUES[:2], strict=True)


def test_first_inputs_keep_names_drop_labels_and_repeat_a_lone_sample(tmp_path):
    np.savez(tmp_path / "d.npz", ids=[[1, 2]], labels=[0])
    for found in (
        first_inputs(DataSettings(path=str(tmp_path / "d.npz")), None),
        first_inputs(DataSettings(), [{"ids": np.array([1, 2]), "labels": 0}]),
    ):
        assert {name: value.tolist() for name, value in found.items()} == {"ids": [[1, 2], [1, 2]]}
    with pytest.raises(InputError, match="Give the data as arrays"):
        first_inputs(DataSettings(path=str(tmp_path)), None)
    with pytest.raises(InputError, match="Give a list"):
        first_inputs(DataSettings(), iter(VALUES))


def zipped(items):
    return DataLoader(items, 4, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))


@pytest.mark.parametrize("given", [list, zipped])
@pytest.mark.parametrize(
    ("label", "forward"),
    [
        (3, lambda x, targets=None: x),
        ("cat", lambda x, targets=None: x),
        ({"boxes": np.ones((2, 4))}, lambda x, targets=None: x),
        ([{"id": 1}], lambda x, targets=None: x),
        (np.ones((2, 4)), lambda x: x),
    ],
)
def test_a_modules_example_leaves_out_the_label(label, forward, given):
    (pair,) = first_inputs(DataSettings(), given([(row, label) for row in VALUES]), forward)
    np.testing.assert_array_equal(pair, np.float32(VALUES[:2]))


def test_a_modules_example_holds_what_its_forward_takes():
    row = VALUES[0]
    assert len(first_inputs(DataSettings(), [(row, row)], lambda x, mask=None: x)) == 2
    assert list(first_inputs(DataSettings(), [{"x": row, "file": "a.jpg"}], lambda x: x)) == ["x"]
    with pytest.raises(InputError, match="holds image, label, but the module's forward takes x"):
        first_inputs(DataSettings(), [{"image": row, "label": 1}], lambda x: x)
