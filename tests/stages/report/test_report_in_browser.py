"""The page in headless Chromium, where that is installed."""

import shutil
from pathlib import Path

import pytest

from tests.support.reports import CULPRIT, SCRIPT, TENSOR, reported, save_inputs

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
# As MLflow's artifact view shows a page.
IN_A_SANDBOX = """text => document.body.append(Object.assign(document.createElement("iframe"), {
    sandbox: "allow-scripts", style: "width: 100%; height: 90vh",
    src: URL.createObjectURL(new Blob([text], {type: "text/html"})),
}))"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    return Path(reported(**save_inputs(folder), output_dir=folder / "out").settings.output_dir, "report.html")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def tab(browser, report):
    """A phone's, which afterwards must have shown no message and asked for nothing but the page."""
    tab, events = browser.new_page(viewport={"width": 360, "height": 740}), []
    tab.set_default_timeout(120_000)
    for kind in ("console", "pageerror", "request"):
        tab.on(kind, events.append)
    tab.on("dialog", lambda dialog: (events.append(dialog), dialog.dismiss()))
    yield tab
    tab.close()
    assert [event for event in events if not getattr(event, "url", "").startswith((report.as_uri(), "blob:"))] == []


def column(page, number):
    return page.locator(f"#tensors td:nth-child({number})").all_text_contents()


def test_the_table_sorts_and_filters_and_names_stay_text(tab, report):
    tab.goto(report.as_uri())
    assert {SCRIPT, CULPRIT} <= set(tab.locator("#layers h3 code").all_text_contents())
    assert tab.evaluate("document.documentElement.scrollWidth") == 360
    heading = tab.get_by_role("button", name="SQNR alone")
    heading.click()
    rising = [float(text) for text in column(tab, 8) if text]
    assert column(tab, 2)[0] == TENSOR and rising == sorted(rising) and len(rising) == 8
    heading.click()
    assert [float(text) for text in column(tab, 8)[:8]] == rising[::-1]
    tab.fill("#filter", "matmul WEIGHT")
    assert sorted(column(tab, 2)) == ["w0", "w1", "w2", "w3"]


def test_it_works_in_a_sandboxed_frame(tab, report):
    tab.evaluate(IN_A_SANDBOX, report.read_text(encoding="utf-8"))
    frame = tab.frame_locator("iframe")
    frame.get_by_role("link", name="All tensors").click()
    assert frame.locator("body").evaluate("() => scrollY") > 0
    frame.locator("#filter").fill("onerror")
    assert column(frame, 2) == [TENSOR]
