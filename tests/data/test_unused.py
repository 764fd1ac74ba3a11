"""A setting either has an effect or is named in a warning."""

import dataclasses

import numpy as np
import pytest
import soundfile
from PIL import Image

from quantmill.settings import DataSettings, EvalSettings
from tests.data.builders import model, opened, spec, text_model, word_list

IMAGES = {
    "resize": 9,
    "crop": 8,
    "interpolation": "bicubic",
    "pixel_max": 255,
    "mean": 0.5,
    "std": 0.5,
    "channel_order": "bgr",
    "layout": "nchw",
}
TABLES = {"columns": [1], "label_column": 2}
TEXT = {"tokenizer": "set below", "max_length": 5, "text_unit": "line"}
AUDIO = {"sample_rate": 8000, "seconds": 1, "standardize": True}
PHOTOS = model(spec("x", "n", 3, 8, 8))


@pytest.fixture
def unused(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2, 3, 8, 8), np.float32))
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    soundfile.write(tmp_path / "a.wav", np.zeros(80), 16000)
    (tmp_path / "numbers.csv").write_text("x,label\n1,0\n")
    (tmp_path / "text.csv").write_text("text,label\na film,0\n")
    (tmp_path / "a.txt").write_text("a film\n")

    def unused(interface, name, **settings):
        if "tokenizer" in settings:
            settings["tokenizer"] = word_list(tmp_path)
        warnings = [text for text in opened(interface, tmp_path / name, **settings).warnings if "no effect" in text]
        return {key for text in warnings for key in text.partition(" ha")[0].split(", ")}

    return unused


@pytest.mark.parametrize(
    ("interface", "name", "used"),
    [
        (PHOTOS, "a.npy", {}),
        (PHOTOS, "a.png", IMAGES),
        (model(spec("x", "n", "t")), "a.wav", AUDIO),
        (model(spec("x", "n", 80)), "a.wav", {"sample_rate", "standardize"}),
        (text_model(), "text.csv", TEXT | TABLES),
        (text_model(), "a.txt", TEXT),
        (text_model(length=4), "a.txt", {"tokenizer", "text_unit"}),
    ],
)
def test_the_settings_of_other_formats_are_named(unused, interface, name, used):
    settings = IMAGES | TABLES | TEXT | AUDIO | {"prefix": "a ", "mel_bands": 128}
    used = {*used, *["prefix"] * ("tokenizer" in used)}
    general = {"labels", "discover", "max_side", "path", "samples", "batch_size", "fill", "loader", "generated_share"}
    assert settings.keys() | general == {field.name for field in dataclasses.fields(DataSettings)}
    assert unused(interface, name, **settings) == {f"data.{key}" for key in settings if key not in used}


def test_settings_that_the_model_or_another_setting_overrules(unused):
    grey = model(spec("x", 1, 1, 8, 8, dtype="uint8"))
    settings = {"pixel_max": 255, "channel_order": "bgr", "interpolation": "bicubic", "batch_size": 4}
    assert unused(grey, "a.png", resize="none", **settings) == {f"data.{key}" for key in settings}
    assert unused(PHOTOS, "a.png", **settings) == set()
    assert unused(model(spec("x", "n", 1)), "numbers.csv", **TABLES) == set()
    assert unused(model(*PHOTOS.inputs, spec("sr", dtype="int64")), "a.png", sample_rate=8000) == set()
    in_memory = {"source": np.zeros((1, 3, 8, 8)), "loader": {"_target_": "numpy.load"}}
    assert unused(PHOTOS, "a.npy", **in_memory) == {"data.loader"}
    assert unused(PHOTOS, "a.npy", loader=in_memory["loader"], mean=0.5) == {"data.mean"}


def test_a_setting_that_only_the_evaluation_data_needs_has_an_effect(unused, tmp_path):
    assert unused(PHOTOS, "a.npy", mean=0.5, evaluation=EvalSettings(path=str(tmp_path / "a.png"), crop=8)) == set()


def test_evaluation_settings(unused):
    evaluation = EvalSettings(resize="none", output="y", higher_is_better=False)
    assert unused(PHOTOS, "a.png", evaluation=evaluation) == {"eval.resize", "eval.output", "eval.higher_is_better"}
