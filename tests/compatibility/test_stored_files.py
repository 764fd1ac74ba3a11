"""What users stored with 60d6c3d opens whole."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import yaml

import quantmill
from quantmill.flows.config.composition import compose_settings, hydra_session, settings_from
from quantmill.output_ownership import own_files
from quantmill.settings import Target, build, choice
from quantmill.tasks.cache.store import Store
from quantmill.tasks.tracking.mlflow_store import unlogged_folder_of
from tests.flows.command import Command, noise, stages

CONFIGS = ["default", "searched", "qnn"]


@pytest.fixture
def command(released, prefect_url):
    return Command(released / "home", prefect_url)


def read(file):
    return yaml.safe_load(file.read_text()) if file.suffix == ".yaml" else json.loads(file.read_text())


def part_of(now, then):
    """Return `now` without the keys that `then` lacks."""
    if isinstance(then, dict):
        return {key: part_of(now[key], value) for key, value in then.items()}
    return [part_of(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now


def largest_pair(file):
    [weights] = [item for item in onnx.load(file).graph.initializer if list(item.dims) in ([32, 16], [16, 32])]
    values = onnx.numpy_helper.to_array(weights).astype(int)
    return np.abs((values if values.shape == (32, 16) else values.T).reshape(16, 2, 16).sum(1)).max()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_keeps_every_value_and_its_target_gains_only_the_schemas_defaults(name, released):
    saved = read(file := released / name / "config.yaml")
    with hydra_session([], file):
        settings = compose_settings([])
    assert part_of(dataclasses.asdict(settings), saved) == saved
    assert settings.target == build(Target, saved["target"])
    assert settings.target.weights.pair_limit is None


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_runs_again_into_its_own_output_dir_with_every_metric(name, released, command):
    before = read(released / name / "metrics.json")
    done = command.call("--config", f"{name}/config.yaml", cwd=released)
    assert (noise(done.stderr), "no effect" in done.stderr, stages(done.stdout, "reused")) == ([], False, [])
    # A replay has no search, and a refinement that finds nothing to try reports no gain.
    names = {metric for metric in before if metric != "changed_layers" and not metric.endswith("_gain_db")}
    assert names <= set(read(released / name / "metrics.json"))


def test_the_default_targets_config_still_gives_full_range_weights(released, command):
    assert largest_pair(released / "default" / "model.onnx") > 128
    command.call("--config", "default/config.yaml", "verify=none", "output_dir=replay", cwd=released)
    assert largest_pair(released / "replay" / "model.onnx") > 128
    command.call("--config", "default/config.yaml", "verify=none", "target=onnxruntime", cwd=released)
    assert largest_pair(released / "default" / "model.onnx") <= 128


@pytest.mark.parametrize(("name", "target"), [("default", "onnxruntime"), ("qnn", "qnn")])
def test_encodings_are_exported_again_to_the_same_graph(name, target, released):
    settings = dict(target=target, export__encodings=released / name / "encodings.json", output_dir=released / "again")
    result = quantmill.quantize(released / "model.onnx", released / "data.npz", **settings)
    expected = onnx.load(released / name / "model.onnx").graph
    expected.ClearField("value_info")
    assert onnx.load(result.model_path).graph == expected


def test_full_range_encodings_are_said_to_be_so_and_current_ones_are_not(released, command):
    words = "model.path=model.onnx", "data.path=data.npz"
    assert "full-range" in command.call(*words, "export.encodings=default/encodings.json", cwd=released).stderr
    assert largest_pair(released / "out" / "model.onnx") > 128
    quantmill.quantize(released / "model.onnx", released / "data.npz", verify="none", output_dir=released / "out")
    assert "full-range" not in command.call(*words, "export.encodings=out/encodings.json", cwd=released).stderr


def test_every_output_is_recognized_and_stale_ones_are_deleted(released):
    assert own_files(released / "sweep", ["pareto.png"]) == ["pareto.png"]
    quantmill.quantize(released / "model.onnx", released / "data.npz", verify="none", output_dir=released / "qnn")
    assert not list((released / "qnn" / "qnn").iterdir())


def test_a_store_entry_is_read_listed_and_pruned(released, command):
    [entry] = (released / "home" / "store" / "dispatch").iterdir()
    found = Store(released / "home" / "store").find(f"dispatch/{entry.name}")
    assert found.summary == read(entry / "entry.json")["summary"]
    assert ": 1 entries" in command.call("cache", cwd=released).stdout
    assert "Removed 1 entries" in command.call("cache", "--max-size", "0", cwd=released).stdout
    assert not entry.exists()


def test_an_unlogged_record_is_logged(released, command, monkeypatch):
    monkeypatch.setenv("QUANTMILL_HOME", str(released / "home"))
    [waiting] = (released / "home" / "unlogged").iterdir()
    assert waiting == unlogged_folder_of("sqlite:////released/home/mlflow.db")
    [run_id] = [record.name for record in waiting.glob("*/")]
    waiting.rename(unlogged_folder_of(command.mlflow.tracking_uri))
    assert "Runs logged: 1. Still waiting: 0." in command.call("log", cwd=released).stdout
    run, metrics = command.mlflow.get_run(run_id), read(released / "qnn" / "metrics.json")
    assert (run.info.status, run.data.metrics, len(run.outputs.model_outputs)) == ("FINISHED", metrics, 1)
    assert len(command.mlflow.list_artifacts(run_id, "qnn")) == 3


def test_compare_gives_the_same_json_for_the_same_runs(released, command):
    then = read(released / "compare.json")
    runs = [run["run_id"] for run in then["runs"]]
    assert part_of(json.loads(command.call("compare", *runs, "--format", "json", cwd=released).stdout), then) == then


@pytest.mark.parametrize("home", ["home", "moved"])
def test_a_registered_version_is_the_champion_that_a_new_one_must_beat(home, released, prefect_url):
    command = Command((released / "home").rename(released / home), prefect_url)
    words = "model.path=model.onnx", "data.path=data.npz", "model.name=tiny", "precision=w4", "refine=none"
    done = command.call(*words, cwd=released)
    assert "Registered tiny version 2." in done.stdout
    assert "version 1 has a score of" in done.stdout or "Version 1 stays champion: on" in done.stdout
    assert (released / "home").exists() == (home == "home")


def test_deployments_run_from_their_entry_points_and_parameters(released, command):
    program = """
import inspect, json, sys
from prefect.flows import load_flow_from_entrypoint

for deployment in json.load(sys.stdin):
    flow = load_flow_from_entrypoint(deployment["entrypoint"])
    assert flow.name == deployment["flow"]
    if deployment["parameters"]:
        flow(**deployment["parameters"])
    else:
        inspect.signature(flow.fn).bind(request={})
"""
    (released / "default" / "model.onnx").unlink()
    with (released / "deployments.json").open() as deployments:
        subprocess.run([sys.executable, "-c", program], stdin=deployments, env=command.environment(), check=True)
    assert largest_pair(released / "default" / "model.onnx") > 128


def test_a_deployments_overrides_leave_its_target_as_it_was(released):
    [config] = [found["parameters"]["config"] for found in read(released / "deployments.json") if found["parameters"]]
    vnni = build(Target, choice("target", "onnxruntime-vnni"))
    rules = [rule for rule in vnni.rules if rule.ops not in (["LSTM"], ["HardSigmoid"])]
    precisions = [precision for precision in vnni.precisions if precision not in ("w2", "fp16")]
    expected = dataclasses.replace(vnni, name="onnxruntime", precisions=precisions, small_share=0, rules=rules)
    assert settings_from(config, ["seed=1"]).target == expected
