"""An encoder and a decoder through the command."""

from pathlib import Path

import mlflow

from tests.seq2seq.models import sentences, write_export


def test_the_graphs_are_cached_subflows_of_one_run_and_one_registered_model(command, tmp_path):
    write_export(tmp_path / "model", "merged")
    (tmp_path / "texts.txt").write_text("\n".join(sentences(80)))
    words = (
        "model.path=model",
        "data.path=texts.txt",
        "refine=none",
        "search.floor_db=null",
        "model.name=words",
        "run.name=words",
    )
    first = command.call(*words, "precision=w2", cwd=tmp_path).stdout
    assert "text, by chrF, is" in first and "decoder_with_past_model.onnx:" in first and "It is the champion" in first
    [run] = [run for run in command.runs() if run.info.run_name == "words"]
    assert run.data.tags["score_name"] == "chrF" and run.data.tags["stage.encoder_model.share"] == "computed"

    again = command.call("--config", "out/config.yaml", cwd=tmp_path).stdout
    assert " computed " not in again.replace("timing     computed", "") and "Nothing new to register" in again
    better = " ".join(command.call(*words, "precision=w8", cwd=tmp_path).stdout.split())
    assert "It is the new champion: on the held-out samples it has an agreement of" in better
    location = command.mlflow.get_model_version_by_alias("words", "champion").source
    held = Path(mlflow.artifacts.download_artifacts(location, dst_path=str(tmp_path / "held")))
    for name in ("onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx", "generation_config.json"):
        assert (held / name).read_bytes() == (tmp_path / "out" / name).read_bytes()
    assert "an encoder and a decoder" in command.call("inspect", "model", cwd=tmp_path).stdout
