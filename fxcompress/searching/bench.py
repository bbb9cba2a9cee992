"""Build plans, and measure them beside the float model."""

import bisect
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from fxcompress.compiler import Compiler, Watcher, module_from
from fxcompress.graph.calls import Batch, split_batch
from fxcompress.graph.listing import listing
from fxcompress.graph.structure import Flattened
from fxcompress.measuring import latencies, runner
from fxcompress.module import CompiledModule
from fxcompress.passes.ledger import Measured
from fxcompress.plan import Plan
from fxcompress.searching.costs import Costs, bytes_by_item, seconds_by_item
from fxcompress.searching.dials import Aim
from fxcompress.searching.likeness import Likeness, Reference
from fxcompress.searching.mending import mended
from fxcompress.searching.survey import SURVEYED, Surveyor
from fxcompress.searching.trials import Trial, with_margins

Evaluate = Callable[[CompiledModule], Any]
Listings = dict[str, list[str]]

HELD_OUT_EVERY, MOST_HELD_OUT, MOST_CALIBRATING, MOST_TIMED = 4, 32, 32, 3
CALIBRATING_ROWS = 12_000
"""Tokens, or vectors. More would gain little, and each plan goes through them several times."""
_TIMING_SHARE, _LONGEST_TIMING = 0.004, 4
_TIMED_ROUNDS = 5
"""For a time that decides something. Others get one."""
_MEASURING_SHARE = 0.03
"""Of the time, for the float model to run on the batches that units are ranked by."""
SMALLEST_GAIN = 0.03
"""A smaller share of the cost is within the noise of timing."""


def largest_tensor(batch: Batch) -> Tensor:
    if not (leaves := Flattened(split_batch(batch)).leaves):
        raise ValueError("A calibration batch holds no tensor.")
    return max(leaves, key=Tensor.numel)


def _rows_of(batch: Batch) -> int:
    tensor = largest_tensor(batch)
    return tensor.shape[:-1].numel() if tensor.is_floating_point() else tensor.numel()


