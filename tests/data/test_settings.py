import dataclasses
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from quantmill.errors import InputError
from quantmill.settings import DataSettings, EvalSettings, build


def test_omegaconf_and_build_agree():
    given = ["resize=[64,48]", "crop=32", "mean=0.5", "std=[1,2,3]", "columns=[a,2]", "loader._target_=a.b", "fill.s=0"]
    merged = OmegaConf.merge(OmegaConf.structured(DataSettings), OmegaConf.from_dotlist(given))
    built = build(DataSettings, OmegaConf.to_container(merged))
    assert built == OmegaConf.to_object(merged) == build(DataSettings, dataclasses.asdict(built))
    assert (built.resize, built.crop, built.std, built.columns) == ([64, 48], 32, [1, 2, 3], ["a", 2])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"samples": 0}, "data.samples"),
        ({"resize": "leterbox"}, "Did you mean letterbox"),
        ({"resize": [1, 2, 3]}, "data.resize"),
        ({"crop": 10**6}, "data.crop"),
        ({"crop": True}, "data.crop"),
        ({"std": [1, 0, 1]}, "data.std"),
        ({"mean": "imagenet"}, "data.mean"),
        ({"mean": float("nan")}, "data.mean"),
        ({"layout": "nwhc"}, "Did you mean nhwc"),
        ({"columns": [0]}, "counted from 1"),
        ({"loader": {"size": 3}}, "_target_"),
    ],
)
def test_bad_values_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        build(DataSettings, values)


def test_a_misspelt_score_gets_a_near_name():
    with pytest.raises(InputError, match="Did you mean top1"):
        EvalSettings(score="top-1")


def test_every_key_is_documented():
    page = (Path(__file__).parents[2] / "docs/reference/data.md").read_text(encoding="utf-8")
    for section, schema in (("data", DataSettings), ("eval", EvalSettings)):
        assert [field.name for field in dataclasses.fields(schema) if f"`{section}.{field.name}" not in page] == []
