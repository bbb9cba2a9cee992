"""Gains that move the size of a channel from a layer's input into its weight, or back."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Scaling = Literal["auto", "awq", "smoothquant", "none"]


class Strength(NamedTuple):
    """A gain is the weight's size over the input's, each to a power. Sizes are norms of this order."""

    order: float
    of_inputs: float
    of_weights: float


PLAIN = Strength(2, 0, 0)

STRENGTHS: dict[Scaling, list[Strength]] = {
    "auto": [Strength(2, *powers) for powers in ((0.25, 0.25), (0.25, 0.5), (0.5, 0.5), (0, 0.5))],
    # Lin and others, 2023: by each input's mean magnitude, with and without the weights'.
    "awq": [Strength(1, inputs, weights) for inputs in (0.125, 0.25, 0.5, 0.75) for weights in (0, 0.5)],
    # Xiao and others, 2022: by the largest magnitudes.
    "smoothquant": [Strength(torch.inf, share, 1 - share) for share in (0.35, 0.5, 0.65, 0.8)],
    "none": [],
}


def without_giants(inputs: Tensor) -> Tensor:
    """A few tokens, such as a sequence's first, are hundreds of times longer than the rest. They must not set a fit."""
    lengths = inputs.norm(dim=1, keepdim=True)
    return inputs * (2 * lengths.median() / lengths).clamp(max=1).nan_to_num(1)


def _relative_sizes(values: Tensor, order: float, ties: Tensor | None) -> Tensor:
    """Each column's against a typical column's. Quiet ones count as less quiet: other inputs may wake them."""
    sizes = torch.linalg.vector_norm(values, order, dim=0)
    if ties is not None:
        sizes = sizes.new_zeros(int(ties.max()) + 1).scatter_reduce(0, ties, sizes, "mean", include_self=False)[ties]
    return (sizes / sizes.median()).nan_to_num(1, posinf=1).clamp(0.25, 1e4)


def gain_for(weight: Tensor, inputs: Tensor, strength: Strength, ties: Tensor | None = None) -> Tensor:
    """Columns with the same number in `ties` get the same gain."""
    of_weights, of_inputs = (_relative_sizes(each, strength.order, ties) for each in (weight, inputs))
    return of_weights**strength.of_weights / of_inputs**strength.of_inputs
