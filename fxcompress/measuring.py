"""Time modules, and find the result to compare them by."""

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


def latencies(
    runs: Sequence[Callable[[], Any]],
    seconds: float,
    console: Console | None = None,
    rounds: int = 5,
    warm_ups: int = 2,
) -> list[float]:
    """The median time of each. They take turns, so that a change in the machine's load falls on all alike.

    A CUDA graph is recorded at the second call.
    """
    times: list[list[float]] = [[] for _ in runs]
    for run in [*runs] * warm_ups:
        run()
    for _ in track(range(rounds), "Timing", console=console, auto_refresh=False) if console else range(rounds):
        for run, recorded in zip(runs, times, strict=True):
            end = time.perf_counter() + seconds / rounds / len(runs)
            while True:
                start = time.perf_counter()
                run()
                recorded.append(time.perf_counter() - start)
                if start + recorded[-1] > end:
                    break
    return [statistics.median(recorded) for recorded in times]


def main_result(result: Any, batch: Batch) -> tuple[str, Tensor]:
    """The name and values of the logits, or else a sentence embedding, or else the first floats that are no loss.

    Without floats, it is the first result. They are on the CPU, and without padding.
    """
    flat = Flattened(result)
    named = zip(flat.structure.leaf_names(), flat.leaves, strict=True)

    def rank(pair: tuple[str, Tensor]) -> tuple[bool, ...]:
        name, values = pair
        kinds = name.endswith("logits"), name.endswith("sentence_embedding"), not name.endswith("loss")
        return values.is_floating_point(), *kinds

    name, values = max(named, key=rank)
    arguments = [batch, *batch] if isinstance(batch, tuple | list) else [batch]
    mask = next((each.get("attention_mask") for each in arguments if isinstance(each, Mapping)), None)
    is_padded = isinstance(mask, Tensor) and values.ndim > 2 and values.shape[:2] == mask.shape
    return name, values.cpu()[mask.bool().cpu()] if is_padded and mask is not None else values.cpu()
