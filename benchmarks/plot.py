"""SQNR against speed, with a panel for each model."""

import json
import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.models import MODELS, TOOLS
from benchmarks.processes import Record

Panels = dict[str, dict[str, list[float]]]

_COLUMNS = 3
_STYLES = [("*", "#d55e00", 15), ("s", "#0072b2", 7), ("o", "#56b4e9", 8), ("^", "#009e73", 8), ("D", "#cc79a7", 6)]


def points(rows: list[Record]) -> Panels:
    panels: Panels = {}
    for row in rows:
        if "speed" in row:
            panels.setdefault(MODELS[row["model"]].title, {})[TOOLS[row["tool"]]] = [row["speed"], row["sqnr_db"]]
    return panels


def draw(panels: Panels, output: Path) -> None:
    """The picture carries its data, so that a test can tell whether it is current."""
    styles = {
        tool: dict(marker=marker, color=colour, markersize=size, linestyle="none")
        for tool, (marker, colour, size) in zip(TOOLS.values(), _STYLES, strict=True)
    }
    rows = math.ceil(len(panels) / _COLUMNS)
    figure = Figure(figsize=(10, 2.3 * rows + 0.8), layout="constrained")
    for index, (title, tools) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, min(_COLUMNS, len(panels)), index + 1)
        axes.axvline(1, color="grey", linestyle=":", linewidth=1)
        for tool, (speed, sqnr) in tools.items():
            axes.plot(speed, sqnr, **styles[tool])
        axes.set_title(title, fontsize=10)
        axes.update_datalim([(1, 0)])  # An axis from 0 dB keeps small differences small.
        axes.margins(0.1)
        axes.set_xlim(left=0)
        axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], label=tool, **style) for tool, style in styles.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(TOOLS), frameon=False)
    figure.supxlabel("Speed over the float model's (dotted). Up and to the right is better.", fontsize=11)
    figure.supylabel("SQNR, dB", fontsize=11)
    figure.savefig(output, dpi=100, metadata={"Description": json.dumps(panels)})
