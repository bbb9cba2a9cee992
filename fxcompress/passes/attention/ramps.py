"""Recognise tensors of token positions, and the comparisons between them that make a mask causal or a window."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcompress.graph.constants import Constants, as_constant
from fxcompress.graph.nodes import arguments, changes_after, fake, op_of, operands
from fxcompress.graph.prediction import Size, fake_of, is_one, same_sizes

aten = torch.ops.aten

COPIES = {aten.contiguous, aten.clone, aten.alias, aten.detach, aten.lift_fresh_copy}
BROADCASTS = {aten.expand, aten.expand_as, aten.broadcast_to}
CASTS = {aten.to, aten.type_as, aten._to_copy}
RESHAPES = {aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.flatten, aten.unflatten}
RESHAPES |= {aten.view_as, aten.reshape_as}

_AT_MOST = {aten.le: (1, 0), aten.lt: (1, 1), aten.ge: (-1, 0), aten.gt: (-1, 1)}
"""Each comparison as `sign * (left - right) + addend <= 0`."""


class Limit(NamedTuple):
    """`sign * (key index - query index) <= most`."""

    sign: int
    most: Size

    def negated(self) -> "Limit":
        return Limit(-self.sign, -self.most - 1)


class Ramp(NamedTuple):
    """An integer tensor that is `start` plus each axis's index times its slope. Axes count back from -1."""

    slopes: Mapping[int, int]
    start: Size

    def plus(self, other: "Ramp", factor: int = 1) -> "Ramp":
        axes = {*self.slopes, *other.slopes}
        slopes = {axis: self.slopes.get(axis, 0) + factor * other.slopes.get(axis, 0) for axis in axes}
        return Ramp({axis: slope for axis, slope in slopes.items() if slope}, self.start + factor * other.start)


_ZERO = Ramp({}, 0)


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


def _long_axes(node: Node) -> list[int]:
    return [axis - fake(node).ndim for axis, size in enumerate(fake(node).shape) if not is_one(size)]


def ramp_of(node: Any, constants: Constants) -> Ramp | None:
    value = fake_of(node)
    if not isinstance(value, torch.Tensor):
        return Ramp({}, value) if type(value) in (int, torch.SymInt) else None
    if value.dtype not in (torch.int64, torch.int32) or not reads_stable_values(node):
        return None
    ramp = _computed_ramp(node, constants)
    return ramp and ramp._replace(slopes={axis: ramp.slopes[axis] for axis in _long_axes(node) if axis in ramp.slopes})


def _computed_ramp(node: Node, constants: Constants) -> Ramp | None:
    op, settings = op_of(node), arguments(node)
    if constant := as_constant(node, constants):
        numbers, axes = constant.value.flatten(), _long_axes(node)
        is_counting = len(axes) == 1 and bool((numbers.diff() == 1).all()) and len(numbers) > 0
        return Ramp({axes[0]: 1}, int(numbers[0])) if is_counting else None
    if op == aten.arange:
        start = ramp_of(settings.get("start", 0), constants)
        return start and Ramp({-1: 1}, start.start) if settings.get("step", 1) == 1 else None
    if op in (aten.add, aten.sub):
        left, right = (ramp_of(settings[name], constants) for name in ("self", "other"))
        return left.plus(right, 1 if op == aten.add else -1) if left and right and settings["alpha"] == 1 else None
    is_view = op in (*COPIES, *BROADCASTS, *CASTS, *RESHAPES, aten.slice, aten.neg) or swapped_axes(node)
    source: Any = operands(node)[0] if is_view else None
    if not (ramp := ramp_of(source, constants)):
        return None
    if op == aten.neg:
        return _ZERO.plus(ramp, -1)
    if op == aten.slice:
        start, axis = slice_start(node), settings["dim"] % fake(node).ndim - fake(node).ndim
        return None if start is None else ramp._replace(start=ramp.start + start * ramp.slopes.get(axis, 0))
    if order := swapped_axes(node):
        moves = {old - len(order): new - len(order) for new, old in enumerate(order)}
    elif op in RESHAPES:
        old_axes, new_axes = _long_axes(source), _long_axes(node)
        if not same_sizes(*([fake(x).shape[at] for at in axes] for x, axes in ((source, old_axes), (node, new_axes)))):
            return None
        moves = dict(zip(old_axes, new_axes, strict=True))
    else:
        return ramp
    return ramp._replace(slopes={moves[axis]: slope for axis, slope in ramp.slopes.items()})


def _not_above_zero(ramp: Ramp) -> list[Limit] | None:
    if all(slope < 0 for slope in ramp.slopes.values()) and statically_known_true(ramp.start <= 0):
        return []
    return next(([Limit(sign, -ramp.start)] for sign in (1, -1) if ramp.slopes == {-1: sign, -2: -sign}), None)


def limits_of(node: Node, constants: Constants) -> tuple[list[Limit], bool] | None:
    """For a comparison of positions: limits, and its value where they all hold."""
    if op_of(node) not in _AT_MOST:
        return None
    (sign, addend), left, right = _AT_MOST[op_of(node)], operands(node)[0], ramp_of(operands(node)[1], constants)
    is_distance = op_of(left) == aten.abs and reads_stable_values(left)
    ramp = ramp_of(left.args[0] if is_distance else left, constants)
    if not ramp or not right:
        return None
    value = not is_distance or sign == 1
    if not value:  # "far apart" is the opposite of two limits
        sign, addend = 1, 1 - addend
    sides = [ramp, _ZERO.plus(ramp, -1)] if is_distance else [ramp]
    found = [_not_above_zero(Ramp({}, addend).plus(side.plus(right, -1), sign)) for side in sides]
    return None if None in found else ([limit for limits in found for limit in limits or ()], value)
