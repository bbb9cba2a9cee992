"""Time modules, and compare their results."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from fxcompress.graph.calls import Batch, split_batch
from fxcompress.graph.structure import Flattened

_ROUNDS = 5


def runner(module: Callable[..., Any], batch: Batch) -> Callable[[], Any]:
    args, kwargs = split_batch(batch)
    return torch.no_grad()(lambda: module(*args, **kwargs))


def latencies(runs: Sequence[Callable[[], Any]], seconds: float, console: Console) -> list[float]:
    """The median time of each. They take turns, so that a change in the machine's load falls on all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for run in runs:
        run()
    for _ in track(range(_ROUNDS), "Timing", console=console, auto_refresh=False):
        for run, recorded in zip(runs, times, strict=True):
            end = time.perf_counter() + seconds / _ROUNDS / len(runs)
            while True:
                start = time.perf_counter()
                run()
                recorded.append(time.perf_counter() - start)
                if start + recorded[-1] > end:
                    break
    return [statistics.median(recorded) for recorded in times]


def agreement(original: Any, compressed: Any, batch: Batch) -> str:
    """How close the first results are, leaving out padding."""
    flat = Flattened(original)
    name, expected, found = flat.structure.leaf_names()[0], flat.leaves[0], Flattened(compressed).leaves[0]
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if isinstance(mask, Tensor) and expected.ndim > 2 and expected.shape[:2] == mask.shape:
        expected, found = expected[mask.bool()], found[mask.bool()]
    error = (found.double() - expected.double()).norm() / expected.double().norm()
    closeness = f"{name or 'the result'} within {error:.1%}"
    if not name.endswith("logits"):
        return closeness
    same = expected.argmax(-1) == found.argmax(-1)
    return f"{int(same.sum())} of {same.numel()} predictions the same, {closeness}"
