"""What goes wrong around a run: the network, the disk, the memory, MLflow and the work pools."""

import logging
import os
import shutil
import socket
import subprocess
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import yaml
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from quantmill.errors import InputError
from quantmill.flows.cli.terminal import showing_log
from quantmill.pipeline import stages as pipeline
from tests.flows.command import OUTPUTS, Command, contents, noise, stages
from tests.support.models import model_from, normal, weight


def before_export(monkeypatch, action):
    export = pipeline.exporter.export
    monkeypatch.setattr(pipeline.exporter, "export", lambda *arguments: (action(*arguments), export(*arguments))[1])


def test_a_lost_connection_is_tried_again_and_bad_input_is_not(command, tiny, monkeypatch, tmp_path):
    errors = [InputError("Not this."), ConnectionResetError("by s3://ann:swordfish@host")]

    def fail(*_):
        if errors:
            raise errors.pop(0)

    before_export(monkeypatch, fail)
    assert "Try" not in command.call(*tiny, "verify=none", "seed=21", cwd=tmp_path, code=2).stderr
    done = command.call(*tiny, "verify=none", "seed=21", cwd=tmp_path)
    assert "Try 1 of export failed: ConnectionResetError: by s3://***@host" in done.stderr
    assert not command.prefect_rows("SELECT message FROM log WHERE message LIKE '%swordfish%'")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="Needs /dev/full")
def test_a_full_disk_is_named_and_harms_nothing(command, tiny, monkeypatch, tmp_path):
    before_export(monkeypatch, lambda *_: Path("/dev/full").write_bytes(b"weights"))
    [message] = noise(command.call(*tiny, "verify=none", "seed=22", cwd=tmp_path, code=1).stderr)
    assert "The disk is full" in message
    monkeypatch.undo()
    assert stages(command.call(*tiny, "verify=none", "seed=22", cwd=tmp_path).stdout, "computed") == ["export", "size"]


@pytest.fixture
def small_disk(tmp_path):
    """Yield a folder that is a disk of 40 MB to programs started with a prefix, that prefix, and our way in."""
    (folder := tmp_path / "disk").mkdir()
    if not shutil.which("unshare"):
        pytest.skip("Needs Linux's unshare")
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=40m none "$0" && echo mounted && cat', folder]
    with subprocess.Popen(mount, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("Needs the right to make a mount namespace")
        prefix = "nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"
        yield folder, prefix, Path(f"/proc/{holder.pid}/root{folder}")


@pytest.mark.long
def test_a_disk_that_fills_under_the_databases_too_is_named_and_harms_nothing(small_disk, tiny, tmp_path):
    folder, prefix, inside = small_disk
    command = Command(folder / "home", prefix=prefix)
    words = *tiny, "train=lsq", "train.steps=200", "verify=none", f"output_dir={folder}/out"
    with command.start(*words, cwd=tmp_path) as process:
        next(line for line in process.stdout if line.startswith("calibrate"))
        with pytest.raises(OSError, match="No space"):
            (inside / "filler").write_bytes(bytes(50 << 20))
        [message] = noise(process.communicate()[1])
    assert (process.returncode, "The disk is full" in message) == (1, True)
    assert "The disk is full" in command.run(*words, cwd=tmp_path, code=1).stderr
    (inside / "filler").unlink()
    assert stages(command.run(*words, cwd=tmp_path).stdout, "computed") == ["train", "export", "size"]
    shutil.copy(inside / "home" / "mlflow.db", tmp_path)
    assert [run.info.status for run in Command(tmp_path).runs()] == ["KILLED", "FINISHED"]


def test_a_home_with_no_room_is_refused_before_a_database_is_touched(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=4096))
    [message] = Command(tmp_path / "home").call(cwd=tmp_path, code=1).stderr.splitlines()
    assert f"The disk is full at {tmp_path / 'home'}" in message
    assert not list((tmp_path / "home").iterdir())


def limited_to(megabytes):
    return "bash", "-c", f'ulimit -f {int(megabytes * 1024)} && exec "$@"', "bash"


@pytest.mark.parametrize("megabytes", [0, 2])
def test_a_file_size_limit_that_the_databases_exceed_is_named_before_they_are_touched(megabytes, tmp_path):
    [message] = Command(tmp_path / "home", prefix=limited_to(megabytes)).run(cwd=tmp_path, code=1).stderr.splitlines()
    assert "ulimit -f" in message
    assert not list((tmp_path / "home").iterdir())


