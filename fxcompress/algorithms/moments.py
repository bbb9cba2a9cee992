"""The mean and covariance of a layer's inputs, in memory that does not grow with the data."""

import torch
from torch import Tensor

_BUFFERED_ROWS = 512
"""Fewer rows than this would spend more time passing over the matrix than multiplying."""

DAMP = [0.01, 0.1, 0.1]


class Moments:
    """For each group of a convolution. A linear layer has one."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: list[Tensor] = []
        self._sums: tuple[Tensor, Tensor, Tensor] | None = None

    def add(self, rows: Tensor) -> None:
        """[groups, rows, columns]."""
        self._waiting.append(rows.to(torch.float32, copy=True))
        self.count += rows.shape[1]
        if sum(each.shape[1] for each in self._waiting) >= _BUFFERED_ROWS:
            self._flush()

    def _flush(self) -> tuple[Tensor, Tensor, Tensor]:
        if self._waiting:
            rows, self._waiting = torch.cat(self._waiting, dim=1), []
            if self._sums is None:
                # Sums are taken around a first guess of the mean, so that float32 does not lose the spread in it.
                guess, (groups, _, columns) = rows.mean(1, keepdim=True), rows.shape
                self._sums = guess, torch.zeros_like(guess), rows.new_zeros(groups, columns, columns)
            guess, total, products = self._sums
            rows -= guess
            total += rows.sum(1, keepdim=True)
            products.baddbmm_(rows.mT, rows)
        assert self._sums is not None
        return self._sums

    @property
    def is_finite(self) -> bool:
        return bool(self._flush()[2].diagonal(dim1=1, dim2=2).isfinite().all())

    def mean(self, group: int) -> Tensor:
        guess, total, _ = self._flush()
        return (guess + total / self.count)[group, 0]

    def second(self, group: int, centred: bool) -> Tensor:
        _, total, products = self._flush()
        offset, mean = total[group, 0] / self.count, self.mean(group)
        moments = (products[group] / self.count).addr_(offset, offset, alpha=-1)
        return moments if centred else moments.addr_(mean, mean)

    def hessian(self, group: int, centred: bool) -> Tensor:
        """The second moments, as if each input had a little noise of its own. The fewer the rows, the more noise."""
        moments = self.second(group, centred)
        power = moments.diagonal().clamp_(min=0)
        typical = power[power > 0].median().nan_to_num(1)
        power += (DAMP[0] + DAMP[1] * len(power) / self.count) * (power + DAMP[2] * typical)
        return moments
