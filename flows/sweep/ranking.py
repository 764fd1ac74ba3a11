"""Ranks a sweep's trials, and finds the Pareto front."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantmill.errors import InputError
from quantmill.result import TASK_SCORES, Result

_SIGNS = {"max": 1, "min": -1}
_NEAR = 0.04  # Of an axis of the picture.


@dataclass(frozen=True)
class Objective:
    metric: str  # A name in metrics.json.
    sign: int | None = None  # By default, the direction in which that metric is better.

    @staticmethod
    def parse(text: str) -> list["Objective"]:
        parts = [part.strip().rpartition(":") for part in text.split(",")]
        if not all(metric and direction in ("", *_SIGNS) for direction, _, metric in parts):
            raise InputError(f"--objective cannot be '{text}'. Give names from metrics.json, as in score,min:size_mb.")
        return [Objective(metric, _SIGNS.get(direction)) for direction, _, metric in parts]

    def __str__(self) -> str:
        return {1: "max:", -1: "min:", None: ""}[self.sign] + self.metric

    @property
    def direction(self) -> int:
        """The sign as far as the name tells it. That a score is better when lower shows only in a result."""
        return self.sign or (-1 if self.metric.endswith(("_mb", "_ms", "kl")) else 1)

    def signed_value(self, result: Result) -> float | None:
        """Return the metric so signed that more is better."""
        if self.metric not in result.metrics:
            return None
        usual = result.score_sign if "score" in self.metric else 0
        return (self.sign or usual or self.direction) * result.metrics[self.metric]


def default_objectives(results: Sequence[Result]) -> list[Objective]:
    """The best measure of accuracy that all trials have, then the size."""
    has_task = all(result.score_name in TASK_SCORES for result in results)
    measures = "kl", "score", *["agreement"] * has_task, "sqnr_db"
    accuracy = [name for name in measures if all(name in result.metrics for result in results)]
    return [Objective(name) for name in (*accuracy[:1], "size_mb")]


def objective_values(result: Result, objectives: Sequence[Objective]) -> list[float] | None:
    found = [signed_value for objective in objectives if (signed_value := objective.signed_value(result)) is not None]
    return found if len(found) == len(objectives) else None


def ranked(results: Mapping[str, Result], objectives: Sequence[Objective]) -> list[str]:
    """Those that met their gates come first. Later objectives break ties, and then the SQNR does."""

    def key(name: str) -> tuple[bool, bool, list[float], float]:
        found = objective_values(results[name], objectives)
        return not results[name].missed, found is not None, found or [], results[name].metrics.get("sqnr_db", 0)

    return sorted(results, key=key, reverse=True)


def pareto_front(results: Mapping[str, Result], objectives: Sequence[Objective]) -> list[str]:
    points = {name: found for name, result in results.items() if (found := objective_values(result, objectives))}
    points = {name: point for name, point in points.items() if not results[name].missed}

    def is_beaten(point: list[float]) -> bool:
        return any(other != point and all(map(operator.ge, other, point)) for other in points.values())

    return [name for name, point in points.items() if not is_beaten(point)]


def with_a_second(objectives: Sequence[Objective]) -> list[Objective]:
    """A front needs two axes."""
    second = "sqnr_db" if objectives[0].metric.startswith("size") else "size_mb"
    return list(objectives) if len(objectives) > 1 else [*objectives, Objective(second)]


def draw_front(results: Mapping[str, Result], objectives: Sequence[Objective], file: Path) -> None:
    """Plot the first objective over the second. `results` are in their ranks' order, which label the points."""
    from matplotlib.figure import Figure

    y, x = (objective.metric for objective in objectives[:2])
    points = {name: (r.metrics[x], r.metrics[y]) for name, r in results.items() if objective_values(r, objectives)}
    front = sorted(pareto_front(results, objectives), key=points.__getitem__)
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for names, label, color, line in (
        ([name for name in points if name not in front], "Other trials", "0.6", ""),
        (front, "Pareto front", "tab:blue", "-" if len(objectives) == 2 else ""),
    ):
        across, up = ([points[name][axis] for name in names] for axis in (0, 1))
        axes.plot(across, up, f"o{line}", label=label, color=color)
    for point, ranks in labels({rank: points[name] for rank, name in enumerate(results, 1) if name in points}).items():
        axes.annotate(", ".join(map(str, ranks)), point, xytext=(6, -3), textcoords="offset points", fontsize=8)
    axes.set(xlabel=x, ylabel=y, title="Trials, numbered by rank")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=130)  # quantmill.output_ownership recognizes the plot by its size in pixels.


def labels(points: Mapping[int, tuple[float, float]]) -> dict[tuple[float, float], list[int]]:
    """Return the ranks to write at each spot. Trials so near that their labels would overlap share one."""
    reach = [_NEAR * (max(axis) - min(axis)) for axis in zip(*points.values(), strict=True)]
    spots: dict[tuple[float, float], list[int]] = {}
    for rank, (x, y) in points.items():
        near = (spot for spot in spots if abs(spot[0] - x) <= reach[0] and abs(spot[1] - y) <= reach[1])
        spots.setdefault(next(near, (x, y)), []).append(rank)
    return spots
