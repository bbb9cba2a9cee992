"""The ops that only move a tensor's values about."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcompress.graph.nodes import arguments, changes_after, fake, op_of, operands
from fxcompress.graph.prediction import Size, fake_of

aten = torch.ops.aten

COPIES = {aten.contiguous, aten.clone, aten.alias, aten.detach, aten.lift_fresh_copy}
BROADCASTS = {aten.expand, aten.expand_as, aten.broadcast_to}
CASTS = {aten.to, aten.type_as, aten._to_copy}
RESHAPES = {aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.flatten, aten.unflatten}
RESHAPES |= {aten.view_as, aten.reshape_as}


def reads_stable_values(node: Node) -> bool:
    """Whether a call's result can still be worked out from its arguments, at any later point."""
    return not any(changes_after(each, node) for each in (node, *node.all_input_nodes))


def swapped_axes(node: Node) -> list[int] | None:
    """The order in which a transpose takes its input's axes."""
    op, order = op_of(node), list(range(fake(node).ndim))
    if op == aten.permute:
        return [axis % len(order) for axis in operands(node)[1]]
    if op == aten.numpy_T:
        return order[::-1]
    if op not in (aten.transpose, aten.swapaxes, aten.mT, aten.t) or len(order) < 2:
        return None
    first, second = operands(node)[1:] or (-1, -2)
    order[first], order[second] = order[second], order[first]
    return order


def swaps_last_axes(node: Node) -> bool:
    axes = fake(node).ndim
    return swapped_axes(node) == [*range(axes - 2), axes - 1, axes - 2]


def slice_start(node: Node) -> Size | None:
    """The first index that a slice with a step of 1 takes."""
    settings = arguments(node)
    axis, start, end = settings["dim"], fake_of(settings["start"]) or 0, fake_of(settings["end"])
    if settings["step"] != 1 or not isinstance(start, int | torch.SymInt):
        return None
    if statically_known_true(start >= 0):
        return start
    takes_the_rest = end is None or statically_known_true(end >= 2**62)
    return fake(settings["self"]).shape[axis] - fake(node).shape[axis] if takes_the_rest else None
