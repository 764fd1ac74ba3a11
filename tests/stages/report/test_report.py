import html
import json
import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

import quantmill
from quantmill.findings import Findings
from quantmill.flows.config.composition import settings_from
from quantmill.settings import GateSettings, Override
from quantmill.stages.dispatch.overrides import overridden
from quantmill.stages.report import TrainingCurves, page, render
from quantmill.stages.report.commands import command, overrides_word, pattern_for
from quantmill.stages.report.verdict import score_reading, verdict
from quantmill.stages.verify import diagnosis
from tests.support.models import Case, images, normal, residual_cnn, run, sqnr_db
from tests.support.reports import CULPRIT, TENSOR, reported, save_inputs, with_an_outlier


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    return reported(**save_inputs(folder), output_dir=folder / "my out")


def changed(done, metrics=(), missed=(), settings=(), **details):
    findings = Findings.merged(done.findings, Findings(dict(metrics), details=details))
    return replace(done, findings=findings, missed=missed, settings=replace(done.settings, **dict(settings)))


def section(text, name):
    found = re.search(rf'<(section|article) id="{name}".*?</\1>', text, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", found)).split())


def commands(text):
    return [html.unescape(line) for line in re.findall(r'<pre class="command"[^>]*>(.*?)</pre>', text, re.DOTALL)]


def settings_of(line, done):
    """Paste the line into a shell, and read its words as the command does."""
    printed = subprocess.run(["sh", "-c", f'quantmill() {{ printf "%s\\0" "$@"; }}; {line}'], capture_output=True)
    option, config, *words = printed.stdout.decode().split("\0")[:-1]
    assert option == "--config" and Path(config).is_file()
    return settings_from(asdict(done.settings), words)


def test_a_planted_outlier_ranks_first_and_is_named(done):
    text = Path(done.settings.output_dir, "report.html").read_text(encoding="utf-8")
    worst = done.findings.details["sensitivity"]["layers"][0]
    assert (worst["name"], worst["tensor"]) == (CULPRIT, TENSOR) and worst["share"] > 0.9
    ports = json.loads(Path(done.settings.output_dir, "encodings.json").read_text())["quantized"][2]["inputs"]
    clip = [(code - ports[0]["offset"]) * ports[0]["scale"] for code in (0, 255)]
    assert worst["spread"]["clip"] == pytest.approx(clip, rel=1e-4)
    assert max(worst["spread"]["shares"]) > 0.4  # All the other channels lie in a bar or two.
    assert section(text, "layers").partition("dashed.")[2].startswith(f" {CULPRIT} MatMul")
    assert text.count("<script") == 2 and "<img" not in text
    assert text == render(done)


def test_the_figures_of_the_analysis_are_the_models(done):
    folder, details = Path(done.settings.output_dir), done.findings.details
    rows = np.load(done.settings.eval.path)["x"]
    before, after = (run(model, {"x": rows})[0] for model in (done.source.path, folder / "model.onnx"))
    flipped = np.flatnonzero(before.argmax(1) != after.argmax(1))
    expected = sorted(flipped, key=lambda row: sqnr_db(before[row], after[row]))[:8]
    listed = re.findall(r"sample (\d+) (\d) (\d) ✓ (\d)", section(render(done), "samples"))
    assert len(expected) == 8 and details["changed"]["flipped"] == len(flipped)
    assert [tuple(map(int, row)) for row in listed] == [
        (row, before[row].argmax(), before[row].argmax(), after[row].argmax()) for row in expected
    ]
    traced = done.data.verify.some(8, seed=0).indices
    assert details["depth"][-1][1:] == ("Y", pytest.approx(sqnr_db(before[traced], after[traced]), abs=0.3))
    low, high = details["score"]["interval"]
    assert low < -100 * len(flipped) / 400 < high < 0
    table = {row[0]: row[2:4] for row in details["tensors"]["rows"]}
    assert (table["x"], table["w0"]) == (["input", "uint8"], ["weight", "int8 by channel"])
    assert table.keys() >= {value for node in with_an_outlier().graph.node for value in node.output}


def test_the_advice_can_be_pasted_and_helps(done, tmp_path):
    *advised, again = (settings_of(line, done) for line in commands(render(done)))
    assert again == replace(done.settings, output_dir=done.settings.output_dir + "-again")
    (widened,) = (settings for settings in advised if settings.overrides)
    overrides = [asdict(override) for override in widened.overrides]
    better = reported(**save_inputs(tmp_path), overrides=overrides, output_dir=tmp_path / "out")
    assert better.findings.metrics["sqnr_db"] > done.findings.metrics["sqnr_db"] + 10


@pytest.mark.parametrize("overrides", [[], [Override("Y", precision="w8", late=True)]])
def test_the_remedy_for_saturation_suits_the_runs_precisions(done, overrides):
    case = changed(done, settings={"overrides": overrides}, saturation_remedy="target=onnxruntime")
    assert settings_of(commands(render(case))[0], case).target.weights.pair_limit == 128


def test_labels_that_do_not_fit_the_model_are_called_out(tmp_path):
    rows = normal(64, 16)
    wrong = {"x": rows, "labels": run(with_an_outlier(), {"x": rows})[0].argmin(1)}
    assert "near chance" in render(reported(model=with_an_outlier(), data=wrong, output_dir=tmp_path))


def test_a_missed_gate_leads_to_a_search(done):
    miss = "gate.max_size_mb=0.001 is missed by 0.004 MB: the size is 0.005 MB."
    text = render(changed(done, missed=[miss], settings={"gate": GateSettings(max_size_mb=0.001, min_sqnr_db=5)}))
    assert '<h1 class="bad">Misses 1 of 2 gates</h1>' in text and miss in text
    assert "search=auto search.objective=size" in commands(text)[0]


@pytest.mark.parametrize(
    "name", ["a*", "[0]", "it's", 'a\\"b\\', "${x} \\${y}", "a,b: {c}", "两\n\t!", "???", "1", "null"]
)
def test_a_name_survives_the_shell_and_hydra(done, name):
    nodes = list(Case(residual_cnn(), images(8)).model.ir.graph)
    for node, own in zip(nodes, [name, "ab", "0", "abc"], strict=False):
        node.name = own
    word = overrides_word([Override(pattern_for(name))])
    assert list(overridden(nodes, settings_of(command(done, [word], "next"), done).overrides)) == nodes[:1]


@pytest.mark.parametrize(
    ("interval", "units", "higher_is_better", "words", "headline"),
    [
        ([-9, -3], 20, True, "Too few", "Close"),
        ([0, 0], 100, True, "Too few", "Close"),
        ([-3, 2], 1000, True, "Too few", "Close"),
        ([-0.4, 0.3], 1000, True, "No change", "Close"),
        ([-0.4, -0.1], 1000, True, "small, but more than chance", "Close"),
        ([-5, -2], 1000, True, "loss is more than chance", "Scores below"),
        ([-5, -2], 1000, False, "gain is more than chance", "Close"),
        (None, 0, True, "No interval", "Close"),
    ],
)
def test_a_change_of_score_is_read_by_its_interval(done, interval, units, higher_is_better, words, headline):
    score = {"interval": interval, "units": units, "higher_is_better": higher_is_better}
    case = changed(done, {"float_score": 80, "sqnr_db": 30}, score=score, latency=None)
    assert words in score_reading(case).text and verdict(case).text.startswith(headline)
    assert words in section(render(case), "score") and "Not measured" in section(render(case), "latency")


def test_refinements_training_and_a_search_are_shown(done):
    curves = TrainingCurves()
    for step in range(1, 1001):
        curves.add(step, {"train_loss": np.nan if step == 3 else 1 / step, "held_out_sqnr_db": 25.0})
    trials = [
        dict(sqnr_db=20 + 5 * n, size_mb=1 + n, latency_ms=None, drop=None, changed=n, meets=n > 0, chosen=n == 1)
        for n in range(3)
    ]
    search = dict(kind="search", objective="speed", trials=trials, overrides=[{"name": CULPRIT, "precision": "w8"}])
    gains = [dict(name="gptq", gain_db=3.04, kept=True), dict(name="smoothing", gain_db=-0.5, kept=False)]
    text = render(changed(done, search=search, refinements=gains, **curves.findings().details))
    assert re.search(r"gptq \+3.0 dB smoothing .0.5 dB, dropped", section(text, "refinements"))
    assert (
        "at best 25.0 dB" in section(text, "training")
        and len(curves.findings().details["training"]["train_loss"]) == 200
    )
    found = section(text, "search")
    assert "chosen 1 25.0 2.00 yes" in found and "size, MB" in found and CULPRIT in found


def test_without_verification_nothing_is_analysed_or_drawn(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygal", None)
    quantmill.quantize(
        with_an_outlier(), normal(16, 16), verify="none", train="lsq", train__steps=2, output_dir=tmp_path
    )
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert ">Not verified</h1>" in text and "<svg" not in text and "Tanh" in section(text, "float")
    assert "Loss of the whole model" in section(text, "training")
    assert "model.path=YOUR_MODEL data.path=YOUR_DATA verify=auto" in commands(text)[0]


def test_without_the_plotting_library_the_page_says_so(done, monkeypatch):
    assert render(done).count("<svg") == 5  # The depth, and a histogram for each layer.
    monkeypatch.setitem(sys.modules, "pygal", None)
    text = render(done)
    assert "no charts" in text and "<svg" not in text and CULPRIT in section(text, "layers")


def test_a_fault_in_the_analysis_or_the_page_does_not_cost_the_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(diagnosis, "_trace", lambda *_: 1 / 0)
    done = reported(model=with_an_outlier(), data=normal(16, 16), output_dir=tmp_path)
    assert "could not be traced to layers (ZeroDivisionError" in section(render(done), "record")
    monkeypatch.setattr(page, "advise", lambda *_: 1 / 0)
    assert "The report could not be made" in render(done) and "The report could not be made" in caplog.text


def test_the_page_of_5000_layers_is_under_5_mb(done):
    name = "/model/encoder/layers.{}/self_attention/output_projection/MatMul{}".format
    ops = [[name(place, ""), "MatMul"] for place in range(5000)]
    rows = [
        [name(place, end), place, "activation", "int8 by channel", -1.2345, 1.2345, 31.2, 45.6]
        for place in range(5000)
        for end in ("_weight", "_bias", "_output_0")
    ]
    depth = [(place, op[0], 30 + place % 7) for place, op in enumerate(ops)]
    text = render(changed(done, tensors={"ops": ops, "rows": rows}, depth=depth))
    assert json.loads(re.search(r'id="rows">(.*?)</script>', text)[1])["rows"] == rows
    assert len(text.encode()) < 5e6
