"""Runs that succeed, through the real command, Prefect and MLflow."""

import dataclasses
import hashlib
import json
import shutil
import signal
import socket
import sqlite3
import urllib.request
from contextlib import closing

import pytest
import yaml

from tests.flows.command import OUTPUTS, Command, contents, noise, stages

STAGES = [
    *("example", "load", "dispatch", "observe", "calibrate", "refine"),
    *("train", "export", "size", "verify", "latency"),
]


def losses(command, run):
    return sorted((loss.step, loss.value) for loss in command.mlflow.get_metric_history(run.info.run_id, "train_loss"))


def test_the_example_goes_through_every_stage_without_noise_or_litter(first):
    assert stages(first.done.stdout, "computed") == STAGES
    assert noise(first.done.stderr) == []
    assert [path.name for path in first.folder.iterdir()] == ["out"]
    assert sorted(contents(first.folder / "out")) == OUTPUTS
    assert "Traceback" not in (first.command.home / "prefect" / "server.log").read_text()


def test_the_table_shows_what_was_measured(first):
    metrics = json.loads((first.folder / "out" / "metrics.json").read_text())
    rows = {line.split()[0]: line for line in first.done.stdout.partition("quantized")[2].splitlines()[1:5]}
    assert list(rows) == ["score", "SQNR", "size", "latency"]
    assert rows["score"].split()[-3:-1] == [f"{metrics['float_score']:.2f}", f"{metrics['score']:.2f}"]
    assert f"{metrics['sqnr_db']:.1f} dB" in rows["SQNR"]
    assert f"{metrics['size_ratio']:.2f}x smaller" in rows["size"]
    assert str(first.folder / "out") in first.done.stdout


def test_mlflow_holds_the_whole_run(first, example, tmp_path):
    command, run = first.command, first.run
    metrics = json.loads((first.folder / "out" / "metrics.json").read_text())
    assert run.info.status == "FINISHED"
    assert {name: run.data.metrics[name] for name in metrics} == metrics
    assert (run.data.params["train.method"], run.data.params["target"]) == ("lsq", "onnxruntime")
    assert len(run.data.tags["hash.model"]) == len(run.data.tags["hash.data"]) == hashlib.sha256().digest_size * 2
    assert len({step for step, _ in losses(command, run)}) == 20
    command.mlflow.download_artifacts(run.info.run_id, "", str(tmp_path))
    shutil.rmtree(tmp_path / "model", ignore_errors=True)
    assert contents(tmp_path) == contents(first.folder / "out")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page == (first.folder / "out" / "report.html").read_text(encoding="utf-8")
    assert 'id="training"' in page


def test_prefect_recorded_every_task_before_its_server_stopped(first):
    flow_run = first.run.data.tags["prefect.flow_run_id"]
    rows = first.command.prefect_rows("SELECT flow_run_id, name, state_type FROM task_run ORDER BY start_time")
    recorded = [(name.rpartition("-")[0], state) for run, name, state in rows if run == flow_run]
    assert recorded == [(name, "COMPLETED") for name in ["check_inputs", *STAGES[1:], "publish", "register"]]
    assert (flow_run, first.run.info.run_name) in first.command.prefect_rows("SELECT id, name FROM flow_run")


def test_prefects_log_ends_with_the_result(first):
    rows = first.command.prefect_rows("SELECT flow_run_id, message FROM log WHERE message LIKE 'Result: %'")
    message = dict(rows)[first.run.data.tags["prefect.flow_run_id"]]
    assert f"SQNR {first.run.data.metrics['sqnr_db']:.1f} dB" in message
    assert "Registered digits version 1." in message


@pytest.mark.long
def test_four_commands_at_once_on_a_new_home_succeed_and_compute_each_stage_once(tiny, tmp_path):
    command = Command(tmp_path / "home")
    processes = [command.start(*tiny, f"output_dir=out-{number}", cwd=tmp_path) for number in range(4)]
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert ([process.returncode for process in processes], noise("".join(errors))) == ([0] * 4, [])
    computed = stages("".join(outputs), "computed")
    assert len(computed) == len(set(computed))
    assert len({(tmp_path / f"out-{number}" / "model.onnx").read_bytes() for number in range(4)}) == 1
    assert [run.info.status for run in command.runs()] == ["FINISHED"] * 4
    assert command.prefect_rows("SELECT state_type FROM flow_run") == [("COMPLETED",)] * 4


