"""What is known of each plan that was tried, and whether it is within the budget."""

import dataclasses
import math
from collections.abc import Sequence

from fxcompress.plan import Plan

_LEAST_MARGIN = 0.1
_NEAR = 3
"""In units of `max_drop`. Further out, the drop no longer grows in step with the distance."""


@dataclasses.dataclass(frozen=True)
class Trial:
    name: str
    plan: Plan
    bytes: int
    seconds: float
    """For one batch."""
    agreement: float
    distance: float
    """From the float model: the KL divergence of logits, and otherwise 1 less the cosine."""
    score: float | None = None
    """None if the plan only served to measure a technique."""
    drop: float | None = None
    margin: float = 0
    """What is added to the drop for its noise."""
    is_distilled: bool = False

    def fits(self, max_drop: float) -> bool:
        return not self.plan.steps or (self.drop is not None and self.drop + self.margin <= max_drop)


def with_margins(trials: Sequence[Trial], max_drop: float) -> list[Trial]:
    """For scores of unknown noise. The best of several plans is likely to have been lucky.

    The drop grows with the distance, which has little noise. A line through all scores says what drop to expect of
    each, and their scatter around it gives one standard deviation.
    """
    near = [(each.distance, each.drop) for each in trials if each.distance and each.drop is not None]
    near = [(distance, drop) for distance, drop in near if drop <= _NEAR * max_drop]
    slope = max(sum(x * drop for x, drop in near) / sum(x * x for x, _ in near), 0) if near else 0
    deviation = math.sqrt(sum((drop - slope * x) ** 2 for x, drop in near) / max(len(near) - 1, 1))

    def margin(trial: Trial, drop: float) -> float:
        return max(slope * trial.distance - drop, 0) + max(deviation, _LEAST_MARGIN * max_drop)

    return [
        each if each.drop is None or not each.plan.steps else dataclasses.replace(each, margin=margin(each, each.drop))
        for each in trials
    ]
