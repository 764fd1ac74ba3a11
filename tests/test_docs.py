"""The docs' links, generated tables and code."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantmill
from tests.support.models import images, residual_cnn, run, sqnr_db

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_relative_link_and_anchor_resolves(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name} has no heading #{anchor}"


def test_every_page_is_linked_from_another():
    linked = {file for page in PAGES for file, _ in links(page) if file != page}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} - linked == set()


def test_the_pages_that_the_code_names_exist():
    sources = [file for folder in ("quantmill", "flows", "tasks") for file in ROOT.glob(f"{folder}/**/*.py")]
    named = {name for file in sources for name in re.findall(r"docs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert named and [name for name in named if not (ROOT / name).is_file()] == []


def test_the_paths_and_functions_on_the_architecture_page_exist():
    text = prose(ROOT / "docs" / "architecture.md")
    paths = re.findall(r"`((?:quantmill|flows|tasks|conf)/[\w/.]*)`", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    for name, path in re.findall(r"`(\w+)` in `([\w/]+\.py)`", text):
        assert re.search(rf"^(def|class) {name}\b", (ROOT / path).read_text(encoding="utf-8"), re.MULTILINE), name


def test_the_table_of_stages_is_current():
    generator = runpy.run_path(ROOT / "docs" / "generate_stage_table.py")
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](), "Run docs/generate_stage_table.py."


def test_the_walk_through_the_core_api_exports_what_it_changed_and_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(residual_cnn(), "model.onnx")
    np.savez("samples.npz", **images())
    page, names = (ROOT / "docs" / "core-api.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)

    assert names["losses"][-1] < names["losses"][0] / 2
    activation, weight, _ = names["again"].operations["Y"].inputs
    assert (activation.state, weight.policy.bits) == (quantmill.State.FP32, 4)
    np.testing.assert_array_equal(weight.scale, names["delegate"].scale.detach())
    exported = run(names["result"].model_path, images())[0]
    untrained_db = 10 * np.log10(names["teacher"].square().mean().item() / names["losses"][0])
    assert sqnr_db(names["teacher"], exported) > untrained_db + 3
