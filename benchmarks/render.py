"""Rewrite the tables of docs/benchmarks.md and README.md, and the plot, from benchmarks/results."""

import re
from pathlib import Path

from benchmarks import plot
from benchmarks.processes import ROOT
from benchmarks.result_files import RESULTS, load
from benchmarks.tables import TABLES

PAGES = ROOT / "docs" / "benchmarks.md", ROOT / "README.md"
PLOT = ROOT / "docs" / "accuracy-speed.png"
SECTION = re.compile(r"<!-- ([\w-]+) -->.*?<!-- /\1 -->", re.DOTALL)


def rendered(page: Path, results: Path = RESULTS) -> str:
    """Return the page with a fresh table between each pair of markers."""

    def section(found: re.Match[str]) -> str:
        name, table = found[1], TABLES[found[1]]
        return f"<!-- {name} -->\n\n{table.markdown(load(results / f'{table.file}.json'))}\n\n<!-- /{name} -->"

    return SECTION.sub(section, page.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(rendered(page), encoding="utf-8")
    plot.draw(plot.points(load(RESULTS / "compare.json")), PLOT)
