"""The order of a search: survey the layers, probe each technique, find the last rung that fits, and distil."""

import bisect
import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rich.markup import escape
from rich.progress import Progress
from torch import nn

from fxcompress.errors import CaptureError, PlanError
from fxcompress.plan import Plan
from fxcompress.searching.bench import SMALLEST_GAIN, Bench, largest_tensor
from fxcompress.searching.costs import Costs
from fxcompress.searching.dials import BITS, LAYOUTS, WIDEST, Dial, name_of, plan_of
from fxcompress.searching.ladder import Point, Scales, ladder
from fxcompress.searching.survey import PROBED_LAYOUT, SURVEYED, layout_dials
from fxcompress.searching.trials import Trial
from fxcompress.steps import Quantize

SPARSE_FROM = 512
"""Tokens. Below, attention is too small a part of the time."""

_RUNGS = {"latency": SMALLEST_GAIN, "size": 0.01}
_SURVEY_TRIALS = 4
"""About how many 8-bit trials the survey takes the time of."""
_NARROW_TRIALS = 1.6
"""The same for a trial with fewer bits."""
_PROBING_SHARE = 0.5
_PROBED_SAVING = 0.2
_MOST_TRIES = 6
_TELLING_DROP = 0.4
"""As a share of the budget."""
_MENDED = 1.5
"""The factor by which some minutes of distillation are expected to lower the harm of pruning."""


class _OutOfTime(Exception):
    pass


def _harm_of(point: Point, technique: str) -> float:
    return sum(level.harm for dial, level in point.setting.items() if dial.technique == technique)


