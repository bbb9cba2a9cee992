"""Fold a batch norm into the convolution before it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.constants import Constant, Constants
from fxcompress.graph.layers import call_like
from fxcompress.graph.nodes import fake, operands
from fxcompress.graph.patterns import OpCall, any_of, call, constant, var
from fxcompress.graph.rewrite import Rule, Skip, rule
from fxcompress.passes.ledger import Ledger
from fxcompress.passes.quantization.convolutions import CONVOLUTIONS, window_of

aten = torch.ops.aten

_SMALLEST_FACTOR = 1e-3
"""A row with less, against the largest, could not be worked out again from its folded values."""

_CONVOLUTION = any_of(call(op, var(), constant("weight"), constant("bias") | None, ...) for op in CONVOLUTIONS)
_STATISTICS = constant("gain") | None, constant("shift") | None, constant("mean"), constant("variance")


def _unfolded(constants: Constants, key: str, factors: Tensor, is_lost: Tensor, lost: Tensor) -> Tensor:
    weight = (constants.value(key).detach() / factors).to(lost.dtype)
    weight[is_lost] = lost
    return weight


def norm_factors(gain: Tensor | None, variance: Tensor, epsilon: float) -> Tensor:
    """In float64."""
    return (1 if gain is None else gain.double()) / (variance.double() + epsilon).sqrt()


def by_row(factors: Tensor, weight: Tensor) -> Tensor:
    return factors.to(torch.promote_types(weight.dtype, torch.float32)).view(-1, *[1] * (weight.ndim - 1))


class Norm(NamedTuple):
    gain: Constant | None
    shift: Constant | None
    mean: Constant
    variance: Constant
    epsilon: float


def norm_rule(
    is_selected: Callable[[str], bool], replace: Callable[[Node, Constant, Constant | None, Norm], OpCall | Skip]
) -> Rule:
    """`replace` gets each convolution that can take in the norm after it, with its weight and bias."""

    @rule(call(aten.batch_norm, _CONVOLUTION.named("inner"), *_STATISTICS, False, var(), var("epsilon"), ...))
    def fold_batch_norm(
        inner: Node,
        weight: Constant,
        bias: Any,
        gain: Any,
        shift: Any,
        mean: Constant,
        variance: Constant,
        epsilon: float,
    ) -> OpCall | Skip:
        is_own = operands(inner)[1].op == "get_attr" and len(weight.node.users) == 1
        if not (window_of(inner) and is_own and is_selected(weight.view.key) and fake(inner).ndim == len(weight.shape)):
            return Skip("it is not a selected convolution with a weight of its own")
        return replace(inner, weight, bias, Norm(gain, shift, mean, variance, epsilon))

    return fold_batch_norm


def batch_norm_rule(ledger: Ledger, is_selected: Callable[[str], bool]) -> Rule:
    """It gives every graph of the model the same folded weights."""
    constants, folded = ledger.constants, dict[object, tuple[str, Tensor]]()

    def fold(weight: Constant, bias: Constant | None, norm: Norm) -> tuple[str, Tensor]:
        added, shift, mean = (torch.tensor(0) if each is None else each.value.double() for each in (bias, *norm[1:3]))
        factors = norm_factors(norm.gain.value if norm.gain else None, norm.variance.value, norm.epsilon)
        rows, is_lost = by_row(factors, weight.value), factors.abs() <= _SMALLEST_FACTOR * factors.abs().median()
        key = ledger.substitute(weight.view.key, (weight.value * rows).to(weight.dtype), "batch norm folded")
        ledger.restorers.setdefault(
            weight.view.key, functools.partial(_unfolded, constants, key, rows, is_lost, weight.value[is_lost])
        )
        return key, ((added - mean) * factors + shift).to(weight.dtype)

    def replace(inner: Node, weight: Constant, bias: Constant | None, norm: Norm) -> OpCall:
        identity = *(each and each.view for each in (weight, bias, *norm[:4])), norm.epsilon
        if identity not in folded:
            folded[identity] = fold(weight, bias, norm)
        return call_like(inner, weight=constants.tensors[folded[identity][0]], bias=folded[identity][1])

    return norm_rule(is_selected, replace)
