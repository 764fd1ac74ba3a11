"""The figures in the docs are those of benchmarks/results, and a benchmark's results reach them."""

import importlib
import json
import pkgutil
import re
import shutil

import pytest
from PIL import Image

import benchmarks
from benchmarks import compare, plot, render
from benchmarks.models import TOOLS
from benchmarks.result_files import RESULTS, load
from benchmarks.tables import TABLES
from quantmill import InputError

STALE = "Run python -m benchmarks.render."


@pytest.mark.parametrize("page", render.PAGES, ids=lambda page: page.name)
def test_the_tables_are_what_the_results_give(page):
    assert page.read_text(encoding="utf-8") == render.rendered(page), STALE


def test_the_plot_is_what_the_results_give():
    with Image.open(render.PLOT) as picture:
        assert json.loads(picture.info["Description"]) == plot.points(load(RESULTS / "compare.json")), STALE


def test_every_result_is_shown():
    shown = [name for page in render.PAGES for name in render.SECTION.findall(page.read_text(encoding="utf-8"))]
    assert {TABLES[name].file for name in shown} == {file.stem for file in RESULTS.iterdir()}


def test_every_benchmark_still_imports():
    modules = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    assert "benchmarks.jobs.staged" in modules
    for name in set(modules) - {"benchmarks.jobs.detection", "benchmarks.jobs.in_brevitas"}:  # Of the peers' Python.
        importlib.import_module(name)


def published(folder, tools):
    """Publish, on a copy of the results, a run on Magika in which NNCF is twice as fast as the others."""
    records = {"samples": {"calibration": 1, "evaluation": 2}, "float/score": {"bytes": 8, "interface": [[], []]}}
    records["latency"] = {"ms": dict.fromkeys(tools, 2) | {"float": 6, "nncf": 1}}
    for tool in tools:
        records[f"{tool}/quantize"] = {"failed": "no /tmp/work/model.onnx"} if tool == "aimet" else {}
        records[f"{tool}/score"] = {"bytes": 2, "sqnr_db": 30, "interface": [[], []]}
    for name, record in records.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(record))
    results = shutil.copytree(RESULTS, folder / "results")
    compare.publish("magika", folder, results / "compare.json")
    return results


def test_a_partial_run_leaves_the_results_as_they_were(tmp_path):
    assert (published(tmp_path, ["quantmill"]) / "compare.json").read_bytes() == (RESULTS / "compare.json").read_bytes()


def test_a_whole_run_of_one_model_changes_only_its_rows(tmp_path):
    results = published(tmp_path, TOOLS)
    pairs = zip(load(RESULTS / "compare.json"), load(results / "compare.json"), strict=True)
    assert [new["model"] for old, new in pairs if old != new] == ["magika"] * len(TOOLS)
    page = render.rendered(render.PAGES[0], results)
    assert "| Magika (1 / 2 samples) | quantmill | 30.0 | 4.00 | 3.00 |  |" in page
    assert re.search(r"\| NNCF \| 30.0 \| 4.00 \| 6.00 \|[ |]* \*\*speed\*\* \|", page)
    assert "- Magika: AIMET failed to quantize: `no model.onnx`." in page


def test_a_newer_result_format_is_refused(tmp_path):
    (tmp_path / "speed.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="format 2"):
        load(tmp_path / "speed.json")
