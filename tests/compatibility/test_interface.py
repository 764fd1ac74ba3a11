"""A program written against 60d6c3d keeps working. This file passes with that release too."""

import importlib
import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import quantmill
from quantmill.flows.config.arguments import setting_names, to_overrides
from tests.flows.command import Command

RELEASED = json.loads((Path(__file__).parent / "60d6c3d" / "interface.json").read_text())
# Values that the released docs offer, beside those of the groups.
VALUES = {
    "precision": ["w8a8", "w8a16", "w4a8", "w4", "w8"],
    "search.objective": ["speed", "size"],
    "train.scope": ["auto", "model", "blocks", "both"],
    "train.weights": ["lsq", "adaround", "none"],
    "train.activations": ["lsq", "pact", "none"],
    "device": ["auto", "cpu", "cuda", "cuda:1"],
    "export.opset": [13, 21],
    "data.resize": ["auto", "none", "stretch", "letterbox", 256, [256, 128]],
    "data.interpolation": ["bilinear", "bicubic", "lanczos", "nearest"],
    "data.channel_order": ["rgb", "bgr"],
    "data.layout": ["auto", "nchw", "nhwc"],
    "data.text_unit": ["auto", "line", "window"],
    "eval.score": ["auto", "none", "top1", "perplexity", "spearman", "my.score"],
}
# A delegate of its own is how a program comes by a plan.
DELEGATE = """
import quantmill

variables = []

class Recording(quantmill.LSQDelegator):
    def __init__(self, config, variable):
        super().__init__(config, variable, is_parameter_trainable=True, is_scale_trainable=True)
        variables.append(variable)
"""


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_keeps_its_members_and_takes_the_same_calls(name):
    assert name in quantmill.__all__
    public = getattr(quantmill, name)
    for member, parameters in RELEASED["names"][name].items():
        if parameters is None:
            assert hasattr(public, member) or member in public.__dataclass_fields__
            continue
        signature = inspect.signature(getattr(public, member) if member else public)
        positional = [key for key, kind, _ in parameters if kind == "POSITIONAL_OR_KEYWORD"]
        assert list(signature.parameters)[: len(positional)] == positional
        signature.bind(**{key: None for key, _, _ in parameters})
        signature.bind(**{key: None for key, kind, optional in parameters if not optional and kind != "VAR_KEYWORD"})


def test_every_setting_and_choice_is_still_there():
    assert set(RELEASED["settings"]) <= set(setting_names())
    words = [f"{group}={','.join(names)}" for group, names in RELEASED["choices"].items()]
    assert len(to_overrides(words, multirun=True)) == len(words)


@pytest.mark.parametrize("key", VALUES)
def test_every_value_is_still_taken(key):
    for value in VALUES[key]:
        with pytest.raises(quantmill.InputError, match=r"does not exist|CUDA devices"):  # Only past the settings.
            quantmill.quantize("absent.onnx", "absent.npz", **{key.replace(".", "__"): value})


def test_a_program_that_quantizes_trains_and_simulates(released, monkeypatch):
    (released / "recording_delegate.py").write_text(DELEGATE)
    monkeypatch.syspath_prepend(released)
    data = dict(np.load(released / "data.npz"))
    with pytest.raises(quantmill.GateError) as miss:
        quantmill.quantize(
            str(released / "model.onnx"),
            released / "data.npz",
            eval=data,
            target="onnxruntime-avx2",
            calibration="mse",
            train={"method": "lsq", "steps": 2, "weights": {"_target_": "recording_delegate.Recording"}},
            gate__min_sqnr_db=99,
            output_dir=released / "out",
        )
    result = miss.value.result
    assert isinstance(result, quantmill.Result)
    assert result.model_path == released / "out" / "model.onnx"
    assert all(isinstance(text, str) for text in result.warnings + result.notes)
    released_metrics = json.loads((released / "default" / "metrics.json").read_text())
    assert set(released_metrics) <= set(result.metrics)
    assert 25 < result.metrics["sqnr_db"] < 99

    weight = importlib.import_module("recording_delegate").variables[0]
    assert isinstance(weight, quantmill.QuantableVariable) and weight.is_parameter
    operation = weight.plan.operations["hidden"]
    config = operation.inputs[0]
    assert isinstance(operation, quantmill.OperationQuantizationConfig)
    assert isinstance(config, quantmill.TensorQuantizationConfig)
    assert (config.state.name, config.dominated_by, config.policy.bits) == ("ACTIVATED", config, 8)

    executor, feed = quantmill.TorchExecutor(weight.plan, "cpu"), {"x": torch.from_numpy(data["x"])}
    plain = executor.run(feed, outputs=["y"], quantized=True)["y"]
    delegate = quantmill.PACTFakeQuantize(config, alpha=0.1, decay=0)
    assert isinstance(delegate, quantmill.TorchQuantizeDelegate)
    executor.register_quantize_delegate(config, delegate)
    assert not torch.allclose(executor.run(feed)["y"], plain, atol=0.1)
    executor.remove_quantize_delegate(config)
    delegate.withdraw()
    assert torch.equal(executor.run(feed)["y"], plain)
    assert issubclass(quantmill.InputError, ValueError) and issubclass(quantmill.VerificationError, Exception)


@pytest.mark.parametrize(
    ("line", "code", "expected"),
    [
        ("--version", 0, "quantmill "),
        ("-h", 0, "usage: quantmill"),
        ("inspect model.onnx --config default/config.yaml", 0, "Gemm"),
        ("compare --format csv", 0, "run_id,name,status"),
        ("compare --format table", 0, "status"),
        ("cache --older-than 30d --max-size 20GB", 0, "Removed 0 entries"),
        ("log", 0, "Runs logged"),
        # These are refused only after their options have been understood.
        ("ui --port 0", 2, "from 1 to 65535"),
        ("deploy a --config default/config.yaml --pool p --cron @daily --timezone UTC", 2, "PREFECT_API_URL"),
        ("deploy a --interval 60", 2, "PREFECT_API_URL"),
        ("--multirun --pool p --objective min:size_mb seed=0,1", 2, "QUANTMILL_STORE"),
        ("-m hydra/launcher=joblib hydra.launcher.n_jobs=2 model.path=m.onnx", 2, "no data"),
        (
            "-m hydra/sweeper=optuna hydra/sweeper/sampler=random hydra.sweeper.n_trials=2 hydra.sweeper.n_jobs=1 "
            "hydra.sweeper.sampler.seed=1 --objective score model.path=m.onnx",
            2,
            "no data",
        ),
    ],
)
def test_every_command_keeps_its_flags(line, code, expected, released):
    done = Command(released / "home").call(*line.split(), cwd=released, code=code)
    assert expected in done.stdout + done.stderr
