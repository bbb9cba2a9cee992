"""What hides pruned weights and units during training, and the scores that choose them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fxcompress.algorithms.budgets import share_of, shared_counts
from fxcompress.algorithms.removal import Ranking
from fxcompress.algorithms.thinning import Quota, best_mask, block_sums, offer_of, spread
from fxcompress.formats.quantized import in_groups
from fxcompress.steps import Prune
from fxcompress.training.rounding import straight_through
from fxcompress.training.schedules import Moment
from fxcompress.training.shards import Shards

_MOMENTUM = 0.9
_FEWEST_KEPT = 0.02
_SCORE_RANGE = 0.02
"""About the size of a weight, so that a learning rate that suits the weights reorders the units too."""


class Mask(nn.Module):
    """Of one matrix."""

    kept: Tensor

    def __init__(self, step: Prune, kept: Tensor) -> None:
        super().__init__()
        self.step = step
        self.register_buffer("kept", kept)

    def forward(self, moment: Moment) -> Tensor | None:
        return self.kept if moment.step >= self.step.start else None


class GradualMask(Mask):
    """`snip_momentum`. Until it has seen a gradient, magnitudes stand in for its scores."""

    scores: Tensor

    def __init__(self, step: Prune, kept: Tensor) -> None:
        super().__init__(step, kept)
        self.register_buffer("scores", torch.zeros(kept.shape))

    def note(self, weight: Tensor, gradient: Tensor) -> None:
        self.scores.mul_(_MOMENTUM).add_((weight.float() * gradient).abs_().nan_to_num_(0, 0))

    def ranked(self, weight: Tensor) -> Tensor:
        """What has gone stays away."""
        return ((self.scores if self.scores.any() else weight.float().abs()) + torch.finfo().tiny) * self.kept


def thinned(step: Prune, scores: Sequence[Tensor], density: float) -> list[Tensor]:
    """One threshold gives each layer its share of `density`."""
    if step.window:
        return _thinned_windows(step, scores, density)
    offers = [offer_of(each, step.unit_shape) for each in scores]
    offers = [each._replace(costs=each.costs[: each.units - share_of(each.units, _FEWEST_KEPT)]) for each in offers]
    counts = shared_counts(offers, density) if step.budget == "global" else [share_of(o.units, density) for o in offers]
    return [best_mask(each, Quota(count, None, step.unit_shape)) for each, count in zip(scores, counts, strict=True)]


def _thinned_windows(step: Prune, scores: Sequence[Tensor], density: float) -> list[Tensor]:
    """The windows that lose least go first."""
    assert step.window
    masks, size = [best_mask(each, Quota(*step.window)) for each in scores], step.window[1]
    losses = [in_groups(each * ~mask, size).sum(2) for each, mask in zip(scores, masks, strict=True)]
    pooled = torch.cat([each.flatten() for each in losses])
    count = round(len(pooled) * (1 - density) / (1 - step.share))
    bar = pooled.kthvalue(count).values if count else -1
    return [mask | spread(loss > bar, (1, size), mask.shape) for mask, loss in zip(masks, losses, strict=True)]


class LearnedMask(nn.Module):
    """`topk`. The scores start as the magnitudes, and learn from the first step on."""

    def __init__(self, step: Prune, quota: Quota, weight: Tensor, shards: Shards | None = None) -> None:
        super().__init__()
        self.step, self._quota, self._shape, self._shards = step, quota, weight.shape, shards
        self.scores = nn.Parameter(block_sums(weight.abs(), quota.block) / (quota.block[0] * quota.block[1]))

    def get_extra_state(self) -> Tensor:
        """A global budget was shared out on weights or data that a resumed run may not have."""
        return torch.tensor(self._quota.kept)

    def set_extra_state(self, state: Tensor) -> None:
        self._quota = self._quota._replace(kept=int(state))

    def _best(self, scores: Tensor) -> Tensor:
        return best_mask(scores - scores.min(), self._quota._replace(block=(1, 1)))

    def forward(self, moment: Moment) -> Tensor:
        scores = self.scores.detach()
        if moment.step < self.step.start:
            kept = torch.ones_like(scores)
        else:
            kept = self._shards.on_whole(self._best, scores) if self._shards else self._best(scores)
        return spread(straight_through(self.scores, kept), self._quota.block, self._shape)


class Gate(nn.Module):
    """Of units that will be cut. Each family keeps `count`."""

    def __init__(self, step: Prune, ranking: Ranking, units: int, count: int) -> None:
        super().__init__()
        steps, families = ranking.units.shape
        ranks = torch.full([units], float(steps))
        ranks[ranking.units] = torch.arange(float(steps))[:, None]
        self.step, self._count = step, count
        scores = (ranks * (_SCORE_RANGE * families / units)).view(families, -1)
        self.scores: Tensor = nn.Parameter(scores) if step.method == "topk" else nn.Buffer(scores)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self._count)

    def set_extra_state(self, state: Tensor) -> None:
        self._count = int(state)

    def kept(self, moment: Moment) -> Tensor:
        if moment.step < self.step.start:
            return torch.ones_like(self.scores, dtype=torch.bool).flatten()
        # A stable order breaks ties alike on every device.
        best = self.scores.detach().argsort(dim=1, stable=True)[:, -self._count :]
        return torch.zeros_like(self.scores, dtype=torch.bool).scatter_(1, best, True).flatten()

    def forward(self, moment: Moment) -> Tensor:
        return straight_through(self.scores.flatten(), self.kept(moment))
