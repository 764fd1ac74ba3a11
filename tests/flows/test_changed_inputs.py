"""A file that is rewritten during a run leaves nothing in the cache under its old hash."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantmill
from quantmill.pipeline import stages as pipeline
from quantmill.pipeline.input_files import stamp_inputs
from quantmill.settings import Settings, build, choice
from tests.flows.command import noise, stages
from tests.support.models import model_from, normal, run, sqnr_db, weight

WORDS = "model.path=m.onnx", "data.path=samples", "calibration=minmax", "refine=none", "target=onnxruntime-avx2"
TEXT = "g (float[N,48] x) => (float[N,48] y) { y = MatMul(x, w) }"


def write_inputs(folder, seed, scale=1.0):
    (folder / "samples").mkdir(parents=True)
    model = model_from(TEXT, w=scale * weight(48, 48, seed=seed))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data")
    np.save(folder / "samples" / "x.npy", scale * normal(64, 48, seed=seed))


def during(monkeypatch, module, name, file, content):
    """The function sees `content` in the file, which then gets its bytes and its mtime back."""
    function = getattr(module, name)

    def with_other_content(*arguments, **options):
        original, status = file.read_bytes(), file.stat()
        file.write_bytes(content)
        try:
            return function(*arguments, **options)
        finally:
            file.write_bytes(original)
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    monkeypatch.setattr(module, name, with_other_content)


@pytest.mark.parametrize(
    ("seed", "name", "module", "function", "stage"),
    [
        (1, "m.data", pipeline, "load_model", "load"),
        (2, "m.onnx", pipeline, "load_model", "load"),
        (3, "samples/x.npy", pipeline.calibration, "collect_statistics", "observe"),
    ],
)
def test_the_run_stops_and_the_next_one_is_right(seed, name, module, function, stage, command, monkeypatch, tmp_path):
    write_inputs(tmp_path, seed)
    write_inputs(tmp_path / "other", 0, scale=0.01)
    onnx.save(model_from(TEXT, w=weight(48, 48)), tmp_path / "other" / "m.onnx")
    with monkeypatch.context() as patch:
        during(patch, module, function, tmp_path / name, (tmp_path / "other" / name).read_bytes())
        [message] = noise(command.call(*WORDS, "verify=none", cwd=tmp_path, code=2).stderr)
    assert message.startswith(f"error: {tmp_path / name} changed during the run")
    assert stages(command.call(*WORDS, "verify=none", cwd=tmp_path).stdout, "computed")[0] == stage
    feed = {"x": normal(64, 48, seed=9)}
    assert sqnr_db(*(run(tmp_path / file, feed)[0] for file in ("m.onnx", "out/model.onnx"))) > 25


@pytest.mark.parametrize("rewritten", [False, True])
def test_a_stopped_runs_checkpoints_count_only_for_untouched_files(rewritten, command, monkeypatch, tmp_path):
    write_inputs(tmp_path, 4 + rewritten)
    found = []

    def stop(*_, checkpoints, **__):
        found.append([file.name for file in checkpoints.iterdir()])
        (checkpoints / "checkpoint").touch()
        raise quantmill.InputError("Stopped.")

    monkeypatch.setattr(pipeline.training, "train", stop)
    command.call(*WORDS, "train=lsq", cwd=tmp_path, code=2)
    if rewritten:
        np.save(tmp_path / "samples" / "x.npy", np.load(tmp_path / "samples" / "x.npy"))
    command.call(*WORDS, "train=lsq", cwd=tmp_path, code=2)
    assert found == [[], [] if rewritten else ["checkpoint"]]


def test_python_writes_no_result_from_two_versions_of_a_file(monkeypatch, tmp_path):
    write_inputs(tmp_path, 1)
    during(monkeypatch, pipeline, "load_model", tmp_path / "m.data", weight(48, 48, seed=2).tobytes())
    with pytest.raises(quantmill.InputError, match=r"m\.data changed during the run"):
        quantmill.quantize(tmp_path / "m.onnx", tmp_path / "samples", output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("output_dir", "watched"), [("data/out", ["a.npy"]), (".", ["a.npy", "out/config.yaml"])])
def test_logs_and_outputs_in_the_data_folder_may_change(output_dir, watched, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("data/out").mkdir(parents=True)
    for name in ("a.npy", "run.log", "out/config.yaml"):
        Path("data", name).touch()
    values = {"target": choice("target", "onnxruntime"), "data": {"path": "data"}, "output_dir": output_dir}
    assert list(stamp_inputs(build(Settings, values))) == [tmp_path / "data" / name for name in watched]