def test_a_saved_config_runs_again_from_anywhere_and_recomputes_nothing(first, command, tmp_path):
    done = command.call("--config", first.folder / "out" / "config.yaml", "output_dir=again", cwd=tmp_path)
    assert (stages(done.stdout, "reused"), stages(done.stdout, "computed")) == (STAGES, [])
    before, after = contents(first.folder / "out"), contents(tmp_path / "again")
    assert yaml.safe_load(after.pop("config.yaml")) == {
        **yaml.safe_load(before.pop("config.yaml")),
        "output_dir": str(tmp_path / "again"),
    }
    assert after == before
    assert "Nothing new to register" in done.stdout
    assert losses(command, command.runs()[-1]) == losses(command, first.run)


def test_inputs_count_by_content_and_another_observer_needs_no_second_pass(command, example, tmp_path):
    folder = tmp_path / "größe [a=1], ${b} (2)"
    shutil.copytree(example, folder)
    paths = [f"model.path={folder}/model.onnx", f"data.path={folder}/data.npz", f"eval.path={folder}/eval.npz"]
    words = *paths, f"output_dir={folder}/out", "verify=none"
    assert stages(command.call(*words, "calibration=mse", cwd=tmp_path).stdout, "reused")[:2] == ["load", "dispatch"]
    done = command.call(*words, "calibration=percentile", cwd=tmp_path)
    assert stages(done.stdout, "reused") == ["load", "dispatch", "observe"]
    assert stages(done.stdout, "computed") == ["calibrate", "refine", "export", "size"]
    assert "sqnr_db" not in json.loads((folder / "out" / "metrics.json").read_text())

    shutil.copy(folder / "eval.npz", folder / "data.npz")
    done = command.call("--config", folder / "out" / "config.yaml", cwd=tmp_path)
    assert {"observe", "calibrate", "export"} <= set(stages(done.stdout, "computed"))


def test_the_steps_that_the_clock_allowed_are_saved_and_a_users_delegate_counts_by_its_code(command, tiny, tmp_path):
    code = tmp_path / "own_delegate.py"
    code.write_text("from quantmill import LSQDelegator\n\nclass Own(LSQDelegator):\n    pass\n")
    words = "train=lsq", "train.steps=1000000", "train.max_minutes=0.02", "train.weights={_target_: own_delegate.Own}"
    command.call(*tiny, *words, "verify=none", cwd=tmp_path)
    saved = yaml.safe_load((tmp_path / "out" / "config.yaml").read_text())["train"]
    assert (saved["max_minutes"], saved["weights"]) == (None, {"_target_": "own_delegate.Own"})
    assert int(command.runs()[-1].data.params["train.steps"]) == saved["steps"] < 1000000
    assert stages(command.call("--config", "out/config.yaml", cwd=tmp_path).stdout, "computed") == []
    code.write_text(code.read_text() + "# Changed.\n")
    still_running_the_old_code = command.call("--config", "out/config.yaml", cwd=tmp_path)
    assert stages(still_running_the_old_code.stdout, "computed") == []
    assert "train" in stages(command.run("--config", "out/config.yaml", cwd=tmp_path).stdout, "computed")


def test_a_folder_of_outputs_is_logged_and_encodings_are_exported_again(command, tiny, tmp_path):
    command.call(*tiny, "target=qnn", "verify=none", cwd=tmp_path)
    logged = command.mlflow.list_artifacts(command.runs()[-1].info.run_id, "qnn")
    assert {item.path for item in logged} == {f"qnn/{file.name}" for file in (tmp_path / "out" / "qnn").iterdir()}
    done = command.call(
        "--config", "out/config.yaml", "export.encodings=out/encodings.json", "output_dir=.", cwd=tmp_path
    )
    assert stages(done.stdout, "computed") == ["read", "export", "size"]
    assert (tmp_path / "model.onnx").read_bytes() == (tmp_path / "out" / "model.onnx").read_bytes()


