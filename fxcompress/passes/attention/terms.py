"""A mask as separate terms, none of which has to be as large as the scores, and how views act on each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from fxcompress.graph.nodes import arguments, fake, op_of, operands
from fxcompress.graph.patterns import OpCall, call
from fxcompress.graph.prediction import Size, fake_of, is_one, same_size, same_sizes
from fxcompress.graph.views import BROADCASTS, COPIES, RESHAPES, slice_start, swaps_last_axes
from fxcompress.passes.attention.ramps import Limit

aten = torch.ops.aten

Part: TypeAlias = Node | OpCall
Term: TypeAlias = Limit | Part
"""A key is seen where every limit and every boolean tensor holds. Float tensors are added to its score."""

Move: TypeAlias = Callable[[Any], Any]


def full_shape(part: Part, axes: int) -> list[Size]:
    shape = fake_of(part).shape
    return [*[1] * (axes - len(shape)), *shape]


def reshaped(part: Part, shape: Sequence[Size]) -> Part:
    return part if same_sizes(fake_of(part).shape, shape) else call(aten.reshape, part, list(shape))


def expanded(part: Part, shape: Sequence[Size]) -> Part:
    return part if same_sizes(fake_of(part).shape, shape) else call(aten.expand, part, list(shape))


def with_leading(part: Part, old: Sequence[Size], new: Sequence[Size]) -> Part:
    """A tensor that broadcasts over the leading axes `old`, once those are reshaped to `new`."""
    return reshaped(expanded(part, [*old, *(last := full_shape(part, 2)[-2:])]), [*new, *last])


def _on_leading_axes(node: Node, act: Callable[[Part], Part]) -> Move:
    def move(term: Term) -> Term:
        if isinstance(term, Limit):
            return term
        shape = full_shape(term, 2)
        if all(map(is_one, shape[:-2])):
            return reshaped(term, shape[-2:])
        return act(expanded(term, [*fake_of(operands(node)[0]).shape[:-2], *shape[-2:]]))

    return move


def _transposed(term: Term) -> Term:
    if isinstance(term, Limit):
        return term._replace(sign=-term.sign)
    return call(aten.mT, reshaped(term, full_shape(term, 2)))


def _sliced(node: Node, axis: int, start: Size, term: Term) -> Term:
    if isinstance(term, Limit):
        return term._replace(most=term.most + term.sign * (start if axis == -2 else -start))
    return (
        term if is_one(full_shape(term, 2)[axis]) else call(aten.slice, term, axis, *operands(node)[2:], **node.kwargs)
    )


def move_of(node: Node) -> Move | None:
    """How the terms of a view's input become its own. None unless rows stay queries and columns stay keys."""
    op = op_of(node)
    source: Any = next(iter(operands(node)), None)
    if op in COPIES or op in BROADCASTS:
        return lambda term: term
    if not isinstance(fake_of(source), torch.Tensor) or not isinstance(fake(node), torch.Tensor):
        return None
    old, new, settings = fake_of(source).shape, fake(node).shape, arguments(node)
    if op == aten.repeat:
        pairs = zip(full_shape(source, len(new)), new, strict=True)
        if all(is_one(before) or same_size(before, after) for before, after in pairs):
            return lambda term: term
    if min(len(old), len(new)) < 2:
        return None
    if swaps_last_axes(node):
        return _transposed
    axis = settings["dim"] % len(old) - len(old) if isinstance(settings.get("dim"), int) else None
    if op == aten.slice and axis in (-1, -2):
        start = slice_start(node)
        return None if start is None or is_one(new[axis]) else functools.partial(_sliced, node, axis, start)
    if not same_sizes(old[-2:], new[-2:]):
        return None
    if op in RESHAPES:
        return _on_leading_axes(node, lambda part: reshaped(part, [*new[:-2], *fake_of(part).shape[-2:]]))
    if op == aten.repeat or (op in (aten.slice, aten.select, aten.repeat_interleave) and axis and axis < -2):
        return _on_leading_axes(node, lambda part: call(node.target, part, *operands(node)[1:], **node.kwargs))
    return None
