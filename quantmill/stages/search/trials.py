"""The search loop. Estimates rank the plans, and each measurement corrects their level."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantmill.stages.search.held_out import Accuracy
from quantmill.stages.search.solver import Limit, solve
from quantmill.stages.search.space import Choice, Space

_MAX_TRIALS = 7  # With the starting plan.
_MAX_SOLVES = 20
_CLOSE_ENOUGH_DB = 0.4
_AIM_DB = 0.15
_SAME_COST = 1.002
_HASTE = 1.5  # Each step in the same direction is this much longer than the estimate asks.


@dataclass
class Trial:
    choice: Choice
    accuracy: Accuracy
    spare_db: float | None  # How much more error the gates would allow. None if no gate is on accuracy.
    size_mb: float | None = None
    latency_ms: float | None = None
    speedup: float | None = None
    excess: float = 0.0  # Of size or time over their gates, as a share.

    @property
    def meets(self) -> bool:
        return (self.spare_db or 0) >= 0 and not self.excess


def explore(
    space: Space,
    start: Trial,
    objective: np.ndarray,
    errors: np.ndarray,
    limits: Callable[[Trial], list[Limit]],
    measure: Callable[[Choice], Trial],
) -> list[Trial]:
    """Return the plans that were measured. `limits` gives those on all but the error, in the light of a trial."""
    trials, last, bracket = [start], start, _Bracket()
    level_db = _decibels(errors @ space.vector(start.choice))
    for _ in range(_MAX_SOLVES):
        bounds = list(limits(trials[-1]))
        if last.spare_db is not None:
            level_db = bracket.next_level(level_db, last.spare_db, last.meets)
            if math.isnan(level_db):
                break
            bounds.append(Limit(errors, 10 ** (level_db / 10)))
        choice = solve(space, objective, bounds)
        is_within = choice is not None
        if choice is None:
            choice = _nearest(space, objective, bounds)
        elif last.spare_db is not None:
            choice = _most_accurate_at_its_cost(space, choice, objective, errors, bounds)
        known = next((trial for trial in trials if trial.choice == choice), None)
        if known is None:
            trials.append(last := measure(choice))
            level_db = _decibels(errors @ space.vector(choice))
        elif is_within and known.meets and bracket.is_closed:
            last = known  # Nothing cheaper lies under this level, so look above it.
        else:
            break
        if len(trials) == _MAX_TRIALS:
            break
    return trials


class _Bracket:
    """The highest estimated error at which a plan was accurate enough, and the lowest at which one was not."""

    def __init__(self) -> None:
        self._passed, self._failed, self._steps = -math.inf, math.inf, 0

    @property
    def is_closed(self) -> bool:
        return math.isfinite(self._failed - self._passed)

    def next_level(self, level_db: float, spare_db: float, meets: bool) -> float:
        """Return NaN once there is no more to gain."""
        if spare_db >= 0:
            self._passed = max(self._passed, level_db)
        else:
            self._failed = min(self._failed, level_db)
        if meets and min(spare_db, 2 * (self._failed - self._passed)) < _CLOSE_ENOUGH_DB:
            return math.nan
        if self._failed <= self._passed:  # The estimates have these two in the wrong order.
            return self._passed
        step = (spare_db - _AIM_DB) * (1 if self.is_closed else _HASTE**self._steps)
        self._steps += 1
        is_inside = self._passed < level_db + step < self._failed
        return level_db + step if is_inside or not self.is_closed else (self._passed + self._failed) / 2


def _most_accurate_at_its_cost(
    space: Space, choice: Choice, objective: np.ndarray, errors: np.ndarray, limits: Sequence[Limit]
) -> Choice:
    """Models repeat their layers, so many plans cost the same."""
    vector = space.vector(choice)
    found = solve(space, errors, [*limits, Limit(objective, _SAME_COST * objective @ vector)])
    return choice if found is None or errors @ space.vector(found) >= errors @ vector else found


def _nearest(space: Space, objective: np.ndarray, limits: Sequence[Limit]) -> Choice:
    """Loosen each limit in turn to what those before it allow."""
    loosened: list[Limit] = []
    choice: Choice = {}
    for costs, most in limits:
        found = solve(space, costs, loosened)
        choice = choice if found is None else found
        loosened.append(Limit(costs, max(most, 1.005 * float(costs @ space.vector(choice)))))
    cheapest = solve(space, objective, loosened)
    return choice if cheapest is None else cheapest


def _decibels(error: float) -> float:
    return 10 * math.log10(error)
