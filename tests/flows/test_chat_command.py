"""A chat model through the command."""

import json
from pathlib import Path

import mlflow

from tests.chat.models import write_optimum


def test_a_chat_model_needs_no_data_and_its_stages_are_reused(command, tmp_path):
    model = write_optimum(tmp_path / "model", "merged")
    words = f"model.path={model}", "precision=w4", "data.samples=16", "data.max_length=32", "run.name=chat"
    done = command.call(*words, cwd=tmp_path)
    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert f"{metrics['kl']:#.3g}" in done.stdout and "tokens/s" in done.stdout and not done.stderr
    [run] = [run for run in command.runs() if run.info.run_name == "chat"]
    assert run.data.metrics["kl"] == metrics["kl"] and run.info.status == "FINISHED"
    assert {"onnx", "tokenizer.json"} <= {item.path for item in command.mlflow.list_artifacts(run.info.run_id)}

    missed = command.call("--config", "out/config.yaml", "gate.max_kl=1e-9", "output_dir=again", cwd=tmp_path, code=3)
    assert missed.stdout.count(" reused ") == 6 and "gate.max_kl=1e-09 is missed" in missed.stderr


def test_the_registry_holds_whole_folders_and_promotes_by_kl(command, tmp_path):
    model = write_optimum(tmp_path / "model", "split")
    words = f"model.path={model}", "data.samples=16", "data.max_length=32", "model.name=chat"
    assert "It is the champion" in command.call(*words, "precision=w4", cwd=tmp_path).stdout
    worse = command.call(*words, "precision=w2", cwd=tmp_path).stdout
    assert "Version 1 stays champion: on the held-out samples it has a KL of" in " ".join(worse.split())
    swept = command.call("-m", *words, "precision=w2,w8", "output_dir=sweep", cwd=tmp_path).stdout
    assert "version 3. It is the new champion" in " ".join(swept.split())

    location = command.mlflow.get_model_version_by_alias("chat", "champion").source
    held = Path(mlflow.artifacts.download_artifacts(location, dst_path=str(tmp_path / "held")))
    for name in ("decoder_model.onnx", "decoder_with_past_model.onnx", "tokenizer.json"):
        assert (held / name).read_bytes() == (tmp_path / "sweep" / "precision-w8" / name).read_bytes()
    again = command.call(*words, "precision=w8", cwd=tmp_path).stdout
    assert "Nothing new to register: chat version 3" in " ".join(again.split())


def test_inspect_gives_a_chat_models_command(command, tmp_path):
    write_optimum(tmp_path / "model", "single")
    shown = command.call("inspect", "model", cwd=tmp_path).stdout
    assert "an Optimum export" in shown and "model precision=w4" in shown
