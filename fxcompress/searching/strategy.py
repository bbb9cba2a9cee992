"""`search()`: measure each technique once, order their combinations, and bisect that order."""

import contextlib
import itertools
import math
import random
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from torch import Tensor, nn

from fxcompress.compiler import plan_for
from fxcompress.errors import CaptureError, PlanError, SearchWarning
from fxcompress.graph.calls import Batch
from fxcompress.plan import Plan
from fxcompress.searching.bench import Bench, Evaluate, largest_tensor
from fxcompress.searching.found import Found
from fxcompress.searching.knobs import Aim, Effect, Knob, knobs_for, ladder, name_of, plan_of
from fxcompress.searching.trials import Trial
from fxcompress.steps import Quantize

MOST_BATCHES = 4096

_PROBING_SHARE = 0.45
_MENDABLE = 4
"""Distillation is trusted to take the distance from the float model down by this factor."""


class _OutOfTime(Exception):
    pass


class _Search:
    def __init__(self, model: nn.Module, bench: Bench, seconds: float, bar: Progress) -> None:
        self._model, self._bench, self._seconds, self._bar = model, bench, seconds, bar
        self._start, self._task = time.monotonic(), bar.add_task("", total=seconds)
        self.notes: list[str] = []

    @property
    def _left(self) -> float:
        return self._seconds - (time.monotonic() - self._start)

    def _show(self, doing: str) -> None:
        self._bar.update(self._task, description=escape(doing), completed=self._seconds - self._left)

    def _try(self, name: str, plan: Plan, is_scored: bool = True) -> Trial | None:
        for known in self._bench.trials:
            if known.plan == plan and (known.drop is not None or not is_scored):
                return known
        if self._left < self._bench.longest:
            raise _OutOfTime
        self._show(name)
        try:
            return self._bench.compile(name, plan, is_scored)
        except (PlanError, CaptureError) as error:
            self.notes.append(f"{name} does not apply: {error}")
            return None

    def _fits(self, trial: Trial | None) -> bool:
        return trial is not None and trial.fits(self._bench.max_drop)

    def run(self) -> None:
        self._show("float")
        self._bench.compile("float", Plan())
        try:
            base = self._try(name_of({}), plan_of({}))
            if base and self._fits(base):
                self._bisect(base, dict(self._effects(base)))
            elif base:
                self._try("8 bits, float activations", Plan(Quantize(activations="float")))
            self._distill()
        except _OutOfTime:
            self.notes.append("The time ran out before the search was complete.")

    def _effects(self, base: Trial) -> Iterator[tuple[Knob, Effect]]:
        bench = self._bench
        tokens = max(
            each.shape[1] if each.ndim == 2 + each.is_floating_point() else 0
            for each in map(largest_tensor, bench.timed)
        )
        for at, knob in enumerate(knobs_for(self._model, bench.aim, tokens)):
            if at and self._left < (1 - _PROBING_SHARE) * self._seconds:
                self.notes.append(f"There was no time to measure the {knob.name}.")
                continue
            setting = {knob.name: knob.probe}
            if trial := self._try(name_of(setting), plan_of(setting), is_scored=False):
                # Two measures of much the same model may come out in the wrong order.
                harm = max(trial.distance - base.distance, trial.distance / 10)
                yield knob, Effect(harm, bench.cost(trial) / bench.cost(base))

    def _bisect(self, base: Trial, effects: Mapping[Knob, Effect]) -> None:
        """Each score changes the margins of all, so the bounds are found anew."""
        points = [(name_of(setting), plan_of(setting, base.bytes * cost)) for setting, cost in ladder(effects)]
        tried = {0}
        while True:
            fitting = [each.plan for each in self._bench.trials if self._fits(each)]
            within = max((at for at in tried if points[at][1] in fitting), default=0)
            beyond = min((at for at in tried if at > within), default=len(points))
            if beyond - within <= 1:
                return
            # Far down the ladder nearly every plan fails, so the first tries stay near the top.
            tried.add(at := within + max((beyond - within) // (3 if beyond == len(points) else 2), 1))
            self._try(*points[at])

    def _distill(self) -> None:
        """The cheapest plan that narrowly failed."""
        bench = self._bench
        best = bench.trials[bench.best]
        failed = [
            each
            for each in bench.trials
            if each.drop is not None
            and bench.cost(each) < 0.95 * bench.cost(best)
            and not any(isinstance(step, Quantize) and step.one_shot_settings for step in each.plan.steps)
        ]
        if not failed:
            return
        reach = max(_MENDABLE * best.distance, min(each.distance for each in failed))
        target = min((each for each in failed if each.distance <= reach), key=bench.cost)
        if (seconds := self._left - 2 * bench.longest) < bench.longest:
            self.notes.append("There was no time left for distillation.")
        elif not any(each.requires_grad for each in self._model.parameters()):
            self.notes.append("There was no distillation, because the model's parameters are frozen.")
        else:
            self._show(f"distilling {target.name}")
            try:
                bench.distill(target, seconds)
            except (PlanError, CaptureError, FloatingPointError) as error:
                self.notes.append(f"Distillation failed: {error}")


def _batches(calibration: Iterable[Batch], seed: int) -> list[Batch]:
    if isinstance(calibration, Tensor | Mapping):
        raise TypeError("`calibration` is an iterable of batches, not one batch.")
    batches = list(itertools.islice(calibration, MOST_BATCHES))
    if len(batches) < 2:
        raise ValueError(
            f"A search needs two calibration batches or more, so that one can be held out. It got {len(batches)}."
        )
    random.Random(seed).shuffle(batches)
    return batches


def search(
    model: nn.Module,
    *,
    calibration: Iterable[Batch],
    evaluate: Evaluate | None = None,
    max_drop: float = 0.01,
    aim: Aim = "latency",
    seconds: float = 900,
    seed: int = 0,
    progress: bool = True,
) -> Found:
    """Find the fastest or smallest compile that loses at most `max_drop`. The model itself is not changed.

    Args:
        calibration: Batches like those in use. A quarter are held out, for timing and for agreement.
        evaluate: Takes a module, and returns a score where higher is better. By default the agreement with the float
            model: the share of equal predictions for logits, and otherwise the mean cosine.
        max_drop: In the units of the score.
        aim: "latency" on the model's device with torch's present threads, or "size".
        seconds: No step starts that is expected to end after this time. Ctrl-C also ends the search, with a result.
        seed: For the order of the batches, and for distillation.
        progress: Show a progress bar on standard error.
    """
    plan_for(model, Plan())
    if aim not in ("latency", "size"):
        raise ValueError(f"`aim` is 'latency' or 'size', not {aim!r}.")
    if not 0 <= max_drop < math.inf or not 0 < seconds < math.inf:
        raise ValueError(
            f"`max_drop` must be 0 or more and `seconds` above 0, both finite, not {max_drop} and {seconds}."
        )
    if evaluate is not None and not callable(evaluate):
        raise TypeError(f"`evaluate` is a function of a module, not a {type(evaluate).__name__}.")
    bench = Bench(model, _batches(calibration, seed), evaluate, max_drop, aim, seconds)
    columns = TimeElapsedColumn(), BarColumn(), TextColumn("{task.description}")
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(
            Progress(
                *columns, console=Console(file=sys.stderr), disable=not progress, transient=True, refresh_per_second=1
            )
        )
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(seed)
        run = _Search(model, bench, seconds, bar)
        try:
            run.run()
        except KeyboardInterrupt:
            if not bench.trials:
                raise
            run.notes.append("The search was interrupted.")
    found = Found.of(bench, run.notes, "score" if evaluate else "agreement")
    if not found.plan.steps:
        warnings.warn(" ".join(found.notes), SearchWarning, stacklevel=2)
    return found