def test_a_model_in_mlflow_is_inspected_and_quantized(first, command, example, tmp_path):
    holder = command.mlflow.create_run(command.mlflow.create_experiment("models", (tmp_path / "held").as_uri()))
    command.mlflow.log_artifact(holder.info.run_id, example / "model.onnx")
    uri = f"runs:/{holder.info.run_id}/model.onnx"
    described = command.call("inspect", uri, "target=academic", "precision=w4a4", cwd=tmp_path)
    assert all(word in described.stdout for word in ("Conv", "academic", f"model.path={uri}"))
    assert noise(described.stderr) == []

    command.call(f"model.path={uri}", f"data.path={example}/data.npz", "verify=none", cwd=tmp_path)
    assert command.runs()[-1].data.tags["hash.model"] == first.run.data.tags["hash.model"]
    assert yaml.safe_load((tmp_path / "out" / "config.yaml").read_text())["model"]["path"] == uri


@pytest.mark.long
def test_ui_serves_the_store_until_it_is_interrupted(first, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Choose another" in first.command.run("ui", "--port", port, cwd=tmp_path, code=2).stderr
    with first.command.start("ui", "--port", port, cwd=tmp_path) as ui:
        try:
            assert f"http://127.0.0.1:{port}/" in ui.stdout.readline()
            address = f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={first.run.info.run_id}"
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as reply:
                assert json.load(reply)["run"]["info"]["status"] == "FINISHED"
        finally:
            ui.send_signal(signal.SIGINT)
        assert (ui.communicate()[1], ui.returncode) == ("", 0)
    socket.create_server(("127.0.0.1", port)).close()  # Raises if the server still holds the port.
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_the_minilm_experiment_needs_nothing_from_the_user(command, tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"The model cannot be downloaded: {type(error).__name__}")
    done = command.call("+experiment=minilm", cwd=tmp_path)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["size_ratio"] > 3.7
    assert metrics["sqnr_db"] > 20
    assert noise(done.stderr) == []


@pytest.mark.slow
def test_prefects_database_is_pruned_only_when_asked(first, tmp_path):
    copy = Command(tmp_path)
    (tmp_path / "prefect").mkdir()
    with closing(sqlite3.connect(first.command.home / "prefect" / "prefect.db")) as database:
        database.execute("VACUUM INTO ?", [str(file := tmp_path / "prefect" / "prefect.db")])
    tables = "flow_run", "flow_run_state", "task_run", "task_run_state", "log", "artifact", "events", "event_resources"

    def counts():
        return [copy.prefect_rows(f"SELECT count(*) FROM {table}")[0][0] for table in tables]

    before, size = counts(), file.stat().st_size
    copy.call("cache", "--max-size", "0", cwd=tmp_path)
    copy.call("cache", "--older-than", "1d", "--prune", "prefect", cwd=tmp_path)
    assert counts() == before and all(before)
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("UPDATE flow_run SET state_type = 'COMPLETED'")  # Other tests may have left one running.
    copy.call("cache", "--max-size", "0", "--prune", "prefect", cwd=tmp_path)
    assert not any(counts()) and file.stat().st_size < size


@pytest.mark.long
def test_torchrun_trains_to_the_file_that_the_commands_own_processes_give(command, tiny, tmp_path):
    words = *tiny, "precision=w4a8", "train=lsq", "train.steps=30", "train.processes=2", "verify=none"
    assert "train" in stages(command.run(*words, "output_dir=own", cwd=tmp_path).stdout, "computed")
    shutil.rmtree(command.home / "store" / "train")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", *address
    ranks = dataclasses.replace(command, options=torchrun, variables={"GLOO_SOCKET_IFNAME": "lo"})
    assert "train" in stages(ranks.run(*words, cwd=tmp_path).stdout, "computed")
    assert (tmp_path / "out" / "model.onnx").read_bytes() == (tmp_path / "own" / "model.onnx").read_bytes()
    assert "Set train.processes=2" in ranks.run(*words, "train.processes=3", cwd=tmp_path, code=1).stderr
