"""Minimize a loss until a budget of steps or seconds is spent."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from rich.progress import Progress
from torch import Tensor, nn

_WARM_UP = 0.05
_WEIGHT_DECAY = 0.01
_LARGEST_GRADIENT = 1.0


class Budget(NamedTuple):
    steps: int | None
    seconds: float | None

    def shared_by(self, parts: int) -> "Budget":
        return Budget(self.steps and max(1, self.steps // parts), self.seconds and self.seconds / parts)

    def shares(self) -> Iterator[float]:
        """Before each step, how much of it is spent."""
        start, step = time.monotonic(), 0
        while True:
            of_steps = (step + 0.5) / self.steps if self.steps else 0
            if (spent := max(of_steps, (time.monotonic() - start) / self.seconds if self.seconds else 0)) >= 1:
                return
            yield spent
            step += 1


class Descent(NamedTuple):
    rate: float
    progress: Progress

    def run(self, parameters: Iterable[nn.Parameter], loss: Callable[[], Tensor], budget: Budget, title: str) -> None:
        """AdamW, with a rate that rises at first, and then falls to zero along with the budget."""
        learned = [each for each in parameters if each.requires_grad]
        if not learned:
            return
        groups = [
            {"params": [each for each in learned if (each.ndim > 1) == decays], "weight_decay": _WEIGHT_DECAY * decays}
            for decays in (True, False)
        ]
        optimizer, task = (
            torch.optim.AdamW(groups, self.rate, fused=True),
            self.progress.add_task(title, total=1, loss=0),
        )
        for spent in budget.shares():
            for group in optimizer.param_groups:
                group["lr"] = self.rate * min(spent / _WARM_UP, (1 - spent) / (1 - _WARM_UP))
            value = loss()
            if not value.isfinite():
                raise FloatingPointError(
                    f"{title}: the loss is {float(value.detach())}. Try a lower `learning_rate`, or float32."
                )
            value.backward()
            nn.utils.clip_grad_norm_(learned, _LARGEST_GRADIENT)
            optimizer.step()
            optimizer.zero_grad()
            self.progress.update(task, completed=spent, loss=float(value.detach()))
        self.progress.update(task, completed=1)
