"""`output_dir`: only quantmill's own files are replaced or deleted."""

import json
import shutil
from pathlib import Path

import pytest

import quantmill
from quantmill import api
from quantmill.graph.io import writer
from quantmill.pipeline import publish
from tests.support.models import images, residual_cnn

USERS_FILES = {
    "model.onnx": b"\x08\x08 my model",
    "model.onnx.data": b"my weights",
    "encodings.json": b'{"format_version": 1, "activation_encodings": {}}',
    "config.yaml": b"format_version: 1\nmodel: {path: m.onnx}\n",
    "metrics.json": b'{"size_mb": 1, "val_acc": 0.9}',
    "report.html": b"<p>On quantmill</p>",
    "qnn/model.onnx": b"mine",
    "qnn/encodings-1.0.0.json": b'{"version": "1.0.0", "activation_encodings": [], "param_encodings": []}',
}


def quantize(folder, **settings):
    quick = dict(calibration="minmax", refine="none", verify="none")
    return quantmill.quantize(residual_cnn(), images(), output_dir=folder, **quick, **settings)


def files(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def put(folder, name):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(USERS_FILES[name])


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    return quantize(tmp_path_factory.mktemp("earlier"), target="qnn").model_path.parent


@pytest.mark.parametrize("among_outputs", [False, True])
@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file_is_refused_before_any_work(name, among_outputs, earlier, tmp_path, monkeypatch):
    if among_outputs:
        shutil.copytree(earlier, tmp_path, dirs_exist_ok=True)
    put(tmp_path, name)
    before = files(tmp_path)
    monkeypatch.delattr(api, "open_inputs")
    with pytest.raises(quantmill.InputError, match=f"holds .*{name}.* Choose another output_dir"):
        quantize(tmp_path, target="qnn")
    assert files(tmp_path) == before


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.symlink_to("nowhere")])
def test_a_folder_or_a_dangling_link_in_an_outputs_place_is_refused(make, tmp_path):
    make(tmp_path / "metrics.json")
    with pytest.raises(quantmill.InputError, match=r"holds metrics\.json,"):
        quantize(tmp_path)


def test_a_file_that_appears_during_the_run_is_kept(tmp_path, monkeypatch):
    render = publish.render
    monkeypatch.setattr(publish, "render", lambda run: (put(tmp_path, "config.yaml"), render(run))[1])
    with pytest.raises(quantmill.InputError, match=r"holds config\.yaml,"):
        quantize(tmp_path)
    assert files(tmp_path) == {"config.yaml": USERS_FILES["config.yaml"]}


def test_stale_outputs_are_deleted_and_a_users_files_beside_them_are_not(earlier, tmp_path):
    shutil.copytree(earlier, tmp_path, dirs_exist_ok=True)
    put(tmp_path, "qnn/encodings-1.0.0.json")
    quantize(tmp_path)
    quantize(tmp_path)
    assert files(tmp_path / "qnn") == {"encodings-1.0.0.json": USERS_FILES["qnn/encodings-1.0.0.json"]}


def test_the_weights_of_an_earlier_large_result_are_deleted(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(writer.save_onnx.__kwdefaults__, "single_file_limit", 0)
        patch.setattr(writer, "SMALL_BYTES", 64)
        quantize(tmp_path)
    assert (tmp_path / "model.onnx.data").exists()
    quantize(tmp_path)
    assert not (tmp_path / "model.onnx.data").exists()


def test_outputs_that_were_edited_as_intended_or_partly_deleted_are_replaced(earlier, tmp_path):
    shutil.copytree(earlier, tmp_path, dirs_exist_ok=True)
    config, encodings = tmp_path / "config.yaml", tmp_path / "encodings.json"
    config.write_text(config.read_text().replace("seed: 0", "seed: 7"))
    encodings.write_text(json.dumps(json.loads(encodings.read_text()), indent=4))
    (tmp_path / "model.onnx").unlink()
    quantize(tmp_path, target="qnn")
    assert files(tmp_path)["model.onnx"] == files(earlier)["model.onnx"]


@pytest.mark.parametrize("stop_at", ["model.onnx", "encodings.json", "config.yaml"])
def test_a_run_that_is_stopped_between_two_renames_does_not_block_the_next(stop_at, earlier, tmp_path, monkeypatch):
    shutil.copytree(earlier, tmp_path, dirs_exist_ok=True)
    replace = Path.replace

    def interrupt(file, to):
        if to == tmp_path / stop_at:
            raise KeyboardInterrupt
        return replace(file, to)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt)
        quantize(tmp_path, target="qnn", precision="w4a8")
    quantize(tmp_path, target="qnn")
    assert files(tmp_path / "qnn") == files(earlier / "qnn")
