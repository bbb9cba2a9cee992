"""`search()`: check the arguments, and run the strategy under a progress bar."""

import contextlib
import itertools
import math
import random
import sys
import warnings
from collections.abc import Iterable, Mapping

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from torch import Tensor, nn

from fxcompress.compiler import plan_for
from fxcompress.errors import SearchWarning
from fxcompress.graph.calls import Batch
from fxcompress.plan import Plan
from fxcompress.searching.bench import Bench, Evaluate
from fxcompress.searching.dials import Aim
from fxcompress.searching.found import Found
from fxcompress.searching.strategy import Search

MOST_BATCHES = 4096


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
        run = Search(model, bench, seconds, bar)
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
