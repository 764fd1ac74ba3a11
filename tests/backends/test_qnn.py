"""The float model and the encodings under qnn/."""

import itertools
import json
import os
import subprocess

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import quantmill
from quantmill import TorchExecutor, TorchQuantizeDelegate
from tests.support.models import Case, images, residual_cnn, run, sqnr_db, token_ids, transformer

CASES = [
    (network, data, precision)
    for network, data in ((residual_cnn, images), (transformer, token_ids))
    for precision in ("w8a8", "w8a16", "w4a8")
]

_FLOAT_ERROR = 1e-5  # Of a tensor's largest value: a sum of up to 72 float32 products, in another order.

_IN_AIMET = """
import sys, numpy, onnx
from aimet_onnx.quantsim import QuantizationSimModel, load_encodings_to_sim
from aimet_onnx.utils import OrtInferenceSession
for folder in sys.argv[1:]:
    feed = dict(numpy.load(f"{folder}/feed.npz"))
    for layout in ("0.6.1", "1.0.0"):
        simulation = QuantizationSimModel(onnx.load(f"{folder}/model.onnx"), dummy_input=feed)
        load_encodings_to_sim(simulation, f"{folder}/encodings-{layout}.json", strict=False)
        model = simulation.model.model
        quantizers = [node for node in model.graph.node if node.op_type == "QcQuantizeOp"]
        rounded = {node.name.removeprefix("QcQuantizeOp_"): node.output[0] for node in quantizers}
        unseen = set(rounded.values()) - {output.name for output in model.graph.output}
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, unseen))
        results = OrtInferenceSession(model, simulation.providers).run(list(rounded.values()), feed)
        numpy.savez(f"{folder}/{layout}.npz", **dict(zip(rounded, results)))
"""


class TakingOver(TorchQuantizeDelegate):
    """Checks AIMET's rounding of one tensor against ours, and goes on with AIMET's.

    Float sums in another order may put a value on the other side of a tie. End to end, that step would spread through
    the rest of its sample, and hide any fault of its size.
    """

    def __init__(self, theirs):
        super().__init__()
        self.theirs, self.checked = torch.from_numpy(theirs), False

    def forward(self, tensor, config):
        doubt = _FLOAT_ERROR * tensor.abs().max()
        below, above = (config.fake_quantize(tensor + shift) for shift in (-doubt, doubt))
        distance = torch.stack([below, config.fake_quantize(tensor), above]).sub(self.theirs).abs().amin(0)
        assert distance.max() < 0.05 * config.scale, config.id
        self.checked = True
        return self.theirs


def exported(network, data, precision):
    case = Case(network(), data(), "qnn", precision)
    plan = case.calibrated()
    return case.exported(plan).parent / "qnn", case.feed, plan


def rounded_as_the_layout_says(model, activations):
    """Put real = (code + offset) x scale after every tensor that has an encoding, in float ops."""
    graph, steps = model.graph, []

    def rounding(name):
        (encoding,) = activations[name]
        for part in ("scale", "min", "max"):
            graph.initializer.append(numpy_helper.from_array(np.float32(encoding[part]), f"{name}.{part}"))
        text = [("Clip", [name, f"{name}.min", f"{name}.max"]), ("Div", [f"{name}.0", f"{name}.scale"])]
        text += [("Round", [f"{name}.1"]), ("Mul", [f"{name}.2", f"{name}.scale"])]
        return [helper.make_node(op, inputs, [f"{name}.{index}"]) for index, (op, inputs) in enumerate(text)]

    steps += [step for item in graph.input if item.name in activations for step in rounding(item.name)]
    for node in graph.node:
        node.input[:] = [f"{name}.3" if name in activations else name for name in node.input]
        steps += [node, *(step for name in node.output if name in activations for step in rounding(name))]
    graph.output[0].name += ".3" * (graph.output[0].name in activations)
    rounded = helper.make_graph(steps, "rounded", graph.input, graph.output, graph.initializer)
    return helper.make_model(rounded, opset_imports=model.opset_import, ir_version=model.ir_version)


@pytest.mark.parametrize(("network", "data", "precision"), CASES)
def test_the_encodings_applied_to_the_float_model_give_the_simulation(network, data, precision):
    folder, feed, plan = exported(network, data, precision)
    simulated = TorchExecutor(plan).run(feed)["y"].numpy()
    old, new = (json.loads((folder / f"encodings-{layout}.json").read_text()) for layout in ("0.6.1", "1.0.0"))
    model = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    constants = {item.name for item in model.graph.initializer}
    assert not {"QuantizeLinear", "DequantizeLinear"} & {node.op_type for node in model.graph.node}
    assert sqnr_db(simulated, run(rounded_as_the_layout_says(model, old["activation_encodings"]), feed)[0]) > 50
    for side in ("activation_encodings", "param_encodings"):
        assert {item["name"]: list(zip(item["scale"], item["offset"], strict=True)) for item in new[side]} == {
            name: [(item["scale"], item["offset"]) for item in channels] for name, channels in old[side].items()
        }
    stored = {item.name: numpy_helper.to_array(item) for item in model.graph.initializer}
    biases = {node.input[2] for node in model.graph.node if len(node.input) > 2}
    assert {item["name"] for item in new["param_encodings"]} == constants - biases - {"one"}
    weights = [item for item in new["param_encodings"] if stored[item["name"]].ndim > 1]
    assert all(item["is_sym"] and set(item["offset"]) == {-(2 ** (item["bw"] - 1))} for item in weights)


@pytest.mark.skipif("AIMET_PYTHON" not in os.environ, reason="set AIMET_PYTHON to a Python that has aimet-onnx")
def test_aimet_loads_both_layouts_and_reproduces_the_simulation():
    results = [exported(*case) for case in CASES]
    for folder, feed, _ in results:
        np.savez(folder / "feed.npz", **feed)
    subprocess.run([os.environ["AIMET_PYTHON"], "-c", _IN_AIMET, *(folder for folder, _, _ in results)], check=True)
    for (folder, feed, plan), layout in itertools.product(results, ("0.6.1", "1.0.0")):
        theirs, executor = np.load(folder / f"{layout}.npz"), TorchExecutor(plan)
        nodes = {node.name: [*node.input, *node.output] for node in onnx.load(folder / "model.onnx").graph.node}
        delegates = {
            port.config: TakingOver(theirs[nodes[name][index]])
            for name, operation in plan.operations.items()
            for index, port in enumerate(operation.ports())
            if port.config.rounds and not port.value.is_initializer()
        }
        with executor.delegating(delegates):
            np.testing.assert_array_equal(executor.run(feed)["y"], theirs["y"])
        assert len(delegates) > 4 and all(delegate.checked for delegate in delegates.values())


def test_a_run_for_another_target_removes_the_stale_files_and_no_others(tmp_path):
    settings = dict(calibration="minmax", refine="none", verify="none", output_dir=tmp_path)
    quantmill.quantize(residual_cnn(), images(), target="qnn", **settings)
    names = {file.name for file in (tmp_path / "qnn").iterdir()}
    assert names == {"model.onnx", "encodings-0.6.1.json", "encodings-1.0.0.json"}
    (tmp_path / "qnn" / "notes.txt").write_text("mine")
    quantmill.quantize(residual_cnn(), images(), **settings)
    assert [file.name for file in (tmp_path / "qnn").iterdir()] == ["notes.txt"]
