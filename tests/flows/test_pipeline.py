"""One pipeline: both runners give the same files, and a flow of the user's own can join its tasks."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import quantmill
from quantmill import tasks
from quantmill.pipeline.stages import STAGES
from tests.flows.command import stages
from tests.support.models import layer_stack, normal

EXAMPLES = Path(__file__).parents[2] / "examples"
BY_THE_CLOCK = {"latency_ms", "float_latency_ms", "speedup"}


def write_inputs(folder):
    onnx.save(layer_stack(outliers=[1]), folder / "m.onnx")
    np.savez(folder / "data.npz", h0=normal(96, 64))
    return folder / "m.onnx", folder / "data.npz"


def comparable(folder):
    metrics, config = (
        json.loads((folder / "metrics.json").read_text()),
        yaml.safe_load((folder / "config.yaml").read_text()),
    )
    files = {name: (folder / name).read_bytes() for name in ("model.onnx", "encodings.json")}
    return files, {name: metrics[name] for name in metrics.keys() - BY_THE_CLOCK}, config | {"output_dir": None}


@pytest.mark.parametrize(
    ("settings", "ran"),
    [
        ({"calibration": "minmax", "refine": "gptq"}, {"refine", "replan"}),
        (
            {"search": "auto", "search.objective": "size", "gate.min_sqnr_db": 24, "train": "lsq", "train.steps": 4},
            {"refine", "search", "replan", "train"},
        ),
    ],
    ids=["fallback", "search and training"],
)
def test_both_runners_write_the_same_files(settings, ran, command, tmp_path):
    model, data = write_inputs(tmp_path)
    words = [f"{key}={value}" for key, value in settings.items()]
    done = command.call(f"model.path={model}", f"data.path={data}", *words, cwd=tmp_path)
    assert ran <= set(stages(done.stdout, "computed"))
    keywords = {key.replace(".", "__"): value for key, value in settings.items()}
    quantmill.quantize(model, data, output_dir=tmp_path / "in-memory", **keywords)
    assert comparable(tmp_path / "out") == comparable(tmp_path / "in-memory")


def test_each_stage_is_a_prefect_task():
    from prefect import Task

    assert [name for name in tasks.__all__ if isinstance(getattr(tasks, name), Task)] == list(STAGES)


def test_a_users_task_changes_the_plan_between_two_stages(command, tmp_path):
    model, data = write_inputs(tmp_path)
    arguments = [sys.executable, EXAMPLES / "own_flow.py", model, data, "M1"]
    done = subprocess.run(arguments, cwd=tmp_path, env=command.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plan, run = quantmill.load_plan(tmp_path / "out"), command.runs()[-1]
    assert plan.operations["M1"].inputs[0].reason == "it reads outliers" and plan.operations["M2"].reads_integers
    assert run.info.status == "FINISHED" and run.data.metrics["sqnr_db"] > 25
    ran = command.prefect_rows(
        f"select name from task_run where flow_run_id = '{run.data.tags['prefect.flow_run_id']}'"
    )
    assert {"calibrate", "keep_input_in_float", "export"} <= {name.rpartition("-")[0] for (name,) in ran}
