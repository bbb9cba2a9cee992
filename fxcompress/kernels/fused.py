"""The parts that a fused graph is made of. Calling one gives its reference.

They are made for a device when a graph first runs there, and are never saved, so they are not registered ops.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcompress.formats.packing import unpack
from fxcompress.formats.quantized import ActivationFormat, WeightFormat, narrow
from fxcompress.kernels.formulas import COPY, Formula


class Part:
    """A node's target. Its keyword argument `live`, from `live_rows`, lets it leave the other rows unwritten."""

    @property
    def __name__(self) -> str:
        return str(type(self).__name__).lower()

    def __call__(self, *operands: Any, **live: Any) -> Tensor:
        raise NotImplementedError

    def room_for_result(self, *operands: Any) -> Tensor:
        raise NotImplementedError


def _room_for(operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Only shapes are compared, which is far quicker than a formula on tensors of symbolic size."""
    rank = max(each.ndim for each in operands)
    axes = zip(*((1,) * (rank - each.ndim) + each.shape for each in operands), strict=True)
    shape = [next((size for size in sizes if not statically_known_true(size == 1)), 1) for sizes in axes]
    return operands[0].new_empty(shape, dtype=dtype)


@dataclass(frozen=True)
class Rows(Part):
    formula: Formula
    dtype: torch.dtype

    def __call__(self, *operands: Tensor, live: Tensor | None = None) -> Tensor:
        return narrow(self.formula(operands), self.dtype).clone(memory_format=torch.contiguous_format)

    def room_for_result(self, *operands: Any) -> Tensor:
        return _room_for(operands, self.dtype)

    def __str__(self) -> str:
        return f"fused.rows[{self.formula}]"


@dataclass(frozen=True)
class Append(Part):
    """A formula's result, put after the earlier tokens of a cache: [batch, heads, tokens, size]."""

    formula: Formula

    def __call__(self, past: Tensor, *operands: Tensor) -> Tensor:
        return torch.cat([past, narrow(self.formula(operands), past.dtype)], 2)

    def room_for_result(self, *operands: Any) -> Tensor:
        return torch.cat([operands[0], _room_for(operands[1:], operands[0].dtype)], 2)

    def __str__(self) -> str:
        return f"fused.append[{self.formula}]"


@dataclass(frozen=True)
class Round(Part):
    """The first half of a linear op: a formula's result, balanced and rounded. Only a `Product` can read it."""

    format: WeightFormat
    activations: ActivationFormat
    dtype: torch.dtype
    formula: Formula = COPY
    has_small_pairs: bool = False

    def __call__(self, weight: Tensor, *operands: Tensor, live: Tensor | None = None) -> Tensor:
        x, balance = self.formula(operands), unpack(weight, self.format).balance
        return self.activations.round(x if balance is None else (x - balance.centre) * balance.gain)

    def room_for_result(self, *operands: Any) -> Tensor:
        return _room_for(operands[1:], torch.float32)

    def __str__(self) -> str:
        return f"fused.round[{self.formula}, {self.activations}]"


@dataclass(frozen=True)
class Product(Part):
    """The second half, then a pointwise formula. Its first operand is the product; others are whole, or one row."""

    format: WeightFormat
    activations: ActivationFormat
    dtype: torch.dtype
    formula: Formula = COPY
    has_small_pairs: bool = False

    def __call__(
        self, rounded: Tensor, weight: Tensor, bias: Tensor | None, *operands: Tensor, live: Tensor | None = None
    ) -> Tensor:
        quantized = unpack(weight, self.format)
        product = F.linear(rounded, quantized.grid_values(), quantized.balance and quantized.balance.shift)
        return narrow(self.formula([product if bias is None else product + bias.float(), *operands]), self.dtype)

    def room_for_result(self, *operands: Any) -> Tensor:
        return operands[0].new_empty((*operands[0].shape[:-1], self.format.rows), dtype=self.dtype)

    def __str__(self) -> str:
        return f"fused.product[{self.format}, {self.formula}]"


@dataclass(frozen=True)
class Attend(Part):
    """Dense attention, with the heads of its result next to each other in memory: [batch, queries, heads, size].

    With `live`, the mask hides every other key. `skips_queries` says that no other query is wanted either.
    """

    scale: float | None
    is_causal: bool
    skips_queries: bool = False

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, live: Tensor | None = None
    ) -> Tensor:
        settings: dict[str, Any] = {"is_causal": self.is_causal, "scale": self.scale}
        out = F.scaled_dot_product_attention(
            query, key, value, mask, enable_gqa=key.shape[1] != query.shape[1], **settings
        )
        return out.transpose(1, 2).contiguous()

    def room_for_result(self, *operands: Any) -> Tensor:
        query, _, value, _ = operands
        return query.new_empty((query.shape[0], query.shape[2], query.shape[1], value.shape[3]))

    def __str__(self) -> str:
        return "fused.attend" + "[causal]" * self.is_causal


def live_rows(mask: Tensor) -> Tensor:
    """From a mask of keys, [batch, 1, 1, tokens], the rows up to each sequence's last true one, and always its first.

    The result holds their number, their number in each sequence, and every row's position with theirs first.
    """
    positions = torch.arange(mask.shape[3], device=mask.device)
    lengths = F.pad(mask[:, 0, 0] * positions, (0, 1)).amax(1, keepdim=True).add_(1).clamp_(max=len(positions))
    order = (positions >= lengths).flatten().argsort(stable=True)
    return torch.cat([lengths.sum(0), lengths[:, 0], order])
