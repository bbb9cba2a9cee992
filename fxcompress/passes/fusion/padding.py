"""Skip the padding at the end of each sequence, where the graph shows that it cannot reach a result.

That is so for a tensor if each of its readers takes only the first token, reads it as keys or values behind the mask,
or is itself such a tensor and works token by token.
"""

import dataclasses
from typing import Any

import torch
from torch.fx import Graph, Node

from fxcompress.graph.nodes import fake, op_of, operands
from fxcompress.graph.prediction import is_one, same_sizes
from fxcompress.graph.views import swapped_axes
from fxcompress.kernels import fused
from fxcompress.passes.fusion.rules import part_of
from fxcompress.passes.narrowing import Pick, pick_of

aten = torch.ops.aten


def _is_key_mask(mask: Any, attention: Node) -> bool:
    if mask is None or fake(mask).dtype != torch.bool:
        return False
    batch, _, keys, _ = fake(operands(attention)[1]).shape
    return same_sizes(fake(mask).shape, [batch, 1, 1, keys]) and not is_one(keys)


def _token_axis(part: Node) -> int | None:
    """Where a part's kernel takes the tokens of its result to be."""
    rank = fake(part).ndim
    if part_of(part, fused.Attend):
        return 1
    return rank - 2 if rank == 3 or (rank == 4 and part_of(part, fused.Rows)) else None


class _Analysis:
    def __init__(self, mask: Node) -> None:
        self._mask, self._sizes = mask, (fake(mask).shape[0], fake(mask).shape[3])
        self.skipping: set[Node] = set()

    def _has_tokens(self, node: Node, axis: int) -> bool:
        shape = fake(node).shape
        return 0 < axis < len(shape) - 1 and same_sizes((shape[0], shape[axis]), self._sizes)

    def is_unread(self, node: Node, axis: int) -> bool:
        return self._has_tokens(node, axis) and all(self._ignores(user, node, axis) for user in node.users)

    def _ignores(self, user: Node, node: Node, axis: int) -> bool:
        if op_of(user) == aten.sym_size or pick_of(user) == Pick(axis, 0):
            return True
        if part_of(user, fused.Attend):
            query, key, value, mask = user.args
            is_hidden = (node is not key and node is not value) or (mask is self._mask and _is_key_mask(mask, user))
            return axis == 2 and node is not mask and is_hidden and (node is not query or user in self.skipping)
        if part_of(user):
            return user in self.skipping and (fake(node).ndim, axis) == (fake(user).ndim, _token_axis(user))
        if user.op != "call_function" or op_of(user) == aten.split:
            is_across = user.op == "call_function" and (*user.args, 0)[2] in (-1, fake(node).ndim - 1)
            return is_across and all(self.is_unread(each, axis) for each in user.users)
        if op_of(user) == aten.reshape:
            return same_sizes(fake(node).shape[: axis + 1], fake(user).shape[: axis + 1]) and self.is_unread(user, axis)
        order = swapped_axes(user) if op_of(user) in (aten.transpose, aten.permute) else None
        return order is not None and order[0] == 0 and self.is_unread(user, order.index(axis))


def skip_padding(graph: Graph) -> None:
    attentions = [node for node in graph.nodes if part_of(node, fused.Attend) and _is_key_mask(node.args[3], node)]
    for mask in dict.fromkeys(operands(node)[3] for node in attentions):
        analysis, readers = _Analysis(mask), [node for node in attentions if node.args[3] is mask]
        for node in reversed(graph.nodes):
            is_free = part_of(node) and not part_of(node, fused.Append) and not node.kwargs
            is_free = is_free and (node in readers or not part_of(node, fused.Attend))
            if is_free and mask < node and (axis := _token_axis(node)) and analysis.is_unread(node, axis):
                analysis.skipping.add(node)
        skipping = _with_whole_layers(analysis.skipping)
        if skipping:
            with graph.inserting_after(mask):
                live = graph.call_function(fused.live_rows, (mask,))
            live.meta["val"] = fake(mask).new_empty([0], dtype=torch.int64)
            for node in (*readers, *skipping):
                node.update_kwarg("live", live)
            for node in skipping.intersection(readers):
                node.target = dataclasses.replace(part_of(node), skips_queries=True)


def _with_whole_layers(skipping: set[Node]) -> set[Node]:
    """Rounding packs the live rows together, so a product can skip only where its rounding does."""
    return {node for node in skipping if not part_of(node, fused.Product) or node.args[0] in skipping}
