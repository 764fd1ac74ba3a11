"""A chat model through the command."""

import json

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
