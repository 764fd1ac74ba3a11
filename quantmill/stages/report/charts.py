"""The report's charts, as inline SVG that the page's own style sheet colours."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from markupsafe import Markup

_MAX_POINTS = 240
_MAX_DOTS = 80
_FONT = 13  # As in the style sheet.


@dataclass(frozen=True)
class Series:
    look: str  # A class in the style sheet.
    points: Sequence[tuple[float, float]]
    tips: Sequence[str] = ()  # With these, each point is a dot that shows its tip under the pointer.
    line: bool = True


def depth(ops: Sequence[tuple[int, str, float]]) -> Markup:
    size = math.ceil(len(ops) / _MAX_POINTS)
    worst = [min(ops[start : start + size], key=lambda op: op[2]) for start in range(0, len(ops), size)]
    tips = [f"{name}: {sqnr_db:.1f} dB" for _, name, sqnr_db in worst] if len(worst) <= _MAX_DOTS else []
    series = [Series("main", [(place, sqnr_db) for place, _, sqnr_db in worst], tips)]
    return _draw(series, x_title="ops, in the order in which they run", y_title="SQNR, dB")


def histogram(spread: Mapping[str, Any]) -> Markup:
    """Heights are logarithmic, or the few values that stretch the range would not show."""
    shares, low, high = spread["shares"], spread["low"], spread["high"]
    width, floor = (high - low) / len(shares), min(filter(None, shares)) / 3
    heights = [math.log10(max(share / floor, 1)) for share in shares]
    outline = [(low + (bar + side) * width, height) for bar, height in enumerate(heights) for side in (0, 1)]
    clips = [Series("clip", [(end, 0), (end, 1.08 * max(heights))]) for end in spread["clip"] or ()]
    series = [Series("area", [(low, 0), *outline, (high, 0)]), *clips]
    return _draw(series, width=320, height=130, show_y_labels=False, max_scale=6, min_scale=3)


def curve(points: Sequence[tuple[int, float]], is_loss: bool) -> Markup:
    if is_loss:
        decibels = [(step, 10 * math.log10(max(loss, 1e-15))) for step, loss in points]
        return _draw([Series("main", decibels)], x_title="step", y_title="10 log₁₀ loss")
    tips = [f"step {step}: {value:.1f} dB" for step, value in points]
    return _draw([Series("main", points, tips)], x_title="step", y_title="SQNR, dB")


def pareto(trials: Sequence[Mapping[str, Any]], cost: str, title: str) -> Markup:
    def dots(look: str, some: Sequence[Mapping[str, Any]]) -> Series:
        tips = [f"{trial['changed']} changed: {trial['sqnr_db']:.1f} dB" for trial in some]
        return Series(look, [(trial[cost], trial["sqnr_db"]) for trial in some], tips, line=False)

    front: list[tuple[float, float]] = []
    for trial in sorted(trials, key=lambda trial: (trial[cost], -trial["sqnr_db"])):
        if not front or trial["sqnr_db"] > front[-1][1]:
            front.append((trial[cost], trial["sqnr_db"]))
    series = [
        Series("front", front),
        dots("chosen", [trial for trial in trials if trial["chosen"]]),
        dots("main", [trial for trial in trials if trial["meets"]]),
        dots("short", [trial for trial in trials if not trial["meets"]]),
    ]
    return _draw(series, x_title=title, y_title="SQNR, dB")


def _draw(series: Sequence[Series], **options: Any) -> Markup:
    import pygal  # A run that draws nothing need not wait for it.
    from pygal.style import Style

    sizes = dict.fromkeys(["label_font_size", "major_label_font_size", "title_font_size"], _FONT)
    defaults = {"width": 460, "height": 250, "min_scale": 3, "max_scale": 7, "margin": 6, "margin_right": 18}
    formats = dict.fromkeys(["value_formatter", "x_value_formatter"], lambda value: f"{value:.6g}")
    chart = pygal.XY(style=Style(**sizes), js=[], css=[], show_legend=False, **(defaults | formats | options))
    series = [item for item in series if item.points]
    for item in series:
        points = [tuple(point) for point in item.points]
        chart.add("", points, stroke=item.line, show_dots=bool(item.tips), dots_size=8 if item.look == "chosen" else 3)
    svg = chart.render(is_unicode=True, disable_xml_declaration=True)
    return _for_the_page(ElementTree.fromstring(svg.replace(' xmlns="http://www.w3.org/2000/svg"', "")), series)


def _for_the_page(svg: ElementTree.Element, series: Sequence[Series]) -> Markup:
    """Drop pygal's script, styles, date and random id. Users' text enters only here, where it is escaped."""
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "class": "chart", "role": "img"}
    for parent in list(svg.iter()):
        for child in list(parent):
            if child.tag in ("defs", "desc", "title", "rect") or "-overlay" in child.get("class", ""):
                parent.remove(child)
        if parent.get("class", "").startswith("series serie-"):
            own = series[int(parent.attrib["class"].split()[1].removeprefix("serie-"))]
            parent.set("class", own.look)
            for dot, tip in zip(list(parent.iter("circle")), own.tips, strict=False):
                ElementTree.SubElement(dot, "title").text = tip
    return Markup(ElementTree.tostring(svg, encoding="unicode"))