class Bench:
    """The first trial is the lossless compile. It stands for the float model, which is never run or changed."""

    def __init__(
        self,
        model: nn.Module,
        batches: Sequence[Batch],
        evaluate: Evaluate | None,
        max_drop: float,
        aim: Aim,
        seconds: float,
    ) -> None:
        self._model, self._evaluate, self.max_drop, self.aim = model, evaluate, max_drop, aim
        held = range(len(batches))[::-HELD_OUT_EVERY][:MOST_HELD_OUT]
        self.held_out = [batches[at] for at in held]
        self._training = [batch for at, batch in enumerate(batches) if at not in held]
        rows = list(itertools.accumulate(map(_rows_of, self._training[:MOST_CALIBRATING])))
        self._calibration = self._training[: min(bisect.bisect_left(rows, CALIBRATING_ROWS) + 1, MOST_CALIBRATING)]
        self.timed = self.held_out[:: math.ceil(len(self.held_out) / MOST_TIMED)]
        self._timing = min(seconds * _TIMING_SHARE, _LONGEST_TIMING)
        self._measuring = seconds * _MEASURING_SHARE
        self.trials: list[Trial] = []
        self.modules: dict[int, CompiledModule] = {}
        """Of the trials that may yet be the best."""
        self.listings: dict[int, Listings] = {}
        self._measured: Measured | None = None
        self.longest = 0.0
        """Seconds that a trial has taken."""

    def _watcher(self) -> tuple[Watcher, Listings]:
        listings = Listings()

        def watch(name: str, module: GraphModule) -> None:
            if name not in listings:
                listings[name] = listing(module.graph)

        return watch, listings

    def compile(self, name: str, plan: Plan, is_scored: bool = True) -> Trial:
        is_scored = is_scored or not self._evaluate  # agreement comes free
        start, (watch, listings) = time.monotonic(), self._watcher()
        compiler = Compiler(self._model, plan, (), None, watch if is_scored else None, None, measured=self._measured)
        module = module_from(compiler, plan, self._calibration[0], self._calibration if plan.steps else None)
        trial = self._measure(name, plan, module, listings, is_scored)
        self.longest = max(self.longest, time.monotonic() - start)
        return trial

    def survey(self) -> tuple[Trial, Surveyor]:
        watch, listings = self._watcher()
        surveyor = Surveyor(self._model, watch, self.aim)
        count = max(len(self._calibration), int(self._measuring / self.trials[0].seconds))
        bind = surveyor.source.parameters.bind_batch
        surveyor.measure_units(bind(self._training[0]), map(bind, self._training[:count]))
        module = module_from(surveyor, SURVEYED[self.aim], None, self._calibration)
        self._measured, surveyor.measured = surveyor.measured, None
        return self._measure("4 bits", SURVEYED[self.aim], module, listings), surveyor

    def distill(self, name: str, plan: Plan, seconds: float) -> Trial:
        watch, listings = self._watcher()
        module = mended(self._model, plan, self._calibration, self._training, seconds, self._measured, watch)
        return self._measure(f"{name}, distilled", plan, module, listings, is_distilled=True)

    def _measure(
        self,
        name: str,
        plan: Plan,
        module: CompiledModule,
        listings: Listings,
        is_scored: bool = True,
        is_distilled: bool = False,
    ) -> Trial:
        if not self.trials:
            self.reference = Reference(module, self.held_out)
        likeness, self._latest = self.reference.likeness(module) if self.trials else Likeness(1, 0, 0), module
        seconds = self._seconds(module, _TIMED_ROUNDS if is_scored and self.aim == "latency" and self.trials else 1)
        trial = Trial(name, plan, module.report.bytes, seconds, likeness.agreement, likeness.distance)
        if is_scored:
            score = self._score(module) if self._evaluate else likeness.agreement
            drop = (score if not self.trials or self.trials[0].score is None else self.trials[0].score) - score
            margin = likeness.error if self.trials and not self._evaluate else 0
            trial = dataclasses.replace(trial, score=score, drop=drop, margin=margin, is_distilled=is_distilled)
        if trial.drop is not None and trial.drop <= self.max_drop:
            self.modules[len(self.trials)], self.listings[len(self.trials)] = module, listings
        self.trials = with_margins([*self.trials, trial], self.max_drop) if self._evaluate else [*self.trials, trial]
        return self.trials[-1]

    def latest_costs(self) -> Costs:
        """Where the last trial's time or bytes go."""
        if self.aim == "size":
            return bytes_by_item(self._latest)
        return seconds_by_item(self._latest, self.timed[0], self.trials[-1].seconds)

    def _score(self, module: CompiledModule) -> float:
        assert self._evaluate
        result = self._evaluate(module)
        try:
            score = float(result)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"`evaluate` must return one number, higher being better, not {result!r:.60}.") from None
        if not self.trials and not math.isfinite(score):
            raise ValueError(f"`evaluate` gave {score} for the float model.")
        return score if math.isfinite(score) else -math.inf

    def _seconds(self, module: CompiledModule, rounds: int) -> float:
        """It takes turns with an earlier module, so that a change in the machine's load cancels out."""
        earlier = [at for at in (1, 0) if at in self.modules][:1]

        def run(each: CompiledModule) -> Callable[[], Any]:
            runs = [runner(each, batch, each.device) for batch in self.timed]
            return lambda: [one() for one in runs]

        modules = [module, *(self.modules[at] for at in earlier)]
        own, *others = latencies(list(map(run, modules)), self._timing, rounds=rounds, warm_ups=1)
        return own / others[0] * self.trials[earlier[0]].seconds if earlier else own / len(self.timed)

    def cost(self, trial: Trial) -> float:
        return trial.seconds if self.aim == "latency" else trial.bytes

    @property
    def best(self) -> int:
        """Of those that cost about the least, the nearest to the float model."""
        costs = {at: self.cost(each) for at, each in enumerate(self.trials) if each.fits(self.max_drop)}
        highest = min(costs.values()) * (1 + SMALLEST_GAIN * (self.aim == "latency"))
        return min((at for at, cost in costs.items() if cost <= highest), key=lambda at: self.trials[at].distance)
