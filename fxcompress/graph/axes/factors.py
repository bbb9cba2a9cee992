"""Axes as products and concatenations of factors. Factors that are joined keep the same indices.

768 columns that are viewed as 12 heads become a product of 12 and 64, wherever that axis appears. The factors that
nothing divides any further are the leaves, and each can shrink on its own.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from networkx.utils import UnionFind
from torch import Tensor


class Axis:
    """A dynamic one has the size that it had in the example."""

    __slots__ = ("is_dynamic", "size")

    def __init__(self, size: int, is_dynamic: bool = False) -> None:
        self.size, self.is_dynamic = size, is_dynamic


class _Parts(NamedTuple):
    is_product: bool
    first: Axis
    """In a product, the outer factor."""
    second: Axis


class Mismatch(Exception):
    """Two ways of dividing an axis do not fit together."""


class Factors:
    def __init__(self) -> None:
        self._joined = UnionFind()
        self._parts: dict[Axis, _Parts] = {}

    def copy(self) -> "Factors":
        copy = Factors()
        copy._joined.parents, copy._joined.weights = dict(self._joined.parents), dict(self._joined.weights)
        copy._parts = dict(self._parts)
        return copy

    def _parts_of(self, axis: Axis) -> _Parts | None:
        return self._parts.get(self._joined[axis])

    def _compose(self, axes: Iterable[Axis], is_product: bool) -> Axis:
        neutral = int(is_product)
        telling = [axis for axis in axes if axis.size != neutral]
        if len(telling) < 2:
            return telling[0] if telling else Axis(neutral)
        half = len(telling) // 2  # a balanced tree, because a model may concatenate hundreds of tensors
        first, second = self._compose(telling[:half], is_product), self._compose(telling[half:], is_product)
        size = first.size * second.size if is_product else first.size + second.size
        whole = Axis(size, first.is_dynamic or second.is_dynamic)
        self._parts[whole] = _Parts(is_product, first, second)
        return whole

    def product(self, *axes: Axis) -> Axis:
        return self._compose(axes, is_product=True)

    def concatenation(self, *axes: Axis) -> Axis:
        return self._compose(axes, is_product=False)

    def _refine(self, leaf: Axis, is_product: bool, first: int, second: int) -> tuple[Axis, Axis]:
        parts = Axis(first, leaf.is_dynamic), Axis(second, leaf.is_dynamic)
        self._parts[self._joined[leaf]] = _Parts(is_product, *parts)
        return parts

    def split(self, axis: Axis, outer: int) -> tuple[Axis, Axis]:
        """The axis as a product of two, the first of size `outer`."""
        if not outer or axis.size % outer:
            raise Mismatch
        if outer in (1, axis.size):
            return (Axis(1), axis) if outer == 1 else (axis, Axis(1))
        inner, parts = axis.size // outer, self._parts_of(axis)
        if parts is None:
            return self._refine(axis, True, outer, inner)
        is_product, first, second = parts
        if is_product and first.size % outer == 0:
            head, rest = self.split(first, outer)
            return head, self.product(rest, second)
        if is_product and outer % first.size == 0:
            rest, tail = self.split(second, outer // first.size)
            return self.product(first, rest), tail
        if is_product or first.size % inner:
            raise Mismatch
        (first_outer, first_inner), (second_outer, second_inner) = (
            self.split(part, part.size // inner) for part in (first, second)
        )
        self.join(first_inner, second_inner)
        return self.concatenation(first_outer, second_outer), first_inner

    def divide(self, axis: Axis, at: int) -> tuple[Axis, Axis]:
        """The axis as a concatenation of two, the first of size `at`."""
        if at in (0, axis.size):
            return (Axis(0), axis) if at == 0 else (axis, Axis(0))
        parts = self._parts_of(axis)
        if parts is None:
            return self._refine(axis, False, at, axis.size - at)
        is_product, first, second = parts
        if is_product:
            if at % second.size:
                raise Mismatch
            head, tail = self.divide(first, at // second.size)
            return self.product(head, second), self.product(tail, second)
        if at <= first.size:
            head, rest = self.divide(first, at)
            return head, self.concatenation(rest, second)
        rest, tail = self.divide(second, at - first.size)
        return self.concatenation(first, rest), tail

    def join(self, one: Axis, other: Axis) -> None:
        if one.size != other.size:
            raise Mismatch
        if self._joined[one] is self._joined[other]:
            return
        parts, other_parts = self._parts_of(one), self._parts_of(other)
        if parts and other_parts:
            first, second = (self.split if parts.is_product else self.divide)(other, parts.first.size)
            self.join(parts.first, first)
            self.join(parts.second, second)
            return
        self._joined.union(one, other)
        if known := parts or other_parts:
            self._parts[self._joined[one]] = known

    def nested_leaves(self, axis: Axis, outer: tuple[Axis, ...] = ()) -> Iterator[tuple[Axis, tuple[Axis, ...]]]:
        """Each leaf in order, with the factors that repeat it."""
        parts = self._parts_of(axis)
        if parts is None:
            yield self._joined[axis], outer
            return
        yield from self.nested_leaves(parts.first, outer)
        yield from self.nested_leaves(parts.second, (*outer, parts.first) if parts.is_product else outer)

    def leaves(self, axis: Axis) -> list[Axis]:
        return [leaf for leaf, _ in self.nested_leaves(axis)]

    def whole_leaves(self, axis: Axis) -> list[Axis]:
        """The leaves in which every element of the axis has an index."""
        parts = self._parts_of(axis)
        if parts is None:
            return [self._joined[axis]]
        return [*self.whole_leaves(parts.first), *self.whole_leaves(parts.second)] if parts.is_product else []

    def positions(self, axis: Axis, leaf: Axis) -> Tensor:
        """Each element's index in a leaf, or -1 where it has none."""
        parts = self._parts_of(axis)
        if parts is None:
            return torch.arange(axis.size) if self._joined[axis] is self._joined[leaf] else torch.full([axis.size], -1)
        first, second = self.positions(parts.first, leaf), self.positions(parts.second, leaf)
        return torch.maximum(first[:, None], second).flatten() if parts.is_product else torch.cat([first, second])

    def size_with(self, axis: Axis, leaf_sizes: dict[Axis, int]) -> int:
        parts = self._parts_of(axis)
        if parts is None:
            return leaf_sizes.get(self._joined[axis], axis.size)
        first, second = self.size_with(parts.first, leaf_sizes), self.size_with(parts.second, leaf_sizes)
        return first * second if parts.is_product else first + second
