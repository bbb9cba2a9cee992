"""Follow a factor on each channel from the layer that makes it to the linear layers that read it."""

import heapq
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils._pytree import tree_leaves

from fxcompress import kernels
from fxcompress.graph.constants import Constants
from fxcompress.graph.layers import affine_of
from fxcompress.graph.nodes import arguments, fake, is_written, op_of, operands
from fxcompress.graph.prediction import example_size
from fxcompress.graph.views import CASTS, COPIES, RESHAPES

aten = torch.ops.aten

ATTENTIONS = aten.scaled_dot_product_attention, kernels.sparse_attention.overloadpacket
PRODUCTS = aten.matmul, aten.bmm
READ_NO_VALUES = aten.sym_size, aten._assert_tensor_metadata

_KEEP_FACTORS = {*COPIES, *CASTS, aten.relu, aten.leaky_relu, aten.neg, aten.mul, aten.div}
_MOVES = {
    *(RESHAPES - {aten.view_as, aten.reshape_as}),
    *(aten.transpose, aten.permute, aten.t, aten.mT, aten.expand, aten.repeat, aten.repeat_interleave),
    *(aten.slice, aten.narrow, aten.select, aten.split, aten.split_with_sizes, aten.chunk, aten.unbind),
    operator.getitem,
}


def _carried(node: Node) -> list[Node]:
    """The inputs of which a positive factor on any one comes out as a factor on the result."""
    op, inputs = op_of(node), operands(node)
    if op in ATTENTIONS:
        inputs = [arguments(node)["value"]]
    elif op in PRODUCTS:
        inputs = inputs[1:]
    elif op != aten.mul:
        inputs = inputs[:1] if op in _MOVES or (op in _KEEP_FACTORS and not node.kwargs.get("rounding_mode")) else []
    is_float = all(isinstance(each, Tensor) and each.is_floating_point() for each in tree_leaves(node.meta.get("val")))
    once = [
        each for each in inputs if isinstance(each, Node) and tree_leaves((node.args, node.kwargs)).count(each) == 1
    ]
    return once if is_float else []


def makers(node: Node, constants: Constants) -> Iterator[Node]:
    """The linear layers and norms whose channels may arrive at a node, nearest first."""
    pending, seen = [node], set()
    for each in pending:
        if op_of(each) == aten.linear or affine_of(each, constants):
            yield each
        elif each not in seen:
            seen.add(each)
            pending += _carried(each)


class Reach(NamedTuple):
    readers: dict[Node, Tensor]
    """For each linear layer, the channel that each of its columns reads."""
    is_pinned: Tensor
    """The channels that also go elsewhere."""


def _shape(value: Tensor) -> list[int]:
    return [example_size(size) for size in value.shape]


def _followed(node: Node, ids: Any) -> Any:
    """The channel in each element of the result, or None."""
    op, result = op_of(node), fake(node)
    if op in _KEEP_FACTORS:
        return ids.expand(_shape(result))
    if op in _MOVES:
        if ids is None or any(not isinstance(fake(each), int | torch.SymInt) for each in node.all_input_nodes[1:]):
            return None
        settings, options = map_arg((node.args[1:], node.kwargs), lambda size: example_size(fake(size)))
        move: Any = aten.reshape if op in (aten.view, aten._unsafe_view) else node.target
        return move(ids, *settings, **options)
    if ids.ndim < 2 or (ids != ids[..., :1, :]).any():  # these sum over that axis
        return None
    shape = _shape(tree_leaves(result)[0])
    ids = ids[..., :1, :]
    if op in ATTENTIONS and ids.ndim > 2:  # each head of values serves a run of query heads
        ids = ids.repeat_interleave(shape[-3] // ids.shape[-3], dim=-3)
    return ids.expand(shape) if isinstance(result, Tensor) else [ids.expand(shape), None]


def reach(maker: Node) -> Reach:
    """The ops that only move values are run on channel numbers, at the example's sizes."""
    shape = _shape(fake(maker))
    ids: dict[Node, Any] = {maker: torch.arange(shape[-1], dtype=torch.int32).expand(shape)}
    found, pending, seen = Reach({}, torch.full([shape[-1]], is_written(maker))), sorted(maker.users), set()
    while pending:
        if (node := heapq.heappop(pending)) in seen or op_of(node) in READ_NO_VALUES:
            continue
        seen.add(node)
        arriving = [each for each in node.all_input_nodes if each in ids]
        if op_of(node) == aten.linear and arriving == [operands(node)[0]] and ids[arriving[0]].numel():
            rows = ids[arriving[0]].reshape(-1, ids[arriving[0]].shape[-1])
            if (rows == rows[0]).all():
                found.readers[node] = rows[0].long()
                continue
        for source in [each for each in _carried(node) if each in ids and not is_written(node)][-1:]:
            if (result := _followed(node, ids[source])) is not None:
                ids[node] = result
                arriving.remove(source)
                for user in node.users:
                    heapq.heappush(pending, user)
        for each in tree_leaves([ids[source] for source in arriving]):
            if each is not None:
                found.is_pinned[each.flatten()] = True
    return found
