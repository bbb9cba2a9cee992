"""Where only one position of an axis is read, take it earlier, so that the others are never computed.

A classifier reads one token of its last layer, and generation one row of logits.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcompress import kernels
from fxcompress.graph.constants import Constants
from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import arguments, fake, is_pure, is_stable, op_of, operands
from fxcompress.graph.patterns import OpCall, call
from fxcompress.graph.prediction import is_one, same_size, same_sizes
from fxcompress.graph.views import swapped_axes

aten = torch.ops.aten

_LINEARS = aten.linear.default, kernels.quantized_linear, kernels.pruned_linear
_NORMS = aten.layer_norm, aten.rms_norm
_ELEMENTWISE = aten.to, aten.contiguous, aten.clone


class Pick(NamedTuple):
    axis: int
    position: int

    def of(self, node: Node) -> OpCall:
        return call(aten.slice.Tensor, node, self.axis, self.position, self.position + 1 or None)


def pick_of(node: Node) -> Pick | None:
    """The one position of its input that a node reads."""
    if node.target not in (aten.select.int, aten.slice.Tensor):
        return None
    settings = arguments(node)
    axis = settings["dim"] % fake(settings["self"]).ndim
    index = settings["index"] if node.target == aten.select.int else settings["start"] or 0
    if node.target == aten.slice.Tensor and isinstance(index, int):
        end = settings["end"]
        is_last = index == -1 and (end is None or (isinstance(end, int) and end >= 2**62))
        return Pick(axis, index) if is_last or (end == index + 1 and index != -1) else None
    return Pick(axis, index) if isinstance(index, int) else None


def _input_axes(node: Node, axis: int) -> dict[Node, int] | None:
    """The inputs, and their axes, from which a position of the result comes alone. None if it does not."""
    if not node.all_input_nodes:
        return None
    op, rank, x, settings = op_of(node), fake(node).ndim, operands(node)[0], arguments(node)
    if torch.Tag.pointwise in getattr(node.target, "tags", ()) or op in _ELEMENTWISE:
        return _broadcast_axes(node.all_input_nodes, axis - rank)
    if node.target in _LINEARS or op in _NORMS:
        is_own = axis < rank - (len(settings["normalized_shape"]) if op in _NORMS else 1)
        return {x: axis} if is_own and x not in node.args[1:] else None
    if node.target in (aten.mean.dim, aten.sum.dim_IntList) and settings["keepdim"] and settings["dim"]:
        return None if axis in [each % rank for each in settings["dim"]] else {x: axis}
    if node.target in (aten.slice.Tensor, aten.cat.default) and settings["dim"] % rank != axis:
        return _broadcast_axes(node.all_input_nodes, axis - rank)
    if order := swapped_axes(node):
        return {x: order[axis]}
    if node.target in (aten.view.default, aten.reshape.default):
        return {x: axis} if same_sizes(fake(x).shape[: axis + 1], fake(node).shape[: axis + 1]) else None
    if (
        op == aten.scaled_dot_product_attention
        and axis == rank - 2
        and not (settings["is_causal"] or settings["dropout_p"])
    ):
        return _broadcast_axes([each for each in (x, settings["attn_mask"]) if each], -2)
    return None


def _broadcast_axes(inputs: list[Node], axis: int) -> dict[Node, int]:
    tensors = (each for each in inputs if isinstance(fake(each), Tensor) and fake(each).ndim >= -axis)
    return {each: fake(each).ndim + axis for each in tensors if not is_one(fake(each).shape[axis])}


def _narrowed(node: Node, pick: Pick) -> OpCall | None:
    axes, size = _input_axes(node, pick.axis), fake(node).shape[pick.axis]
    if not axes or not all(map(is_stable, (node, *node.all_input_nodes))):
        return None
    # An input whose size is another symbol may be broadcast, and then has only a first and a last position.
    if pick.position not in (0, -1) and not all(same_size(fake(each).shape[axis], size) for each, axis in axes.items()):
        return None
    picked: dict[Node, Any] = {each: Pick(axis, pick.position).of(each) for each, axis in axes.items()}
    args, kwargs = torch.fx.map_arg((operands(node), node.kwargs), lambda each: picked.get(each, each))
    if op_of(node) in (aten.view, aten.reshape):
        return call(aten.reshape, args[0], [1 if axis == pick.axis else size for axis, size in enumerate(args[1])])
    if op_of(node) == aten.scaled_dot_product_attention:  # the query may be the key too
        args = (args[0], *node.args[1:3], *args[3:])
    return call(node.target, *args, **kwargs)


def skip_unread_tokens(module: GraphModule, constants: Constants) -> None:
    editor = Editor(module, constants)
    for node in reversed([*module.graph.nodes]):
        picks = {*map(pick_of, node.users)}
        if len(picks) != 1 or (pick := picks.pop()) is None or not is_pure(node) or is_one(fake(node).shape[pick.axis]):
            continue
        if (replacement := _narrowed(node, pick)) is None:
            continue
        new = editor.build(node, replacement)
        for user in [*node.users]:
            is_select = user.target == aten.select.int
            user.replace_all_uses_with(
                editor.build(user, call(aten.select.int, new, pick.axis, 0)) if is_select else new
            )
            module.graph.erase_node(user)
        module.graph.erase_node(node)
