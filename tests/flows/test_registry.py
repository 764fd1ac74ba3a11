"""Gates, the logged model and the registry."""

import os

import mlflow
import numpy as np
import pytest

from tests.flows.command import OUTPUTS, contents, noise, stages
from tests.support.models import run


@pytest.fixture
def load(command):
    mlflow.set_tracking_uri(command.mlflow.tracking_uri)
    yield mlflow.pyfunc.load_model
    mlflow.set_tracking_uri(None)


def test_the_logged_model_has_a_signature_and_predicts_as_the_file_does(first, example, load):
    images = np.load(example / "eval.npz")["image"][:9]
    for uri in ("models:/digits@champion", f"runs:/{first.run.info.run_id}/model"):
        model = load(uri)
        [spec] = model.metadata.signature.inputs.inputs
        assert (spec.name, spec.shape, spec.type) == ("image", (-1, 1, 8, 8), np.float32)
        [scores] = model.predict({"image": images}).values()
        [expected] = run(first.folder / "out" / "model.onnx", {"image": images})
        assert scores.argmax(1).tolist() == expected.argmax(1).tolist()


def test_a_missed_gate_exits_3_keeps_the_outputs_and_registers_nothing(command, tiny, tmp_path):
    done = command.call(*tiny, "gate.min_sqnr_db=140", "gate.max_drop=100", "model.name=gated", cwd=tmp_path, code=3)
    [message] = noise(done.stderr)
    latest = command.runs()[-1]
    assert f"gate.min_sqnr_db=140 is missed by {140 - latest.data.metrics['sqnr_db']:.3g} dB" in message
    assert (latest.info.status, latest.data.tags["gates"]) == ("FINISHED", "missed")
    assert sorted(contents(tmp_path / "out")) == OUTPUTS
    assert not command.mlflow.search_registered_models("name = 'gated'")


def test_the_champion_changes_only_when_beaten_on_the_same_samples(command, tiny, tmp_path):
    def register(*words):
        command.call(*tiny, "model.name=net 1", "target=academic", "verify=none", *words, cwd=tmp_path)
        champion = command.mlflow.get_registered_model("net 1").aliases["champion"]
        return len(command.mlflow.search_model_versions("name = 'net 1'")), int(champion)

    assert register("precision=w3a4") == (1, 1)
    assert register("precision=w8a8") == (2, 2)
    assert register("precision=w8a8") == (2, 2)
    # On the answers of version 3 itself, no other file can score better.
    assert register("precision=w4a4") == (3, 2)
    held_out = dict(np.load(tiny[2].partition("=")[2]))
    del held_out["labels"]
    np.savez(tmp_path / "other.npz", **held_out, labels=run(tmp_path / "out" / "model.onnx", held_out)[0].argmax(1))
    assert register("precision=w4a4", "eval.path=other.npz") == (3, 3)


@pytest.mark.parametrize(("word", "code"), [("verify=auto", 0), ("verify=none", 0), ("gate.min_sqnr_db=1", 3)])
def test_nothing_is_registered_on_constant_samples(command, tiny, tmp_path, word, code):
    np.savez(tmp_path / "zeros.npz", x=np.zeros((40, 3, 8, 8), np.float32))
    done = command.call(*tiny, "eval.path=zeros.npz", "model.name=unproven", word, cwd=tmp_path, code=code)
    assert ("is missed" if code else "Nothing is registered") in done.stderr
    assert command.runs()[-1].data.tags["evidence.flaws"] == "the verification samples are constant"
    assert not command.mlflow.search_registered_models("name = 'unproven'")


def test_a_timing_on_more_threads_than_cores_meets_no_gate_and_is_not_reused(command, tiny, tmp_path):
    words = *tiny, f"verify.threads={4 * os.cpu_count()}", "gate.min_speedup=0.0001"
    _, again = (command.call(*words, cwd=tmp_path, code=3) for _ in range(2))
    assert "could not be measured, as the machine had too few free cores" in again.stderr
    assert stages(again.stdout, "computed") == ["latency"]
