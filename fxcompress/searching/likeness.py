"""How far a module's results are from the float model's, on batches that no compile has seen."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.graph.calls import Batch
from fxcompress.measuring import main_result, runner
from fxcompress.module import CompiledModule

MOST_VALUES = 1 << 27
"""Once the float model's results are this many, no more batches are added."""


class Likeness(NamedTuple):
    agreement: float
    """The share of equal predictions for logits, and otherwise the mean cosine."""
    error: float
    """The standard error of that."""
    distance: float
    """It is smooth, and the harm of small changes adds up in it: the KL divergence, or 1 less the cosine."""


def _rows(module: CompiledModule, batch: Batch) -> tuple[Tensor, bool]:
    """A row for each sample, and whether its columns are classes. Single numbers make one row together."""
    name, values = main_result(runner(module, batch, module.device)(), batch)
    if not values.is_floating_point():
        raise ValueError("The model returns no floating-point tensor to compare.")
    if values.ndim < 2 or values.shape[1:].numel() == 1:
        return values.float().reshape(1, -1), False
    has_classes = name.endswith("logits") and values.shape[-1] > 1
    return values.float().flatten(0, -2) if has_classes else values.float().flatten(1), has_classes


class Reference:
    def __init__(self, lossless: CompiledModule, batches: Iterable[Batch]) -> None:
        self._expected: list[tuple[Batch, Tensor]] = []
        for batch in batches:
            rows, self.has_classes = _rows(lossless, batch)
            if rows.isnan().any():
                raise ValueError("The float model's result holds NaN on a calibration batch.")
            self._expected.append((batch, rows))
            if sum(each.numel() for _, each in self._expected) >= MOST_VALUES:
                break
        self.samples = sum(len(each) for _, each in self._expected)

    def likeness(self, module: CompiledModule) -> Likeness:
        misses, distances = [], []
        for batch, expected in self._expected:
            found = _rows(module, batch)[0]
            if self.has_classes:
                misses.append((found.argmax(1) != expected.argmax(1)).double())
                ours, theirs = (each.log_softmax(1).clamp(min=-1e4) for each in (found, expected))
                distances.append(F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1).double())
            else:
                is_same = (found == expected).all(1)
                misses.append(torch.where(is_same, 0, 1 - F.cosine_similarity(found.double(), expected.double())))
                distances.append(misses[-1])
        missed, distance = torch.cat(misses).nan_to_num(2), float(torch.cat(distances).mean().nan_to_num(1e9))
        # With no miss among a few predictions, the next may well be one.
        spread = (missed.sum() + 1).sqrt() if self.has_classes else (missed - missed.mean()).norm()
        return Likeness(1 - float(missed.mean()), float(spread) / self.samples, max(distance, 0))
