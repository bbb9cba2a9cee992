"""Build the call of the attention op that stands for a site."""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxcompress import kernels
from fxcompress.graph.nodes import fake, op_of
from fxcompress.graph.patterns import OpCall, call
from fxcompress.graph.prediction import Size, fake_of, is_one, same_size
from fxcompress.graph.views import RESHAPES
from fxcompress.kernels.attention_call import LARGEST_HEAD
from fxcompress.kernels.checks import FLOAT_TYPES
from fxcompress.passes.attention.ramps import Limit
from fxcompress.passes.attention.roles import Standing, tightest
from fxcompress.passes.attention.sites import Site, Unsupported
from fxcompress.passes.attention.terms import Part, full_shape, reshaped, with_leading

aten = torch.ops.aten


def _folded_heads(query: Node, lines: Size) -> Size:
    """How many heads share the first axis with the batch, from the view that put them there."""
    size, node = fake(query).shape[-1], query
    while op_of(node) not in (None, aten.linear) and node.all_input_nodes:
        shape = getattr(fake(source := node.all_input_nodes[0]), "shape", ())
        if op_of(node) in RESHAPES and shape and (len(shape) == 4 or not same_size(shape[-1], size)):
            heads = shape[1] if same_size(shape[-1], size) else shape[-1] // size
            return heads if not same_size(heads, 0) and same_size(lines // heads * heads, lines) else 1
        node = source
    return 1


def _joined(parts: list[Part]) -> Part | None:
    flags = [part for part in parts if fake_of(part).dtype == torch.bool]
    addends = [part for part in parts if fake_of(part).dtype != torch.bool]
    keeps, added = (
        functools.reduce(functools.partial(call, op), each) if each else None
        for op, each in ((aten.logical_and, flags), (aten.add, addends))
    )
    return call(aten.where, keeps, added, -math.inf) if flags and addends else keeps or added


class Lowering(NamedTuple):
    """A site in the op's four axes."""

    root: Node
    tensors: tuple[Any, ...]
    """Query, key, value, padding and bias."""
    settings: tuple[Any, ...]
    """Offset, before, after and scale."""

    @property
    def heads(self) -> Size:
        return fake_of(self.tensors[0]).shape[1]

    def masks(self, is_causal: bool) -> tuple[str, ...]:
        (padding, bias), (_, before, after, _) = self.tensors[3:], self.settings
        is_window = before is not None or (after is not None and not is_causal)
        found = {"causal": is_causal, "window": is_window, "padding": padding is not None, "bias": bias is not None}
        return tuple(name for name, is_found in found.items() if is_found)

    def replacement(self, layout: str) -> OpCall:
        out = call(operator.getitem, call(kernels.sparse_attention, *self.tensors, layout, *self.settings), 0)
        return _cast(reshaped(out, fake(self.root).shape), fake(self.root).dtype)  # type: ignore[return-value]


def _cast(part: Part, dtype: torch.dtype) -> Part:
    return part if fake_of(part).dtype == dtype else call(aten.to, part, dtype)


def lowered(root: Node, site: Site, standing: Standing) -> Lowering:
    operands = [site.query, site.key, site.value]
    dtype = functools.reduce(torch.promote_types, (fake_of(each).dtype for each in operands))
    if dtype not in FLOAT_TYPES:
        raise Unsupported(f"{dtype} has no attention kernels")
    if fake_of(site.value).ndim < 2 or any(fake_of(each).shape[-1] > LARGEST_HEAD for each in operands):
        raise Unsupported(f"its heads are not vectors of up to {LARGEST_HEAD} numbers")
    leading = list(fake(root).shape[:-2])
    heads = _folded_heads(site.sources[0], leading[0]) if len(leading) == 1 else (1, *leading)[-1]
    batch = leading[0] // heads if len(leading) == 1 else math.prod(leading[:-1])

    def in_four_axes(part: Part, own_heads: Size = heads) -> Part:
        return with_leading(part, [*leading[:-1], own_heads] if len(leading) > 1 else leading, [batch, own_heads])

    key_heads, value_heads = (full_shape(each, 3)[-3] for each in operands[1:])
    shared = key_heads if len(leading) > 1 and same_size(key_heads, value_heads) else heads
    operands = [
        _cast(in_four_axes(each, own), dtype) for each, own in zip(operands, (heads, shared, shared), strict=True)
    ]
    parts = [term for term in site.terms if not isinstance(term, Limit)]
    parts = [each if len(leading) == 2 or fake_of(each).ndim <= 2 else in_four_axes(each) for each in parts]
    padding, bias = (
        _joined([each for each in parts if is_one(full_shape(each, 2)[-2]) == kind]) for kind in (True, False)
    )
    lowest, highest = tightest(site, -1), tightest(site, 1)
    before = None if lowest is None else lowest + standing.offset
    after = None if highest is None else highest - standing.offset
    return Lowering(root, (*operands, padding, bias), (standing.offset, before, after, site.scale))
