"""Shrink tensors and graphs, once it is decided what each group keeps."""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.axes.factors import Axis, Factors
from fxcompress.graph.axes.flow import Flow, Shape
from fxcompress.graph.axes.groups import Group
from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import arguments, fake, op_of, operands, set_argument
from fxcompress.graph.patterns import call

aten = torch.ops.aten


Masks = list[tuple[int, Tensor]]
"""The dimensions of a tensor that shrink, each with what it keeps."""


class Cut(NamedTuple):
    group: Group
    kept: Tensor
    """Bool [units]."""


class Cuts:
    """Decisions, as they read in one state of the factors."""

    def __init__(self, factors: Factors, cuts: list[Cut]) -> None:
        self._factors, self._cuts = factors, {}
        for group, kept in cuts:
            leaf, *outer = (factors.leaves(axis)[0] for axis in (group.leaf, *group.outer))
            self._cuts[leaf] = Cut(Group(leaf, tuple(outer)), kept)
        self._sizes = {leaf: int(kept.sum()) // group.families for leaf, (group, kept) in self._cuts.items()}

    def size(self, axis: Axis) -> int:
        return self._factors.size_with(axis, self._sizes)

    def changes(self, shape: Any) -> bool:
        if isinstance(shape, Axis):
            return self.size(shape) != shape.size
        return any(map(self.changes, shape or ()))

    def mask(self, shape: Shape, dimension: int) -> Tensor:
        """What one dimension keeps, in a form that broadcasts against the tensor."""
        mask = torch.ones(shape[dimension].size, *[1] * (len(shape) - 1 - dimension), dtype=torch.bool)
        for leaf in self._cuts.keys() & self._factors.leaves(shape[dimension]):
            group, kept = self._cuts[leaf]
            units = group.units_along(self._factors, shape, dimension)
            mask = mask & ((units < 0) | kept[units])
        return mask

    def masks(self, shape: Shape) -> Masks:
        """Last dimension first, since a mask may vary along the dimensions before its own."""
        return [(at, self.mask(shape, at)) for at in reversed(range(len(shape))) if self.changes(shape[at])]


def same_masks(first: Masks, second: Masks) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(one[0] == other[0] and one[1].equal(other[1]) for one, other in pairs)


def cut(tensor: Tensor, masks: Masks) -> Tensor:
    for at, mask in masks:
        if mask.numel() == tensor.shape[at]:
            tensor = tensor.index_select(at, mask.flatten().nonzero()[:, 0])
        else:
            tensor = tensor[mask.expand_as(tensor)].view(*tensor.shape[:at], -1, *tensor.shape[at + 1 :])
    return tensor


def uncut(small: Tensor, masks: Masks, shape: torch.Size) -> Tensor:
    """With zeros for what was cut."""
    kept = torch.ones(shape, dtype=torch.bool)
    for _, mask in masks:
        kept &= mask
    return small.new_zeros(shape).masked_scatter_(kept, small)


def cut_graph(editor: Editor, flow: Flow, cuts: Cuts, keys: Mapping[str, str]) -> None:
    """`keys` names the cut form of each constant that has one."""
    graph = editor.graph
    changed = [node for node in graph.nodes if cuts.changes(flow.shapes.get(node))]
    for node in changed:
        for user in [user for user in node.users if op_of(user) == aten.sym_size]:
            _restore_size(editor, user, flow.shapes[node][operands(user)[1]], cuts)
    for node, name, dimension, axis in flow.selections:
        if cuts.changes(axis):
            set_argument(node, name, _selected(editor, node, arguments(node)[name], dimension, cuts.mask((axis,), 0)))
    for node, axis in flow.sequences.items():
        if cuts.changes(axis):
            part = _selected(editor, node.next, node, 0, cuts.mask((axis,), 0))
            node.replace_all_uses_with(part, lambda user, part=part: user is not part)  # type: ignore[misc]
    for node in graph.nodes:
        literals = flow.literals.get(node, {})
        if node in flow.respellings and (cuts.changes(flow.first(node)) or cuts.changes(literals.values())):
            flow.respellings[node]()
        for name, axes in literals.items():
            if cuts.changes(axes):
                set_argument(node, name, _resized(editor, node, arguments(node)[name], axes, cuts))
    for node in changed:
        if node.op == "get_attr":
            editor.read_instead(node, keys[node.target])
        elif node.op == "placeholder":
            pairs = zip(fake(node).shape, flow.shapes[node], strict=True)
            sizes = [cuts.size(axis) if cuts.changes(axis) else size for size, axis in pairs]
            editor.reshape_source(node, sizes, fake(node).dtype)
    editor.predict_from(changed)


def _scaled(editor: Editor, beside: Node, size: Node, numerator: int, denominator: int) -> Node:
    common = math.gcd(numerator, denominator)
    return editor.build(
        beside, call(operator.floordiv, call(operator.mul, size, numerator // common), denominator // common)
    )


def _restore_size(editor: Editor, read: Node, axis: Axis, cuts: Cuts) -> None:
    """Every size in the graph keeps its old value, and is scaled where it is used for an axis that shrinks."""
    if cuts.changes(axis):
        users = list(read.users)
        restored = _scaled(editor, read.next, read, axis.size, cuts.size(axis))
        for user in users:
            user.replace_input_with(read, restored)


def _resized(editor: Editor, node: Node, given: Any, axes: Any, cuts: Cuts) -> Any:
    if isinstance(axes, list):
        return [_resized(editor, node, *pair, cuts) for pair in zip(given, axes, strict=True)]
    if not cuts.changes(axes) or given == -1:
        return given
    return _scaled(editor, node, given, cuts.size(axes), axes.size) if axes.is_dynamic else cuts.size(axes)


def _selected(editor: Editor, before: Node, whole: Node, dimension: int, kept: Tensor) -> Node:
    indices = kept.nonzero()[:, 0]
    if fake(whole).stride(dimension) == 0:  # all are the same, and need no copy
        return editor.build(before, call(aten.slice, whole, dimension, 0, len(indices)))
    return editor.build(before, call(aten.index_select, whole, dimension, indices), "kept")
