"""Labels items true or false at the least total cost, exactly, by a minimum cut."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from itertools import pairwise

import numpy as np

Costs = np.ndarray  # One cost for each of several objectives.
Network = dict[Hashable, dict[Hashable, int]]  # The capacity that is left on each edge.

_RESOLUTION = 1 << 40  # Whole capacities leave no rounding residue.


class Labelling:
    """An item is anything hashable. The items `True` and `False` have those labels."""

    def __init__(self, objectives: int) -> None:
        self.objectives = objectives
        self._pairs: list[tuple[Hashable, Hashable, Costs]] = []
        self._sets: list[tuple[Collection[Hashable], Costs]] = []

    def pay_if(self, true: Hashable, false: Hashable, costs: Costs) -> None:
        """Add a cost that is due when the first item is true and the second false."""
        self._pairs.append((true, false, costs))

    def pay_if_mixed(self, items: Collection[Hashable], costs: Costs) -> None:
        """Add a cost that is due once unless the items all have one label."""
        if len(items := dict.fromkeys(items)) > 1:
            self._sets.append((items, costs))

    def total(self, true: Collection[Hashable]) -> Costs:
        """`true` holds the items that are true, `True` among them."""
        due = [costs for first, second, costs in self._pairs if first in true and second not in true]
        due += [costs for items, costs in self._sets if len({item in true for item in items}) > 1]
        return sum(due, np.zeros(self.objectives))

    def cheapest(self, weights: np.ndarray, fixed: Mapping[Hashable, bool]) -> set[Hashable]:
        """Return the true items under the least weighted cost. Where it makes no difference, an item is true."""
        edges = [(first, second, float((costs * weights).sum())) for first, second, costs in self._pairs]
        ties: list[tuple[Hashable, Hashable]] = [(True, it) if label else (it, False) for it, label in fixed.items()]
        for index, (items, costs) in enumerate(self._sets):
            edges.append((("any", index), ("all", index), float((costs * weights).sum())))
            ties += [pair for item in items for pair in ((item, ("any", index)), (("all", index), item))]
        unit = sum(cost for *_, cost in edges) / _RESOLUTION or 1
        room: Network = defaultdict(lambda: defaultdict(int))
        for first, second, cost in (*edges, *((*pair, 2 * _RESOLUTION * unit) for pair in ties)):
            room[first][second] += round(cost / unit)
            room[second].setdefault(first, 0)
        while True in (distances := _distances_to_false(room)):
            _saturate(room, distances)
        return {True, *room} - distances.keys()


def _distances_to_false(room: Network) -> dict[Hashable, int]:
    order: list[Hashable] = [False]
    distances = {order[0]: 0}
    for item in order:
        for other in room[item]:
            if other not in distances and room[other][item]:
                distances[other] = distances[item] + 1
                order.append(other)
    return distances


def _saturate(room: Network, distances: Mapping[Hashable, int]) -> None:
    """One phase of Dinic's algorithm: fill every shortest path. A default run thus imports no SciPy."""
    nearer = {item: [it for it in room[item] if distances.get(it) == far - 1] for item, far in distances.items()}
    path: list[Hashable] = [True]
    while path:
        if (item := path[-1]) is False:
            flow = min(room[first][second] for first, second in pairwise(path))
            for first, second in pairwise(path):
                room[first][second] -= flow
                room[second][first] += flow
            del path[1:]
        elif not nearer[item]:
            path.pop()
        elif room[item][other := nearer[item][-1]] and (other is False or nearer[other]):
            path.append(other)
        else:
            nearer[item].pop()
