"""Labels items true or false at the least total cost, exactly, by a minimum cut."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping

import numpy as np

Costs = np.ndarray  # One cost for each of several objectives.

_RESOLUTION = 1 << 29  # SciPy's capacities are int32.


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
        from scipy.sparse import csgraph, csr_array

        edges = [(first, second, float((costs * weights).sum())) for first, second, costs in self._pairs]
        ties: list[tuple[Hashable, Hashable]] = [(True, it) if label else (it, False) for it, label in fixed.items()]
        for index, (items, costs) in enumerate(self._sets):
            edges.append((("any", index), ("all", index), float((costs * weights).sum())))
            ties += [pair for item in items for pair in ((item, ("any", index)), (("all", index), item))]
        unit = sum(cost for *_, cost in edges) / _RESOLUTION or 1
        capacities = defaultdict[tuple[Hashable, Hashable], int](int)
        for first, second, cost in edges:
            capacities[first, second] += round(cost / unit)
        capacities.update(dict.fromkeys(ties, 2 * _RESOLUTION - 1))
        items = dict.fromkeys([True, False, *(item for pair in capacities for item in pair)])
        numbers = {item: number for number, item in enumerate(items)}
        rows, columns = np.array([[numbers[item] for item in pair] for pair in capacities], np.int32).T
        graph = csr_array((np.array(list(capacities.values()), np.int32), (rows, columns)), (len(items),) * 2)
        has_room = (graph - csgraph.maximum_flow(graph, 0, 1).flow) > 0
        false = set(csgraph.breadth_first_order(has_room.T, 1, return_predecessors=False))
        return {item for item, number in numbers.items() if number not in false}
