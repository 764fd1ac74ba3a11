"""A PyTorch source's layers go by their modules' names."""

import onnx
import pytest
from torch import nn

import quantmill
from tests.support.models import normal


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()

    def forward(self, x):
        return self.act(self.norm(self.conv(x)) + x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mix, self.head = nn.Sequential(Block(), Block()), nn.Linear(36, 16), nn.Linear(128, 4)

    def forward(self, x):
        return self.head(self.mix(self.body(x).flatten(2)).flatten(1))


@pytest.mark.slow
def test_plans_messages_and_overrides_use_module_paths_and_the_exporters_names_still_match(tmp_path):
    overrides = [{"name": "body.1*"}, {"name": "node_linear_1"}]
    given = dict(overrides=overrides, calibration="minmax", refine="none", output_dir=tmp_path)
    result = quantmill.quantize(Net(), normal(32, 8, 6, 6), **given)
    assert {"body.0.conv", "mix"} <= result.plan.operations.keys() and "body.0/Add" in result.plan.platforms
    assert any("body.1.conv, head" in note for note in result.notes), result.notes
    assert "body.0.conv" in (tmp_path / "report.html").read_text()
    assert not any(node.metadata_props for node in onnx.load(result.model_path).graph.node)
    with pytest.raises(quantmill.InputError, match=r"give 'body\.1\.\*'"):
        quantmill.quantize(Net(), normal(32, 8, 6, 6), **given | {"overrides": [{"name": "body.1"}]})
