"""Count optimizer steps without the training loop's help, so that a trainer needs no callback."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fxcompress.training.schedules import Moment

_waiting: "weakref.WeakKeyDictionary[Scheduled, None]" = weakref.WeakKeyDictionary()
"""In order, because ranks must meet in the same one."""


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # On overflow a gradient scaler skips the call, unless the optimizer is fused and is told instead.
    if not _waiting or getattr(optimizer, "found_inf", None):
        return
    updated = {id(each) for group in optimizer.param_groups for each in group["params"]}
    for module in [each for each in _waiting if not updated.isdisjoint(map(id, each.parameters()))]:
        module.advance()


@functools.cache
def _listen() -> None:
    register_optimizer_step_post_hook(_after_step)


class Scheduled(nn.Module):
    """After a call with gradients, the next step of an optimizer that holds any of its parameters advances it."""

    step_count = 0

    def moment(self) -> Moment:
        """For a call that is about to run."""
        if torch.is_grad_enabled():
            _listen()
            _waiting[self] = None
        return Moment(self.step_count, self.training)

    def advance(self) -> None:
        """Count one update of the weights. A `torch.optim.Optimizer` does this by itself."""
        _waiting.pop(self, None)
        self.step_count += 1

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.step_count)

    def set_extra_state(self, state: Tensor) -> None:
        self.step_count = int(state)
