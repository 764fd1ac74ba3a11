"""The cheapest choice within some limits, as a mixed-integer program."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantmill.stages.search.space import FLOAT, START, Choice, Space

# A bound on the work, and not on the time, so that the answer is the same on any machine.
_OPTIONS = {"mip_rel_gap": 2e-3, "node_limit": 200}
_OUT_OF_REACH = 1e4  # Of a limit. Errors span more powers of ten than the solver's tolerances do.


class Limit(NamedTuple):
    costs: np.ndarray
    most: float


def solve(space: Space, objective: np.ndarray, limits: Sequence[Limit]) -> Choice | None:
    """Return None if nothing is within the limits. No cost is negative."""
    from scipy import optimize, sparse  # Slow to import, and most runs never come here.

    rows = _rules(space)
    for costs, most in limits:
        scaled = np.minimum(costs / max(most, 1e-30), _OUT_OF_REACH)
        rows.append(({int(column): scaled[column] for column in scaled.nonzero()[0]}, -np.inf, 1))
    matrix = sparse.dok_array((len(rows), space.width))
    for index, (entries, _, _) in enumerate(rows):
        for column, value in entries.items():
            matrix[index, column] = value
    result = optimize.milp(
        1e3 * np.minimum(objective / (objective @ space.vector({}) or 1), _OUT_OF_REACH),
        integrality=np.arange(space.width) < len(space.picks),
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(matrix, [row[1] for row in rows], [row[2] for row in rows]),
        options=dict(_OPTIONS),
    )
    if result.x is None:
        return None
    taken = (pick for pick, value in zip(space.picks, result.x, strict=False) if value > 0.5)
    return {name: option for name, option in taken if option != START}


def _rules(space: Space) -> list[tuple[dict[int, float], float, float]]:
    """Each op takes one option, some op stays quantized, and the junctions' columns say what the picks imply."""
    rows: list[tuple[dict[int, float], float, float]] = [
        (dict.fromkeys(options.values(), 1.0), 1, 1) for options in space.columns.values()
    ]
    anchors = space.layers or space.columns
    quantized = [at for at, (name, option) in enumerate(space.picks) if name in anchors and option != FLOAT]
    rows.append((dict.fromkeys(quantized, 1.0), 1, np.inf))
    for rounds, junction in enumerate(space.junctions, len(space.picks)):
        converts = rounds + len(space.junctions)
        for columns in junction.picks.values():
            rows.append(({rounds: 1.0} | dict.fromkeys(columns, -1.0), 0, np.inf))
            rows.append(({converts: 1.0, rounds: -1.0} | dict.fromkeys(columns, 1.0), 0, np.inf))
    return rows
