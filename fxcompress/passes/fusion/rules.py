"""Rules that turn linear layers and attention into parts, and join formulas to their neighbours."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from fxcompress import kernels
from fxcompress.formats.headroom import SMALL_PAIRS
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.formats.tiles import room_of
from fxcompress.graph.nodes import arguments, base_of, fake, is_stable, op_of, operands
from fxcompress.graph.patterns import OpCall, call, var
from fxcompress.graph.prediction import fake_of, is_one, long_axes, same_size, same_sizes, static_size
from fxcompress.graph.rewrite import Skip, rule
from fxcompress.graph.views import COPIES
from fxcompress.kernels import fused
from fxcompress.kernels.attention_call import LARGEST_HEAD, MASK_TYPES
from fxcompress.kernels.formulas import COPY
from fxcompress.passes.attention.sites import before_repeating
from fxcompress.passes.fusion.arithmetic import has_float_rows

aten = torch.ops.aten


def part_of(node: Any, kind: type[fused.Part] = fused.Part) -> Any:
    return node.target if isinstance(node, Node) and isinstance(node.target, kind) else None


@rule(call(kernels.quantized_linear, var("x"), var("weight"), var("bias"), var("format"), var("activations")))
def split_linear(node: Node, x: Node, weight: Node, bias: Node | None, format: str, activations: str) -> OpCall | Skip:
    if fake(x).ndim > 4 or not all(map(is_stable, (node, *node.all_input_nodes))):
        return Skip("its input has more than four axes, or one of its tensors is written to")
    settings = WeightFormat.parse(format), ActivationFormat.parse(activations), fake(x).dtype
    packed = getattr(node.graph.owning_module, str(weight.target), None) if weight.op == "get_attr" else None
    kinds = *settings, COPY, packed is not None and packed.is_cpu and room_of(packed, settings[0]) == SMALL_PAIRS
    return call(fused.Product(*kinds), call(fused.Round(*kinds), weight, x), weight, bias)


def _uncopied(node: Any) -> Any:
    while op_of(node) in COPIES and has_float_rows(node.args[0]):
        node = node.args[0]
    return node


@rule(call(aten.scaled_dot_product_attention, var("query"), var("key"), var("value"), ...))
def attend(node: Node, query: Node, key: Any, value: Any) -> OpCall | Skip:
    settings, tensors = arguments(node), (query, key, value)
    if settings["dropout_p"] or not all(has_float_rows(each) and fake(each).ndim == 4 for each in (node, *tensors)):
        return Skip("it has dropout, or tensors of another kind")
    if not all(0 < (static_size(fake(each).shape[3]) or 0) <= LARGEST_HEAD for each in tensors):
        return Skip("its heads are too large")
    batches, heads = ([fake(each).shape[axis] for each in (node, *tensors)] for axis in (0, 1))
    if len({*map(is_one, batches)}) > 1 or not (same_size(*heads[:2]) and same_size(*heads[2:])):
        return Skip("its tensors are broadcast")
    if (mask := settings["attn_mask"]) is not None:
        shape = (1, *fake(mask).shape)
        if fake(mask).dtype not in MASK_TYPES or not is_stable(mask) or is_one(shape[-1]) > is_one(fake(key).shape[2]):
            return Skip("its mask is of another kind")
        for _ in range(4 - fake(mask).ndim):
            mask = call(aten.unsqueeze, mask, 0)
    shared = [before_repeating(key), before_repeating(value)]
    if all(shared) and same_size(*(fake_of(each).shape[1] for each in shared)):
        key, value = shared
    part = fused.Attend(settings["scale"], settings["is_causal"])
    return call(aten.transpose, call(part, *map(_uncopied, (query, key, value)), mask), 1, 2)


@rule(call(aten.cat, [var("past"), var("new")], 2) | call(aten.cat, [var("past"), var("new")], -2))
def append_to_cache(node: Node, past: Node, new: Node) -> OpCall | Skip:
    is_cache = base_of(past).op == "placeholder" and all(map(has_float_rows, (node, past, new)))
    if not is_cache or {(fake(each).dtype, fake(each).ndim) for each in (past, new)} != {(fake(node).dtype, 4)}:
        return Skip("it does not lengthen one of the model's arguments")
    if not any(part_of(user, fused.Attend) or user.target == kernels.sparse_attention for user in node.users):
        return Skip("no attention reads it")
    return call(fused.Append(COPY), past, new)


@rule(call(fused.Rows, ...))
def finish_product(node: Node) -> OpCall | Skip:
    """Bias, activation, gate and residual are applied while the sums are at hand."""
    rows, inputs, shape = part_of(node), operands(node), fake(node).shape
    free = [
        each for each in inputs if part_of(each, fused.Product) and each.target.formula == COPY and len(each.users) == 1
    ]
    free = [each for each in free if same_sizes(fake(each).shape, shape) and inputs.count(each) == 1]
    if not free or not rows.formula.is_pointwise:
        return Skip("it does not follow a product point by point")
    if not all(same_sizes(fake(each).shape, shape) or long_axes(each) == [-1] for each in inputs):
        return Skip("an operand is neither whole nor one row")
    product = max(free)
    part = dataclasses.replace(product.target, formula=rows.formula.with_first(inputs.index(product)), dtype=rows.dtype)
    return call(part, *product.args, *(each for each in inputs if each is not product))


def _can_join_its_readers(node: Any) -> bool:
    """For one token, it is quicker that each of several roundings repeats a norm than that they wait for it."""
    if not part_of(node, fused.Rows):
        return False
    is_one_token = fake(node).ndim == 3 and is_one(fake(node).shape[1])
    return len(node.users) == 1 or (is_one_token and all(part_of(user, fused.Round) for user in node.users))


_OWN_ROWS = var("rows").where(_can_join_its_readers)


@rule(call(fused.Round, var("first"), _OWN_ROWS) | call(fused.Append, var("first"), _OWN_ROWS))
def start_with_formula(node: Node, first: Node, rows: Node) -> OpCall | Skip:
    """A norm goes straight into the rounding, and a rotated key into the cache."""
    if part_of(node).formula != COPY:
        return Skip("it has a formula")
    return call(dataclasses.replace(part_of(node), formula=part_of(rows).formula), first, *rows.args)


def rounding_identity(node: Node) -> Hashable:
    """The same for sibling layers that can read one rounded input. A balance belongs to one weight."""
    if (part := part_of(node, fused.Round)) is None or part.format.balanced:
        return None
    return dataclasses.replace(part, format=dataclasses.replace(part.format, rows=1)), *operands(node)[1:]
