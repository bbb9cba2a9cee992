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
from fxcompress.graph.structure import Flattened, rebuild

_ROUNDS = 5


def runner(module: Callable[..., Any], batch: Batch, device: torch.device) -> Callable[[], Any]:
    flat = Flattened(split_batch(batch))
    args, kwargs = rebuild(flat.structure, (tensor.to(device) for tensor in flat.leaves), device=device)

    @torch.no_grad()
    def run() -> Any:
        result = module(*args, **kwargs)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return result

    return run


def latencies(runs: Sequence[Callable[[], Any]], seconds: float, console: Console) -> list[float]:
    """The median time of each. They take turns, so that a change in the machine's load falls on all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for run in [*runs, *runs]:  # a CUDA graph is recorded at the second call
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
    expected, found = expected.cpu(), found.cpu()
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if isinstance(mask, Tensor) and expected.ndim > 2 and expected.shape[:2] == mask.shape:
        expected, found = expected[mask.bool().cpu()], found[mask.bool().cpu()]
    error = (found.double() - expected.double()).norm() / expected.double().norm()
    closeness = f"{name or 'the result'} within {error:.1%}"
    if not name.endswith("logits"):
        return closeness
    same = expected.argmax(-1) == found.argmax(-1)
    return f"{int(same.sum())} of {same.numel()} predictions the same, {closeness}"
