"""Recognise tensors of token positions, and the comparisons between them that make a mask causal or a window."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxcompress.graph.constants import Constants, as_constant
from fxcompress.graph.nodes import arguments, fake, op_of, operands
from fxcompress.graph.prediction import Size, fake_of, is_one, long_axes, same_sizes
from fxcompress.graph.views import BROADCASTS, CASTS, COPIES, RESHAPES, reads_stable_values, slice_start, swapped_axes

aten = torch.ops.aten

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

    @property
    def number(self) -> int | None:
        """Its one value, if that is known."""
        is_known = isinstance(self.start, int) or self.start.node.expr.is_Integer
        return int(self.start) if is_known and not self.slopes else None

    def plus(self, other: "Ramp", factor: int = 1) -> "Ramp":
        axes = {*self.slopes, *other.slopes}
        slopes = {axis: self.slopes.get(axis, 0) + factor * other.slopes.get(axis, 0) for axis in axes}
        return Ramp({axis: slope for axis, slope in slopes.items() if slope}, self.start + factor * other.start)


_ZERO = Ramp({}, 0)

Settings = Mapping[str | int, Any]
Reader = Callable[[Any], Ramp | None]


def ramp_of(node: Any, constants: Constants) -> Ramp | None:
    """A boolean tensor is a ramp only if it is the same throughout."""
    value = fake_of(node)
    if not isinstance(value, torch.Tensor):
        return Ramp({}, value) if type(value) in (int, torch.SymInt) else None
    if value.dtype not in (torch.int64, torch.int32, torch.bool) or not reads_stable_values(node):
        return None
    if constant := as_constant(node, constants):
        numbers, axes = constant.value.flatten().long(), long_axes(node)
        is_counting = len(axes) == 1 and len(numbers) > 0 and bool((numbers.diff() == 1).all())
        ramp = Ramp({axes[0]: 1}, int(numbers[0])) if is_counting else None
    else:
        read = functools.partial(ramp_of, constants=constants)
        ramp = _RULES.get(op_of(node), _moved)(node, arguments(node), read)
    if ramp and value.dtype == torch.bool:
        return ramp if ramp.number in (0, 1) else None
    return ramp and ramp._replace(slopes={axis: ramp.slopes[axis] for axis in long_axes(node) if axis in ramp.slopes})


def _counted(node: Node, settings: Settings, read: Reader) -> Ramp | None:
    start = read(settings.get("start", 0))
    return start and Ramp({-1: 1}, start.start) if settings.get("step", 1) == 1 else None


def _summed(node: Node, settings: Settings, read: Reader) -> Ramp | None:
    left, right = read(settings["self"]), read(settings["other"])
    return left.plus(right, 1 if op_of(node) == aten.add else -1) if left and right and settings["alpha"] == 1 else None


def _compared(node: Node, settings: Settings, read: Reader) -> Ramp | None:
    left, right = read(settings["self"]), read(settings["other"])
    difference = left.plus(right, -1).number if left and right else None
    return None if difference is None else Ramp({}, int((difference == 0) == (op_of(node) == aten.eq)))


def _accumulated(node: Node, settings: Settings, read: Reader) -> Ramp | None:
    return _ZERO if (ramp := read(settings["self"])) and ramp.number == 0 else None


def _differenced(node: Node, settings: Settings, read: Reader) -> Ramp | None:
    """transformers looks for packed sequences in the steps between positions, even where it made them itself."""
    ramp, first, axis = read(settings["self"]), read(settings["prepend"]), _axis(node, settings["dim"])
    if not ramp or not first or settings["n"] != 1 or settings["append"] is not None:
        return None
    step = ramp.plus(Ramp({axis: ramp.slopes.get(axis, 0)}, 0), -1).plus(first, -1).number
    is_even = is_one(fake(node).shape[axis]) or step == ramp.slopes.get(axis, 0)
    return Ramp({}, step) if step is not None and is_even and is_one(fake(settings["prepend"]).shape[axis]) else None


def _indexed(node: Node, settings: Settings, read: Reader) -> Ramp | None:
    ramp, indices = read(settings["self"]), settings["indices"]
    is_plain = all(each is not None and fake(each).dtype != torch.bool for each in indices)
    if not ramp or not is_plain or len(indices) != fake(settings["self"]).ndim:
        return None
    result = Ramp({}, ramp.start)
    for axis, slope in ramp.slopes.items():
        index = read(indices[axis])
        if not index or _not_above_zero(_ZERO.plus(index, -1)) != []:  # a negative one counts from the end
            return None
        result = result.plus(index, slope)
    return result


def _axis(node: Node, dim: int) -> int:
    return int(dim % fake(node).ndim - fake(node).ndim)


def _sliced(node: Node, settings: Settings, read: Reader) -> Ramp | None:
    ramp, start = read(settings["self"]), slice_start(node)
    if not ramp or start is None:
        return None
    return ramp._replace(start=ramp.start + start * ramp.slopes.get(_axis(node, settings["dim"]), 0))


def _moved(node: Node, settings: Settings, read: Reader) -> Ramp | None:
    op, order = op_of(node), swapped_axes(node)
    if not (order or op in (*COPIES, *BROADCASTS, *CASTS, *RESHAPES, aten.neg)):
        return None
    source = operands(node)[0]
    if not (ramp := read(source)):
        return None
    if order:
        moves = {old - len(order): new - len(order) for new, old in enumerate(order)}
    elif op in RESHAPES:
        old_axes, new_axes = long_axes(source), long_axes(node)
        if not same_sizes(*([fake(x).shape[at] for at in axes] for x, axes in ((source, old_axes), (node, new_axes)))):
            return None
        moves = dict(zip(old_axes, new_axes, strict=True))
    else:
        return _ZERO.plus(ramp, -1) if op == aten.neg else ramp
    return ramp._replace(slopes={moves[axis]: slope for axis, slope in ramp.slopes.items()})


_RULES = {
    **{aten.arange: _counted, aten.add: _summed, aten.sub: _summed, aten.eq: _compared, aten.ne: _compared},
    **{aten.cumsum: _accumulated, aten.diff: _differenced, aten.index: _indexed, aten.slice: _sliced},
}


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