class Bracket(NamedTuple):
    """The last rung that is known to fit, and the first after it that does not, or the ladder's length."""

    within: int
    beyond: int
    harm: float | None
    """At which the score is expected to reach the budget, if the scores so far tell."""

    def next_rung(self, points: Sequence[Point]) -> int:
        span = self.beyond - self.within
        if self.harm is None:
            # Far down the ladder nearly every plan fails, so the first tries stay near the top.
            return self.within + max(span // (3 if self.beyond == len(points) else 2), 1)
        # A noisy score must not keep a try from narrowing the bracket.
        least = 1 if self.beyond == len(points) else max(span // 8, 1)
        expected = bisect.bisect([each.harm for each in points], self.harm) - 1
        return min(max(expected, self.within + least), self.beyond - least)


class _Reach(NamedTuple):
    """How far a plan gets without training."""

    cost: float
    harm: float


class Search:
    def __init__(self, model: nn.Module, bench: Bench, seconds: float, bar: Progress) -> None:
        self._model, self._bench, self._seconds, self._bar = model, bench, seconds, bar
        self._start, self._task = time.monotonic(), bar.add_task("", total=seconds)
        self._dials: list[Dial] = []
        self._costs: Costs = {}
        self._scales: dict[str, float] = {}
        self.notes: list[str] = []

    @property
    def _left(self) -> float:
        return self._seconds - (time.monotonic() - self._start)

    @contextlib.contextmanager
    def _step(self, name: str, trials: float = 1) -> Iterator[None]:
        if self._bench.trials and self._left < trials * self._bench.longest:
            raise _OutOfTime
        self._bar.update(self._task, description=escape(name), completed=self._seconds - self._left)
        try:
            yield
        except (PlanError, CaptureError, FloatingPointError) as error:
            if not self._bench.trials:
                raise
            self.notes.append(f"{name} does not apply: {error}")

    def _known(self, plan: Plan) -> Trial | None:
        """Each score changes the margins of all, so a trial is looked up anew."""
        scored = (each for each in self._bench.trials if each.drop is not None and not each.is_distilled)
        return next((each for each in scored if each.plan == plan), None)

    def _try(self, name: str, plan: Plan, is_scored: bool = True) -> Trial | None:
        if known := self._known(plan):
            return known
        with self._step(name):
            return self._bench.compile(name, plan, is_scored)
        return None

    def _fits(self, trial: Trial | None) -> bool:
        return trial is not None and trial.fits(self._bench.max_drop)

    def _ladder(self, scales: Scales) -> list[Point]:
        return ladder(self._dials, self._costs, scales, _RUNGS[self._bench.aim])

    def _described(self, point: Point) -> tuple[str, Plan]:
        return name_of(point.setting, self._dials), plan_of(point.setting, self._dials)

    def run(self) -> None:
        self._try("float", Plan())
        try:
            base = self._try("8 bits", Plan(WIDEST))
            if base and self._fits(base):
                self._survey(base)
                self._probe(base)
                self._distill(self._descend(base))
            elif base:
                self._try("8 bits, float activations", Plan(Quantize(activations="float")))
        except _OutOfTime:
            self.notes.append("The time ran out before the search was complete.")

    def _scale(self, technique: str, base: Trial, probe: Trial, harm: float) -> None:
        # Two measures of much the same model may come out in the wrong order.
        self._scales[technique] = max(probe.distance - base.distance, probe.distance / 10) / (harm or 1)

    def _survey(self, base: Trial) -> None:
        bench, self._costs = self._bench, self._bench.latest_costs()
        if self._left < _SURVEY_TRIALS * bench.longest:
            self._try("4 bits", SURVEYED[bench.aim])
            raise _OutOfTime
        with self._step("measuring each layer"):
            trial, surveyor = bench.survey()
            self._dials = surveyor.dials(self._costs, bench.latest_costs())
            self.notes += surveyor.notes
            self._scale(BITS, base, trial, sum(d.levels[0].harm for d in self._dials if d.technique == BITS))

    def _probe(self, base: Trial) -> None:
        """One trial for each technique turns its own unit of harm into a distance."""
        bench = self._bench
        for technique in dict.fromkeys(each.technique for each in self._dials if each.technique != BITS):
            points = self._ladder({technique: 1})
            if (most := 1 - points[-1].cost) > SMALLEST_GAIN and self._has_time_for(technique):
                point = next(each for each in points if 1 - each.cost >= min(_PROBED_SAVING, most / 3))
                if trial := self._try(*self._described(point), is_scored=False):
                    self._scale(technique, base, trial, _harm_of(point, technique))
        tensors = map(largest_tensor, bench.timed)
        is_long = any(each.ndim == 2 + each.is_floating_point() and each.shape[1] >= SPARSE_FROM for each in tensors)
        attends = any(item.kind == "attention" for item in self._costs)
        if is_long and attends and self._has_time_for(LAYOUTS):
            name = f"8 bits, {PROBED_LAYOUT.mass:.0%} of the attention"
            if trial := self._try(name, Plan(PROBED_LAYOUT, WIDEST), is_scored=False):
                self._dials += (dials := [*layout_dials(self._costs, bench.latest_costs())])
                self._scale(LAYOUTS, base, trial, len(dials))

    def _has_time_for(self, technique: str) -> bool:
        """For size, bits save the most, so the tries among them come before any other technique."""
        tries = _MOST_TRIES * _NARROW_TRIALS * self._bench.longest * (self._bench.aim == "size")
        if not (has_time := self._left > max((1 - _PROBING_SHARE) * self._seconds, tries)):
            self.notes.append(f"There was no time to measure the {technique}.")
        return has_time

    def _bracket(self, points: Sequence[Point], trials: Mapping[int, Trial | None]) -> Bracket:
        within = max((at for at in trials if self._fits(trials[at])), default=0)
        beyond = min((at for at in trials if at > within), default=len(points))
        losses = [max((each.drop or 0) + each.margin, 0) for each in map(trials.get, (within, beyond)) if each]
        if len(losses) < 2 or not losses[0] < losses[1] < math.inf:
            return Bracket(within, beyond, self._extrapolated(trials[0]) if beyond == len(points) else None)
        # Losses grow faster than the expected harm, so a straight line would keep falling short.
        near, budget, far = (math.sqrt(each) for each in (losses[0], self._bench.max_drop, losses[1]))
        share, low = max(budget - near, 0) / (far - near), points[within].harm
        return Bracket(within, beyond, low + (points[beyond].harm - low) * share)

    def _extrapolated(self, base: Trial | None) -> float | None:
        """From the largest drop so far, unless that is too small to tell from noise."""
        worst = max((each for each in self._bench.trials if each.drop is not None), key=lambda each: each.drop or 0)
        if base is None or not worst.drop or not self._bench.max_drop * _TELLING_DROP < worst.drop < math.inf:
            return None
        return max(worst.distance * (self._bench.max_drop - worst.margin) / worst.drop - base.distance, 0)

    def _descend(self, base: Trial) -> _Reach:
        points, plans = self._ladder(self._scales), {0: base.plan}
        while True:
            trials = {at: self._known(plan) for at, plan in plans.items()}
            within, beyond, harm = bracket = self._bracket(points, trials)
            if beyond - within <= 1 or len(plans) > _MOST_TRIES:
                return _Reach(points[within].cost, harm or points[within].harm)
            at = bracket.next_rung(points)
            name, plans[at] = self._described(points[at])
            self._try(name, plans[at])

    def _distill(self, reach: _Reach) -> None:
        bench = self._bench
        scales = {name: scale / (1 if name == BITS else _MENDED) for name, scale in self._scales.items()}
        points = [each for each in self._ladder(scales) if each.cost < reach.cost * (1 - _RUNGS[bench.aim])]
        target = next((each for each in points[::-1] if each.harm <= reach.harm), next(iter(points), None))
        if target is None or all(dial.technique == BITS for dial in target.setting):
            return
        if not any(each.requires_grad for each in self._model.parameters()):
            self.notes.append("There was no distillation, because the model's parameters are frozen.")
        elif (seconds := self._left - 2 * bench.longest) < bench.longest:
            self.notes.append("There was no time left for distillation.")
        else:
            name, plan = self._described(target)
            with self._step(f"distilling {name}"):
                bench.distill(name, plan, seconds)