def test_a_file_size_limit_that_a_stage_exceeds_is_named_and_harms_nothing(first, prefect_url, tmp_path):
    text = "g (float[N,2048] x) => (float[N,2048] y) { y = MatMul(x, w) }"
    onnx.save(model_from(text, w=weight(2048, 2048)), tmp_path / "m.onnx")
    np.save(tmp_path / "d.npy", normal(16, 2048))
    shutil.copy(first.command.home / "mlflow.db", tmp_path)
    words = "model.path=m.onnx", "data.path=d.npy", "calibration=minmax", "refine=none", "verify=none"
    [message] = noise(Command(tmp_path, prefect_url, prefix=limited_to(12)).run(*words, cwd=tmp_path, code=1).stderr)
    assert "The file-size limit of 12.6 MB" in message
    assert "load" in stages(Command(tmp_path, prefect_url).call(*words, cwd=tmp_path).stdout, "computed")


def test_progress_that_nobody_reads_does_not_stop_the_work():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as closed, redirect_stdout(closed), showing_log():
        logging.getLogger("quantmill").info("load")
        assert os.path.samestat(os.fstat(writing), Path(os.devnull).stat())


def test_out_of_memory_halves_the_batch_and_the_config_repeats_the_run(command, tiny, monkeypatch, tmp_path):
    collect = pipeline.calibration.collect_statistics

    def in_little_memory(model, names, samples, *rest, **options):
        if samples.batch_size > 2:
            torch.empty(2**60, dtype=torch.uint8)
        return collect(model, names, samples, *rest, **options)

    monkeypatch.setattr(pipeline.calibration, "collect_statistics", in_little_memory)
    assert "data.batch_size=2" in command.call(*tiny, "verify=none", "seed=23", cwd=tmp_path).stderr
    assert yaml.safe_load((tmp_path / "out" / "config.yaml").read_text())["data"]["batch_size"] == 2
    assert command.runs()[-1].data.params["data.batch_size"] == "2"
    assert stages(command.call("--config", "out/config.yaml", cwd=tmp_path).stdout, "computed") == []


def test_a_run_outlives_mlflow_and_is_logged_later(command, tiny, monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise ConnectionRefusedError

    def take_down(*_):
        for name in ("log_batch", "get_run", "update_run_info", "create_logged_model"):
            monkeypatch.setattr(SqlAlchemyStore, name, refuse)

    before_export(monkeypatch, take_down)
    done = command.call(*tiny, "verify=none", "seed=24", "model.name=late", cwd=tmp_path)
    monkeypatch.undo()
    assert "quantmill log" in done.stderr
    outputs = contents(tmp_path / "out")
    assert sorted(outputs) == OUTPUTS
    (tmp_path / "out" / "metrics.json").unlink()
    assert "size_mb" not in command.runs()[-1].data.metrics

    assert "Runs logged: 1." in command.call("log", cwd=tmp_path).stdout
    run = command.mlflow.get_run(command.runs()[-1].info.run_id)
    assert (run.info.status, "size_mb" in run.data.metrics, len(run.outputs.model_outputs)) == ("FINISHED", True, 1)
    logged = command.mlflow.download_artifacts(run.info.run_id, "metrics.json", str(tmp_path))
    assert Path(logged).read_bytes() == outputs["metrics.json"]
    assert "Runs logged: 0." in command.call("log", cwd=tmp_path).stdout


def test_a_pool_that_is_absent_or_has_no_worker_is_explained(first, prefect_url, prefect_api, tiny, tmp_path):
    words = *tiny, "placement.calibrate=idle", "placement.wait_seconds=1", "device=cuda"
    command = Command(first.command.home, prefect_url)
    assert "QUANTMILL_STORE" in command.call(*words, cwd=tmp_path, code=2).stderr
    command.variables["QUANTMILL_STORE"] = str(tmp_path / "shared")
    assert "no work pool 'idle'" in command.call(*words, cwd=tmp_path, code=2).stderr
    prefect_api.post("/work_pools/", json={"name": "idle", "type": "process"}).raise_for_status()
    [message] = noise(command.call(*words, cwd=tmp_path, code=1).stderr)
    assert "'idle' had no worker for 1 s" in message
    assert command.prefect_rows("SELECT state_type FROM flow_run WHERE deployment_id NOTNULL") == [("CANCELLED",)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="There is a GPU")
def test_cuda_where_there_is_none_is_refused_though_the_cpus_results_are_stored(command, tmp_path):
    assert "0 CUDA devices" in command.call("device=cuda", cwd=tmp_path, code=2).stderr


def test_an_absent_prefect_server_is_explained(first, tmp_path):
    with socket.socket() as ours:  # Bound and not listening, so that it refuses.
        ours.bind(("127.0.0.1", 0))
        command = Command(first.command.home, f"http://127.0.0.1:{ours.getsockname()[1]}/api")
        [message] = command.call(cwd=tmp_path, code=2).stderr.splitlines()
    assert "PREFECT_API_URL does not answer" in message
