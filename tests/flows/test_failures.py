"""Runs that fail or are stopped: what they say, what they record, and what they leave alone."""

import os
import shutil
import signal
import socket
import time

import numpy as np
import psutil
import pytest

from tests.flows.command import OUTPUTS, Command, contents, noise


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
    done = command.run("model.path=model.onnx", "data.path=data.npz", cwd=folder, code=2)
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


def test_a_sweep_goes_on_after_a_trial_fails_in_a_late_task(command, tmp_path):
    done = command.run("-m", "overrides=[{name:absent}],[]", "verify=none", cwd=tmp_path, code=2)
    [message] = noise(done.stderr)
    assert "absent" in message
    failed, finished = command.runs()[-2:]
    assert (failed.info.status, finished.info.status) == ("FAILED", "FINISHED")
    assert f"{failed.info.run_name} failed" in " ".join(done.stdout.split())
    assert sorted(contents(tmp_path / "out" / finished.info.run_name)) == OUTPUTS


def test_an_absent_prefect_server_is_explained(first, tmp_path):
    with socket.socket() as ours:  # Bound and not listening, so that it refuses.
        ours.bind(("127.0.0.1", 0))
        command = Command(first.command.home, f"http://127.0.0.1:{ours.getsockname()[1]}/api")
        [message] = command.run(cwd=tmp_path, code=2).stderr.splitlines()
    assert "PREFECT_API_URL does not answer" in message


def wait_until_training(command, process, earlier_runs):
    """Return once MLflow shows a loss for a run that is still going on."""
    while not any("train_loss" in run.data.metrics for run in command.runs()[earlier_runs:]):
        assert process.poll() is None, process.communicate()
        time.sleep(0.3)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_run_leaves_no_server_behind_and_earlier_outputs_whole(first, stop, tmp_path):
    command = first.command
    shutil.copytree(first.folder / "out", tmp_path / "out")
    earlier_runs = len(command.runs())
    with command.start("train=lsq", "train.steps=1000000", cwd=tmp_path) as process:
        try:
            wait_until_training(command, process, earlier_runs)
            [server] = psutil.Process(process.pid).children()
            os.killpg(process.pid, stop)  # To the whole group, as a terminal does.
            _, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    deadline = time.monotonic() + (120 if stop == signal.SIGKILL else 0)
    while is_alive(server):
        assert time.monotonic() < deadline, "The embedded server outlived the command"
        time.sleep(0.1)
    assert contents(tmp_path / "out") == contents(first.folder / "out")
    if stop != signal.SIGKILL:
        [message] = noise(stderr)
        assert (process.returncode, message[:18]) == (1, "error: Interrupted")
        assert command.runs()[-1].info.status == "KILLED"


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
