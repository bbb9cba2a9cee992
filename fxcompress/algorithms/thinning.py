"""Choose which weights of a matrix stay. Every row, or row of blocks, keeps equally many."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.formats.quantized import ceil_div, round_up

_SPAN = 128
"""Columns that SparseGPT settles before it passes their errors on to the rest."""


class Quota(NamedTuple):
    """Of each `window` blocks in a row, `kept` stay. None is the whole row."""

    kept: int
    window: int | None = None
    block: tuple[int, int] = (1, 1)


def block_sums(scores: Tensor, block: tuple[int, int]) -> Tensor:
    height, width = block
    if block == (1, 1):
        return scores
    padded = F.pad(scores, (0, -scores.shape[1] % width, 0, -len(scores) % height))
    return padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).sum((1, 3))


def _best(scores: Tensor, counts: int | Tensor) -> Tensor:
    """A mask of the highest along the last axis."""
    counts = torch.as_tensor(counts, device=scores.device)
    most = min(int(counts.max()), scores.shape[-1])
    order = scores.topk(most, sorted=counts.ndim > 0).indices
    is_taken = torch.arange(most, device=scores.device) < counts[..., None]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, order, is_taken.expand_as(order))


def _spread(mask: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    return mask.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def best_mask(scores: Tensor, quota: Quota) -> Tensor:
    """For scores that are not negative."""
    sums = block_sums(scores, quota.block)
    count, window = sums.shape[1], quota.window or sums.shape[1]
    windows = F.pad(sums, (0, -count % window), value=-1).unflatten(1, (-1, window))
    return _spread(_best(windows, quota.kept).flatten(1)[:, :count], quota.block, scores.shape)


def wanda_scores(weight: Tensor, hessian: Tensor) -> Tensor:
    """Sun and others, 2023: what each weight adds to the squared output, as if the inputs were unrelated."""
    return weight.square() * hessian.diagonal()


def sparse_gpt(weight: Tensor, hessian: Tensor, quota: Quota) -> tuple[Tensor, Tensor]:
    """Frantar and Alistarh, 2023: the later columns make up for what each column loses. The weight and its mask."""
    spread = hessian.diagonal().sqrt()
    # The upper Cholesky factor of the inverse is the inverse of the factor that starts from the last column.
    reversed_factor = torch.linalg.cholesky((hessian / spread / spread[:, None]).flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(spread), device=spread.device)
    factor = torch.linalg.solve_triangular(reversed_factor, identity, upper=True).contiguous()
    columns, pivots = (weight * spread).T.contiguous(), factor.diagonal()
    is_kept = torch.empty_like(columns, dtype=torch.bool)
    (height, width), span = quota.block, round_up(_SPAN, quota.window or quota.block[1])
    left = torch.full([ceil_div(len(weight), height)], quota.kept, device=weight.device)

    def scores(start: int, stop: int | None) -> Tensor:
        return (columns[start:stop] / pivots[start:stop, None]).square_().T

    for start in range(0, len(columns), span):
        stop = min(start + span, len(columns))
        if quota.window is None:  # these columns compete with all later ones for what is left of the quota
            blocks = _best(block_sums(scores(start, None), quota.block), left)[:, : span // width]
            is_kept[start:stop], left = (
                _spread(blocks, quota.block, columns[start:stop].T.shape).T,
                left - blocks.sum(1),
            )
        errors = torch.empty_like(columns[start:stop])
        for at in range(start, stop):
            if quota.window and at % quota.window == 0:
                is_kept[at : at + quota.window] = _best(scores(at, at + quota.window), quota.kept).T
            errors[at - start] = columns[at].masked_fill(is_kept[at], 0) / pivots[at]
            columns[at:stop].addr_(factor[at, at:stop], errors[at - start], alpha=-1)
        columns[stop:].addmm_(factor[start:stop, stop:].T, errors, alpha=-1)
    return columns.masked_fill_(~is_kept, 0).T / spread, is_kept.T
