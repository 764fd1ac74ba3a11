"""Runs that fail or are stopped: what they say, what they record, and what they leave alone."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from tests.flows.command import Command, contents, noise, stages


def change_data(change):
    def spoil(folder):
        with np.load(folder / "data.npz") as arrays:
            name = next(name for name in arrays if name != "labels")
            changed = change(name, arrays[name])
        np.savez(folder / "data.npz", **changed)

    return spoil


def cut_model(share):
    def spoil(folder):
        whole = (folder / "model.onnx").read_bytes()
        (folder / "model.onnx").write_bytes(whole[: int(len(whole) * share)])

    return spoil


BAD_INPUTS = {
    "missing model": (lambda folder: (folder / "model.onnx").unlink(), "model.onnx"),
    "empty model": (cut_model(0), "empty"),
    "truncated model": (cut_model(0.5), "model.onnx"),
    "wrong shape": (change_data(lambda name, array: {name: array[..., :5]}), "shape"),
    "wrong name": (change_data(lambda name, array: {"pixels": array, "depth": array}), "pixels"),
    "NaN": (change_data(lambda name, array: {name: np.where(array == array.max(), np.nan, array)}), "NaN"),
}


@pytest.mark.parametrize(("spoil", "cause"), BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_bad_input_exits_2_with_one_message_and_leaves_earlier_outputs(first, command, example, spoil, cause, tmp_path):
    folder = shutil.copytree(example, tmp_path / "inputs")
    shutil.copytree(first.folder / "out", folder / "out")
    spoil(folder)
    done = command.call("model.path=model.onnx", "data.path=data.npz", cwd=folder, code=2)
    [message] = noise(done.stderr)
    assert cause in message.replace(str(tmp_path), "")
    assert contents(folder / "out") == contents(first.folder / "out")
    run = command.runs()[-1]
    assert (run.info.status, f"error: {run.data.tags['error']}") == ("FAILED", message)


def test_an_unwritable_output_dir_is_refused_before_any_work(tmp_path):
    (tmp_path / "file").touch()  # Unlike a folder's permissions, this stops root too.
    done = Command(tmp_path / "home").run("output_dir=file/out", cwd=tmp_path, code=2)
    [message] = done.stderr.splitlines()
    assert "output_dir" in message
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("words", "name"),
    [([], "config.yaml"), (["-m", "seed=0,1"], "seed-1/model.onnx.data"), (["-m", "seed=0,1"], "pareto.png")],
)
def test_a_users_file_in_output_dir_is_refused_before_any_work(words, name, tmp_path):
    (file := tmp_path / "out" / name).parent.mkdir(parents=True)
    file.write_text("lr: 0.1")
    [message] = Command(tmp_path / "home").run(*words, cwd=tmp_path, code=2).stderr.splitlines()
    assert f"holds {file.name}," in message
    assert [(path, path.read_text()) for path in tmp_path.rglob("*") if path.is_file()] == [(file, "lr: 0.1")]


def wait_until_training(command, process, earlier_runs):
    """Return once MLflow shows a loss for a run that is still going on."""
    while not any("train_loss" in run.data.metrics for run in command.runs()[earlier_runs:]):
        assert process.poll() is None, process.communicate()
        time.sleep(0.3)


def test_ctrl_c_leaves_no_server_behind_and_earlier_outputs_whole(first, tiny, tmp_path):
    command = first.command
    shutil.copytree(first.folder / "out", tmp_path / "out")
    earlier_runs = len(command.runs())
    with command.start(*tiny, "train=lsq", "train.steps=1000000", cwd=tmp_path) as process:
        try:
            wait_until_training(command, process, earlier_runs)
            [server] = psutil.Process(process.pid).children()
            os.killpg(process.pid, signal.SIGINT)  # To the whole group, as a terminal does.
            _, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert not is_alive(server)
    assert contents(tmp_path / "out") == contents(first.folder / "out")
    [message] = noise(stderr)
    assert (process.returncode, message[:18]) == (1, "error: Interrupted")
    assert command.runs()[-1].info.status == "KILLED"


# The command, with Ctrl-C at the moment when it first looks for a module.
INTERRUPTED_AT = """
import signal, sys

class Interrupter:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
from quantmill.flows.cli import main
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize("module", ["yaml", "hydra", "platformdirs", "numpy._core._exceptions", "torch"])
def test_ctrl_c_during_start_up_gives_one_line(module, tmp_path):
    env = os.environ | {"QUANTMILL_HOME": str(tmp_path / "home"), "PREFECT_API_URL": ""}
    command = [sys.executable, "-c", INTERRUPTED_AT, module]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    [message] = done.stderr.splitlines()
    assert (done.returncode, message[:18]) == (1, "error: Interrupted")


def test_ctrl_c_between_the_start_of_the_flow_and_its_first_task_gives_one_line(first, tmp_path):
    program = """
import signal, sys
from quantmill.flows import cli
from quantmill.flows.cli import handlers
from contextlib import contextmanager

@contextmanager
def services(*arguments, services=handlers.services):
    with services(*arguments):
        sys.modules["quantmill.tasks.tracked_run"].check_inputs = lambda runner: signal.raise_signal(signal.SIGTERM)
        yield

handlers.services = services
sys.exit(cli.main())
"""
    run = dict(cwd=tmp_path, env=first.command.environment(), capture_output=True, text=True, check=False)
    [message] = subprocess.run([sys.executable, "-c", program], **run).stderr.splitlines()
    assert message.startswith("error: Interrupted")


@pytest.mark.parametrize("trial", range(2))
def test_after_kill_9_the_next_run_goes_on_to_the_same_bytes(first, command, tiny, trial, tmp_path):
    """The first trial has the embedded server, and is killed in training. benchmarks/killing.py has many more."""
    words = *tiny, "train=lsq", "train.steps=150", "verify=none", f"seed={30 + trial}"
    earlier_runs, finished = len(command.runs()), []
    with (command if trial else first.command).start(*words, cwd=tmp_path) as process:
        try:
            while ("inputs" if trial else "calibrate") not in finished:
                finished.append(process.stdout.readline().split()[0])
            if not trial:
                wait_until_training(command, process, earlier_runs)
            time.sleep(random.Random(trial).uniform(0, 0.3))
            servers = psutil.Process(process.pid).children()
        finally:
            process.kill()
    assert command.runs()[earlier_runs].info.status == "RUNNING"
    again = command.call(*words, cwd=tmp_path)
    assert not set(finished) & set(stages(again.stdout, "computed"))
    assert [run.info.status for run in command.runs()[earlier_runs:]] == ["KILLED", "FINISHED"]
    assert not list((command.home / "running").iterdir())
    undisturbed = Command(tmp_path / "home", command.prefect_url, {"MLFLOW_TRACKING_URI": command.mlflow.tracking_uri})
    undisturbed.call(*words, "output_dir=whole", cwd=tmp_path)
    assert (tmp_path / "out" / "model.onnx").read_bytes() == (tmp_path / "whole" / "model.onnx").read_bytes()
    deadline = time.monotonic() + 120
    while any(map(is_alive, servers)):
        assert time.monotonic() < deadline, "The embedded server outlived the command"
        time.sleep(0.1)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
