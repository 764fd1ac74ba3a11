"""Preprocessing from the configs beside a model."""

import json

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

import quantmill
from quantmill.data import open_data
from quantmill.data.published import Published
from quantmill.errors import InputError
from quantmill.settings import DataSettings, EvalSettings
from tests.data.builders import model, spec
from tests.support.models import model_from, normal

OPEN = model(spec("pixel_values", "n", 3, "h", "w"))
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "resample": 2}


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photos").mkdir()
    rows, columns = np.indices((90, 150))
    Image.fromarray(np.dstack([rows, columns, rows + columns]).astype(np.uint8)).save(tmp_path / "photos" / "a.png")
    return tmp_path / "photos" / "a.png"


def read(folder, data, interface=OPEN, **settings):
    given = DataSettings(path=str(data), **settings)
    split = open_data(given, EvalSettings(), interface, 0, published=Published(folder))
    return next(iter(next(split.fit.batches()).inputs.values())), split.notes


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("ViT", {"size": {"height": 48, "width": 40}, **HALVES}),
        ("CLIP", {"size": {"shortest_edge": 60}, "crop_size": {"height": 40, "width": 40}, "resample": 3}),
        ("ConvNext", {"size": {"shortest_edge": 48}, "crop_pct": 0.8, **HALVES}),
        ("Detr", {"size": {"shortest_edge": 60, "longest_edge": 80}}),
        ("ViT", {"do_resize": False, "do_rescale": False, "do_normalize": False}),
    ],
)
def test_photos_are_prepared_as_by_the_published_processor(kind, config, photo, tmp_path):
    import transformers

    (processor := getattr(transformers, f"{kind}ImageProcessorPil")(**config)).save_pretrained(tmp_path)
    expected = processor(Image.open(photo), return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(read(tmp_path, photo.parent)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "config", "shape"),
    [
        ("preprocessor_config.json", {"size": 32}, (32, 32)),
        (
            "preprocessor_config.json",
            {"size": 30, "max_size": 100, "feature_extractor_type": "DetrFeatureExtractor"},
            (30, 50),
        ),
        ("processor_config.json", {"image_processor": {"size": 40, "crop_size": 32}}, (32, 32)),
        ("config.json", {"pretrained_cfg": {"input_size": [3, 36, 36], "crop_pct": 0.9}}, (36, 36)),
    ],
)
def test_older_and_other_configs_are_read(file, config, shape, photo, tmp_path):
    (tmp_path / file).write_text(json.dumps(config))
    assert read(tmp_path, photo.parent)[0].shape[2:] == shape


def test_the_users_settings_and_the_graphs_size_win_and_the_rest_is_named(photo, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": 32, **HALVES, "resample": 3}))
    pixels, notes = read(tmp_path, photo.parent, crop=20, std=1, interpolation="bilinear")
    assert pixels.shape == (1, 3, 20, 20) and abs(pixels).max() <= 0.5
    assert notes == ("Taken from the model's preprocessor_config.json: data.pixel_max=1.0, data.mean=[0.5,0.5,0.5].",)
    assert read(tmp_path, photo.parent, model(spec("x", 1, 3, 24, 24)))[0].shape == (1, 3, 24, 24)


def test_whisper_gets_the_bands_of_its_config(tmp_path):
    from transformers import WhisperFeatureExtractor

    (extractor := WhisperFeatureExtractor(feature_size=128)).save_pretrained(tmp_path)
    soundfile.write(tmp_path / "a.wav", sound := normal(8000, std=0.1), 16000, "FLOAT")
    features, _ = read(tmp_path, tmp_path / "a.wav", model(spec("input_features", "n", "bands", "frames")))
    np.testing.assert_allclose(features, extractor(sound, sampling_rate=16000)["input_features"], atol=1e-3)


def test_a_config_that_makes_no_sense_is_refused_with_a_way_round(photo, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"size": {"height": 32}}')
    with pytest.raises(InputError, match=r"set data\.discover=false"):
        read(tmp_path, photo.parent)


def test_a_nested_graph_finds_its_configs_and_a_folder_is_mirrored(photo, tmp_path):
    (source := tmp_path / "model" / "onnx").mkdir(parents=True)
    onnx.save(
        model_from("g (float[n,3,h,w] x) => (float[n,8,a,b] y) { y = Conv(x, w) }", w=normal(8, 3, 3, 3)),
        source / "model.onnx",
    )
    (source.parent / "preprocessor_config.json").write_text('{"size": 32}')
    out, given = tmp_path / "out", dict(refine="none", calibration="minmax", verify="none")
    for path, written in (
        (source / "model.onnx", "model.onnx"),
        (source.parent, "onnx/model.onnx"),
        (source / "model.onnx", "model.onnx"),
    ):
        result = quantmill.quantize(path, photo.parent, output_dir=out, **given)
        assert any("data.resize=[32,32]" in note for note in result.notes)
        assert [*out.rglob("*.onnx")] == [result.model_path] == [out / written]
        assert (out / "preprocessor_config.json").exists() == (path == source.parent)
        assert len(quantmill.load_plan(out).operations) == 1


@pytest.mark.parametrize("content", ["// mine\n{}", "[1, 2]", '{"id2label": 3, "a": 1e99}'])
def test_another_programs_json_beside_the_model_is_passed_over(content, photo, tmp_path):
    for name in ("config.json", "vocab.json"):
        (tmp_path / name).write_text(content)
    pixels, notes = read(tmp_path, photo.parent)
    assert (pixels.shape, notes) == ((1, 3, 224, 224), ())
