import json

import pytest
import torch
import yaml

import quantmill
from quantmill.findings import Findings
from quantmill.pipeline.gates import GateError, missed_gates
from quantmill.settings import GateSettings
from quantmill.stages import calibration
from tests.support.models import images, residual_cnn

METRICS = {"sqnr_db": 30.0, "float_score": 80.4, "score": 79.4, "speedup": 2.0, "size_mb": 11.0}


@pytest.mark.parametrize(
    ("gate", "sign", "missed"),
    [
        (dict(min_sqnr_db=30, max_drop=1, min_speedup=2, max_size_mb=11), 1, []),
        (dict(min_sqnr_db=32.5), 1, ["gate.min_sqnr_db=32.5 is missed by 2.5 dB: the SQNR is 30 dB."]),
        (dict(max_drop=0), 1, ["gate.max_drop=0 is missed by 1 points: the drop is 1 points."]),
        (dict(max_drop=0), -1, []),
        (dict(min_speedup=3), 1, ["gate.min_speedup=3 is missed by 1x: the speedup is 2x."]),
        (dict(max_size_mb=10.75), 1, ["gate.max_size_mb=10.75 is missed by 0.25 MB: the size is 11 MB."]),
    ],
)
def test_a_miss_says_which_gate_and_by_how_much(gate, sign, missed):
    assert missed_gates(GateSettings(**gate), Findings(METRICS), sign) == missed


def test_a_figure_that_is_absent_meets_no_gate():
    assert len(missed_gates(GateSettings(1, 1, 1, 1), Findings({"sqnr_db": float("nan")}), 1)) == 4


def quantize(folder, **settings):
    settings = dict(calibration="minmax", refine="none", output_dir=folder) | settings
    return quantmill.quantize(residual_cnn(), images(32), **settings)


def test_a_miss_raises_and_keeps_the_outputs(tmp_path):
    with pytest.raises(GateError, match=r"^gate.min_sqnr_db=140 is missed by [^\n]*$") as miss:
        quantize(tmp_path, gate__min_sqnr_db=140, gate__max_size_mb=100)
    assert miss.value.result.metrics == json.loads((tmp_path / "metrics.json").read_text())
    assert miss.value.result.model_path.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(gate__max_drop=1), "needs a score"),
        (dict(gate__min_speedup=1, verify="none"), "verify=none"),
        (dict(gate__max_size_mb=0), "above 0"),
        (dict(gate__min_sqnr_db=float("nan")), "finite"),
        (dict(placement__train="gpu"), "command line"),
        (dict(model__name="net"), "command line"),
    ],
)
def test_what_cannot_be_judged_or_done_is_refused_before_any_work(settings, message, tmp_path):
    with pytest.raises(quantmill.InputError, match=message):
        quantize(tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_out_of_memory_halves_the_batch_and_the_config_says_so(tmp_path, monkeypatch):
    collect, room = calibration.collect_statistics, 2

    def in_little_memory(model, names, samples, *rest, **options):
        if samples.batch_size > room:
            torch.empty(2**60, dtype=torch.uint8)
        return collect(model, names, samples, *rest, **options)

    monkeypatch.setattr(calibration, "collect_statistics", in_little_memory)
    quantize(tmp_path, verify="none")
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["data"]["batch_size"] == 2
    room = 0
    with pytest.raises(quantmill.InputError, match="even on one sample"):
        quantize(tmp_path, verify="none")
