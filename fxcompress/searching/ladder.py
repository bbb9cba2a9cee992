"""Order all turns of all dials, by the harm that each does for what it saves."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fxcompress.searching.costs import Costs, Item
from fxcompress.searching.dials import Dial, Level, Setting

_LOWEST_COST = 0.05

Scales = Mapping[str, float]
"""By technique: the distance from the float model that one unit of its harm adds."""


class Point(NamedTuple):
    setting: Setting
    cost: float
    """As a share of the cost at 8 bits."""
    harm: float
    """The distance that it is expected to add."""


class _Climb:
    def __init__(self, dials: Sequence[Dial], costs: Costs, scales: Scales) -> None:
        self._costs, self._scales = costs, scales
        self._dials_of: dict[Item, list[Dial]] = defaultdict(list)
        for dial in dials:
            for item in dial.levels[0].factors:
                self._dials_of[item].append(dial)
        self.setting: dict[Dial, Level] = {}

    def _cost_without(self, dial: Dial, item: Item) -> float:
        others = (each for each in self._dials_of[item] if each is not dial and each in self.setting)
        return self._costs.get(item, 0) * math.prod(self.setting[each].factors[item] for each in others)

    def best_turn(self, dial: Dial) -> tuple[float, Level, float, float] | None:
        """Its price, level, saving and added harm. It may skip levels, where a later one is the better bargain."""
        costs, now = {item: self._cost_without(dial, item) for item in dial.levels[0].factors}, self.setting.get(dial)
        turns = []
        for level in dial.levels:
            saving = sum(cost * ((now.factors[i] if now else 1) - level.factors[i]) for i, cost in costs.items())
            harm = self._scales[dial.technique] * max(level.harm - (now.harm if now else 0), 0)
            if saving > 0:
                turns.append((harm / saving, level, saving, harm))
        return min(turns, key=lambda turn: turn[0], default=None)


def ladder(dials: Sequence[Dial], costs: Costs, scales: Scales, rung: float) -> list[Point]:
    """Ever cheaper settings, from 8 bits alone. Each but the last costs the share `rung` less than the one before."""
    dials = [each for each in dials if each.levels and each.technique in scales]
    climb, total = _Climb(dials, costs, scales), sum(costs.values())
    points, cost, harm = [Point({}, 1, 0)], 1.0, 0.0
    # One turn only ever lowers what another saves, so an old price is a lower bound.
    waiting = [(0.0, at) for at in range(len(dials))]
    while waiting and cost > _LOWEST_COST:
        _, at = heapq.heappop(waiting)
        if (turn := climb.best_turn(dials[at])) is None:
            continue
        price, level, saving, added = turn
        if not waiting or price <= waiting[0][0]:
            climb.setting[dials[at]], cost, harm = level, cost - saving / total, harm + added
            if cost < points[-1].cost * (1 - rung):
                points.append(Point(dict(climb.setting), cost, harm))
        heapq.heappush(waiting, (price, at))
    return points + [Point(climb.setting, cost, harm)] * (cost < points[-1].cost)
