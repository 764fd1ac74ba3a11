import numpy as np
import pytest
import torch

from quantmill.errors import InputError
from quantmill.graph import TensorSpec, open_model
from tests.graph.models import normal, op_types, prepare, run


class TwoInputs(torch.nn.Module):
    def forward(self, left, right):
        return left - 2 * right


class FixedBatch(torch.nn.Module):
    def __init__(self, size=3):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x.reshape(self.size, 2, 2).relu()


def test_a_module_is_exported_quietly_in_eval_mode_and_left_as_it_was(tmp_path, capfd, recwarn):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Dropout(), torch.nn.ReLU())
    module[3].eval()
    source = open_model(module, workspace=tmp_path, example=[normal(1, 3, 8, 8, dtype=np.float64)])
    assert [part.training for part in module] == [True, True, True, False]
    assert module[1].num_batches_tracked == 0
    assert capfd.readouterr() == ("", "")
    assert not recwarn
    assert source.interface.outputs == (TensorSpec("output", "float32", ("batch", 4, 6, 6)),)
    batch = normal(5, 3, 8, 8)
    feed = {source.interface.inputs[0].name: batch}
    expected = module.eval()(torch.from_numpy(batch)).detach()
    np.testing.assert_allclose(run(source.path, feed)[0], expected, atol=1e-5)
    assert op_types(prepare(source.path, feed, tmp_path)) == ["Conv", "Relu"]


def test_named_examples_go_to_the_parameters_of_that_name(tmp_path):
    example = {"right": normal(2, 3, seed=1), "left": normal(2, 3)}
    source = open_model(TwoInputs(), workspace=tmp_path, example=example)
    feed = {"right": normal(4, 3, seed=1), "left": normal(4, 3)}
    np.testing.assert_allclose(run(source.path, feed)[0], feed["left"] - 2 * feed["right"])


@pytest.mark.parametrize("size", [1, 3])
def test_a_module_that_fixes_its_batch_size_keeps_it(tmp_path, size):
    source = open_model(FixedBatch(size), workspace=tmp_path, example=[normal(size, 4)])
    assert source.interface.inputs[0].shape == (size, 4)


@pytest.mark.parametrize(
    ("example", "message"), [(None, "needs example"), ([normal(5, 5)], "Cannot export FixedBatch")]
)
def test_a_module_without_a_fitting_example_is_refused(tmp_path, example, message):
    with pytest.raises(InputError, match=message):
        open_model(FixedBatch(), workspace=tmp_path, example=example)


def test_a_trusted_program_is_converted(tmp_path):
    torch.export.save(torch.export.export(FixedBatch(), (torch.zeros(3, 4),)), tmp_path / "m.pt2")
    source = open_model(tmp_path / "m.pt2", trust=True, workspace=tmp_path / "work")
    assert source.path.is_relative_to(tmp_path / "work")
    np.testing.assert_array_equal(run(source.path, {"x": normal(3, 4)})[0], normal(3, 4).reshape(3, 2, 2).clip(0))
