"""Choose which weights of a matrix stay. Every row, or row of blocks, keeps equally many."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.algorithms.budgets import Offer
from fxcompress.algorithms.compensation import SPAN, compensation_for, sweep
from fxcompress.formats.quantized import ceil_div, round_up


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


def offer_of(scores: Tensor, block: tuple[int, int]) -> Offer:
    """Its unit is one block of every row."""
    costs = block_sums(scores, block).sort().values.sum(0).cpu()
    return Offer(len(costs), costs, scores.numel() / len(costs))


def _best(scores: Tensor, counts: int | Tensor) -> Tensor:
    """A mask of the highest along the last axis."""
    counts = torch.as_tensor(counts, device=scores.device)
    most = min(int(counts.max()), scores.shape[-1])
    order = scores.topk(most, sorted=counts.ndim > 0).indices
    is_taken = torch.arange(most, device=scores.device) < counts[..., None]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, order, is_taken.expand_as(order))


def spread(mask: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    return mask.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def best_mask(scores: Tensor, quota: Quota) -> Tensor:
    """For scores that are not negative."""
    sums = block_sums(scores, quota.block)
    count, window = sums.shape[1], quota.window or sums.shape[1]
    windows = F.pad(sums, (0, -count % window), value=-1).unflatten(1, (-1, window))
    return spread(_best(windows, quota.kept).flatten(1)[:, :count], quota.block, scores.shape)


def wanda_scores(weight: Tensor, hessian: Tensor) -> Tensor:
    """Sun and others, 2023: what each weight adds to the squared output, as if the inputs were unrelated."""
    return weight.square() * hessian.diagonal()


def sparse_gpt(weight: Tensor, hessian: Tensor, quota: Quota) -> tuple[Tensor, Tensor]:
    """Frantar and Alistarh, 2023: the later columns make up for what each column loses. The weight and its mask."""
    shares, costs = compensation_for(hessian)
    columns = weight.T.clone(memory_format=torch.contiguous_format)
    is_kept = torch.empty_like(columns, dtype=torch.bool)
    (height, width), span = quota.block, round_up(SPAN, quota.window or quota.block[1])
    left = torch.full([ceil_div(len(weight), height)], quota.kept, device=weight.device)

    def scores(values: Tensor, start: int) -> Tensor:
        return (values.square() * costs[start : start + len(values), None]).T

    def error_of(at: int, errors: Tensor) -> Tensor:
        if quota.window and at % quota.window == 0:
            window = columns[at : at + quota.window].clone()
            window[1:].addmm_(shares[at - len(errors) : at, at + 1 : at + quota.window].T, errors, alpha=-1)
            is_kept[at : at + quota.window] = _best(scores(window, at), quota.kept).T
        elif not quota.window and not len(errors):  # these columns compete with all later ones for what is left
            blocks = _best(block_sums(scores(columns[at:], at), quota.block), left)[:, : span // width]
            is_kept[at : at + span] = spread(blocks, quota.block, columns[at : at + span].T.shape).T
            left.sub_(blocks.sum(1))
        return columns[at].masked_fill(is_kept[at], 0)

    sweep(columns, shares, error_of, span)
    return columns.T, is_kept.T
