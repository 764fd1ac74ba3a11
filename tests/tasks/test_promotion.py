"""Who holds the alias. The files are linear classifiers whose errors are set by hand."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from quantmill.pipeline.inputs import open_inputs
from quantmill.settings import Settings, build, choice
from quantmill.storage import json_digest
from quantmill.tasks.tracking.mlflow_store import open_experiment
from quantmill.tasks.tracking.promotion import Candidate, promote

SAMPLES = 64


def save_model(file, wrong=0, noise=0.0, seed=0, width=SAMPLES, classes=2):
    """Sample i is the i-th unit vector, so row i of the weights is its output."""
    weights = 10 * np.eye(classes)[np.arange(width) % 2]
    weights[:wrong] = weights[:wrong, ::-1]
    weights += noise * np.random.default_rng(seed).standard_normal(weights.shape)
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", k]) for n, k in (("x", width), ("y", classes)))
    stored = [numpy_helper.from_array(weights.astype(np.float32), "w")]
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "linear", [x], [y], stored)
    file.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), file)


class Registry:
    def __init__(self, client, folder):
        self.client, self.folder, self.name, self.files = client, folder, folder.name, {}
        client.create_registered_model(self.name)
        save_model(folder / "float.onnx")
        np.savez(folder / "data.npz", x=np.eye(SAMPLES, dtype=np.float32), labels=np.arange(SAMPLES) % 2)
        self.inputs = open_inputs(self.settings(), folder)

    def settings(self, score="auto", **registry):
        data = {"path": str(self.folder / "data.npz")}
        model = {"path": str(self.folder / "float.onnx"), "name": self.name}
        values = {"model": model, "data": data, "eval": data | {"score": score}, "registry": registry}
        return build(Settings, {"target": choice("target", "onnxruntime"), **values})

    def add(self, tags=None, run=None, **model):
        """Register a version, by default with today's tags. The first gets the alias."""
        number = str(len(self.files) + 1)
        save_model(self.files.setdefault(number, self.folder / number / "model.onnx"), **model)
        own = {"param.target": "onnxruntime", "hash.model": self.inputs.source.digest}
        self.client.create_model_version(self.name, str(self.folder / number), run, {} if run else own | (tags or {}))
        if number == "1":
            self.move(number)
        return number

    def move(self, number):
        self.client.set_registered_model_alias(self.name, "champion", number)

    def promote(self, number, **values):
        """Return the alias's holder afterwards."""
        settings = self.settings(**values)
        candidate = Candidate(settings, self.inputs, "", self.files[number], self.folder)
        self.line = promote(self.client, candidate, self.client.get_model_version(self.name, number))
        return str(self.client.get_registered_model(self.name).aliases.get(settings.registry.alias))


@pytest.fixture
def registry(client, tmp_path):
    return Registry(client, tmp_path)


@pytest.mark.parametrize(
    ("holder", "challenger", "score", "winner"),
    [
        ({"wrong": 9}, {"wrong": 1, "noise": 1}, "auto", "2"),
        ({"wrong": 2}, {"wrong": 1, "noise": 1.5}, "auto", "1"),  # One sample.
        ({"noise": 1}, {"noise": 0.1}, "auto", "2"),  # A tie, and clearly closer to float.
        ({"noise": 1.5}, {"wrong": 1}, "auto", "1"),
        ({"noise": 1}, {"noise": 0.5, "seed": 1}, "none", "2"),
        ({"noise": 1}, {"noise": 0.97, "seed": 1}, "none", "1"),
    ],
)
def test_only_a_lead_beyond_chance_wins(registry, holder, challenger, score, winner):
    registry.add(**holder)
    assert registry.promote(registry.add(**challenger), score=score) == winner
    assert ("could be chance" in registry.line) == (winner == "1" and challenger != {"wrong": 1})


def test_an_alias_never_passes_to_another_target(registry):
    registry.add({"param.target": "qnn"}, wrong=20)
    assert registry.promote(registry.add(noise=0.1)) == registry.promote("2", promote="always") == "1"
    assert "it is for qnn" in registry.line
    assert registry.promote("2", alias="cpu") == "2"


@pytest.mark.parametrize("fault", ["input", "output", "no ONNX file", "damaged", "gone"])
def test_a_holder_that_cannot_be_compared_stays_unless_told(registry, fault, caplog):
    file = registry.files[registry.add(**{"input": {"width": 8}, "output": {"classes": 3}}.get(fault, {}))]
    if fault == "damaged":
        file.write_bytes(b"no model")
    elif fault not in ("input", "output"):
        file.rename(file.with_suffix(".pkl")) if fault == "no ONNX file" else file.parent.rename(file.parent.name + "x")
    assert registry.promote(registry.add(noise=0.1)) == "1"
    assert "version 1 cannot be measured" in caplog.text
    assert registry.promote("2", promote="always") == "2"


@pytest.mark.parametrize(("wrong", "forced"), [(0, "1"), (20, "2")])
def test_a_version_of_unknown_origin_stays_and_the_float_model_always_does(registry, client, wrong, forced):
    registry.add(run=client.create_run(open_experiment()[1]).info.run_id, wrong=wrong)
    assert registry.promote(registry.add(noise=0.1)) == "1"
    assert registry.promote("2", promote="always") == forced


@pytest.mark.parametrize(("target", "winner"), [("onnxruntime", "2"), ("academic", "1")])
def test_a_released_version_is_known_by_its_run(registry, client, target, winner, caplog):
    run = client.create_run(open_experiment()[1], tags={"version.quantmill": "0.1.0", "hash.model": "0ld"}).info.run_id
    client.log_param(run, "target", target)
    client.log_param(run, "model.path", "/old.onnx")
    registry.add(run=run, wrong=20)
    assert registry.promote(registry.add(noise=0.1)) == winner
    assert "comes from another source: /old.onnx (0ld)" in caplog.text


def test_the_sqnr_breaks_no_tie_between_sources(registry):
    registry.add({"hash.model": "another"}, noise=1)
    assert registry.promote(registry.add(noise=0.1)) == "1"


@pytest.mark.parametrize("mode", ["better", "always"])
def test_an_unchanged_run_leaves_an_alias_that_a_person_moved(registry, mode):
    registry.add(wrong=20)
    assert registry.promote(registry.add(noise=0.1), promote=mode) == "2"
    registry.move("1")
    assert registry.promote("2", promote=mode) == "1"
    assert registry.promote("2", promote=mode, score="none") == "2"
    registry.move("1")
    assert registry.promote("2", promote=mode) == "1"


def test_so_does_one_that_the_release_registered(registry):
    registry.add(wrong=20)
    tried = json_digest([registry.inputs.source.digest, registry.inputs.data.verify.digest, ["auto", None, True]])
    assert registry.promote(registry.add({"hash.contest": tried}, noise=0.1)) == "1"


def test_always_goes_back_to_an_earlier_file_and_never_sets_nothing(registry):
    first, worse = registry.add(noise=0.1), registry.add(wrong=20)
    assert [registry.promote(number, promote="always") for number in (first, worse, first)] == ["1", "2", "1"]
    assert registry.promote(worse, promote="never", alias="other") == "None"
