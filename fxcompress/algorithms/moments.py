"""The mean and covariance of a layer's inputs, in memory that does not grow with the data."""

from typing import NamedTuple

import torch
from torch import Tensor

_BUFFERED_ROWS = 512
"""Fewer rows than this would spend more time passing over the matrix than multiplying."""

_BAND = 384
"""The matrix is symmetric, so only its lower bands of this many rows are summed."""

_LONGEST = 2
"""A row counts as if it were at most this many times as long as the median."""

_NOISE, _NOISE_OF_FEW_ROWS, _FLOOR = 0.01, 0.1, 0.1
"""Shares of an input's power: always; with as many rows as columns; and of the median power, for quiet inputs."""


def _row_weights(rows: Tensor) -> Tensor:
    """A few tokens, such as a sequence's first, are hundreds of times longer than the rest. They must not set a fit."""
    powers = rows.square().sum(-1, keepdim=True)
    median = powers.masked_fill(powers == 0, torch.nan).nanmedian(-2, keepdim=True).values
    return (_LONGEST**2 * median / powers).clamp(max=1).nan_to_num(1)


class _Sums(NamedTuple):
    """Taken around a first guess of the mean, so that float32 does not lose the spread in it."""

    guess: Tensor
    weight: Tensor
    rows: Tensor
    products: Tensor


class Moments:
    """For each group of a convolution. A linear layer has one."""

    def __init__(self) -> None:
        self.count = 0
        self._waiting: list[Tensor] = []
        self._sums: _Sums | None = None

    def add(self, rows: Tensor) -> None:
        """[groups, rows, columns]."""
        self._waiting.append(rows.to(torch.float32, copy=True))
        self.count += rows.shape[1]
        if sum(each.shape[1] for each in self._waiting) >= _BUFFERED_ROWS:
            self._flush()

    def _flush(self) -> _Sums:
        if self._waiting:
            rows, self._waiting = torch.cat(self._waiting, dim=1), []
            weights, (groups, _, columns) = _row_weights(rows), rows.shape
            if self._sums is None:
                shapes = (groups, 1, 1), (groups, 1, columns), (groups, columns, columns)
                self._sums = _Sums(rows.mean(1, keepdim=True), *map(rows.new_zeros, shapes))
            weighted = rows.sub_(self._sums.guess) * weights
            self._sums.weight.add_(weights.sum(1, keepdim=True))
            self._sums.rows.add_(weighted.sum(1, keepdim=True))
            for start in range(0, columns, _BAND):
                band, before = slice(start, start + _BAND), slice(start + _BAND)
                self._sums.products[:, band, before].baddbmm_(weighted[..., band].mT, rows[..., before])
        assert self._sums is not None
        return self._sums

    @property
    def is_finite(self) -> bool:
        return bool(self._flush().products.diagonal(dim1=1, dim2=2).isfinite().all())

    def mean(self, group: int) -> Tensor:
        guess, weight, rows, _ = self._flush()
        return (guess + rows / weight)[group, 0]

    def second(self, group: int, centred: bool) -> Tensor:
        _, weight, rows, products = (each[group] for each in self._flush())
        offset, mean, lower = (rows / weight)[0], self.mean(group), products.tril().div_(weight)
        moments = lower.tril(-1).T.add(lower).addr_(offset, offset, alpha=-1)
        return moments if centred else moments.addr_(mean, mean)

    def hessian(self, group: int, centred: bool) -> Tensor:
        """The second moments, as if each input had a little noise of its own. The fewer the rows, the more noise."""
        moments = self.second(group, centred)
        power = moments.diagonal().clamp_(min=0)
        typical = power[power > 0].median().nan_to_num(1)
        power += (_NOISE + _NOISE_OF_FEW_ROWS * len(power) / self.count) * (power + _FLOOR * typical)
        return moments
