"""Fold a batch norm into the convolution before it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.constants import Constant, Constants
from fxcompress.graph.nodes import arguments, fake, operands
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


def batch_norm_rule(ledger: Ledger, is_selected: Callable[[str], bool]) -> Rule:
    """It gives every graph of the model the same folded weights."""
    constants, folded = ledger.constants, dict[object, tuple[str, Tensor]]()

    def fold(weight: Constant, vectors: list[Constant | None], epsilon: float) -> tuple[str, Tensor]:
        bias, gain, shift, mean, variance = (
            torch.tensor(usual) if each is None else each.value.double()
            for each, usual in zip(vectors, (0, 1, 0, 0, 1), strict=True)
        )
        factors = gain / (variance + epsilon).sqrt()
        by_row, is_lost = (
            factors.to(torch.promote_types(weight.dtype, torch.float32)).view(-1, *[1] * (len(weight.shape) - 1)),
            factors.abs() <= _SMALLEST_FACTOR * factors.abs().median(),
        )
        key = ledger.substitute(weight.view.key, (weight.value * by_row).to(weight.dtype), "batch norm folded")
        ledger.restorers.setdefault(
            weight.view.key, functools.partial(_unfolded, constants, key, by_row, is_lost, weight.value[is_lost])
        )
        return key, ((bias - mean) * factors + shift).to(weight.dtype)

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
        vectors = [bias, gain, shift, mean, variance]
        identity = weight.view, *(each and each.view for each in vectors), epsilon
        if identity not in folded:
            folded[identity] = fold(weight, vectors, epsilon)
        settings = arguments(inner) | {"weight": constants.tensors[folded[identity][0]], "bias": folded[identity][1]}
        names = (each.name for each in inner.target._schema.arguments)  # type: ignore[union-attr]
        return call(inner.target, *(settings[name] for name in names))

    return fold_batch_norm
