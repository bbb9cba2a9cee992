"""The result of the analysis: each set of rows that layers make, with all that must shrink along with it."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import networkx
import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.axes.factors import Axis, Factors
from fxcompress.graph.axes.flow import Flow, Mark, Pin, Shape, Weighted
from fxcompress.graph.nodes import module_of

_LONGEST_PATH = 5


@dataclass(eq=False)
class Group:
    """One leaf. Where `outer` leaves repeat it, each repetition is a family that keeps its own, equally many, indices.

    The query heads that share a key head are such a family, and so is one group of a convolution.
    """

    leaf: Axis
    outer: tuple[Axis, ...] = ()
    producers: list[Weighted] = field(default_factory=list)
    consumers: list[Weighted] = field(default_factory=list)
    marks: set[Mark] = field(default_factory=set)
    pin: Pin | None = None

    @property
    def families(self) -> int:
        return math.prod(axis.size for axis in self.outer)

    @property
    def units(self) -> int:
        return self.families * self.leaf.size

    def units_along(self, factors: Factors, shape: Shape, dimension: int) -> Tensor:
        """The unit of each index of one dimension, or -1, in a form that broadcasts against the tensor."""

        def spread(leaf: Axis) -> Tensor:
            at = next(at for at in range(dimension, -1, -1) if leaf in factors.leaves(shape[at]))
            return factors.positions(shape[at], leaf).view(-1, *[1] * (len(shape) - 1 - at))

        own, family = spread(self.leaf), torch.tensor(0)
        for leaf in self.outer:
            family = family * leaf.size + spread(leaf)
        return torch.where(own < 0, -1, family * self.leaf.size + own)


class Groups:
    def __init__(self, flow: Flow) -> None:
        self._flow, factors = flow, flow.factors
        self._leaves = functools.cache(factors.leaves)
        self.by_leaf: dict[Axis, Group] = {}
        for layer in flow.layers:
            for leaf in dict.fromkeys(self._leaves(layer.outputs)):
                self._group(leaf).producers.append(layer)
            for leaf in dict.fromkeys(self._leaves(layer.inputs) if layer.inputs else ()):
                self._group(leaf).consumers.append(layer)
        for axis, mark in flow.marks:
            for leaf in self._leaves(axis):
                self._group(leaf).marks.add(mark)
        self._pins: dict[Axis, list[Pin]] = defaultdict(list)
        for pin in flow.pins:
            for leaf in self._leaves(pin.axis):
                self._add_pin(leaf, pin)
        self._outer = self._find_outer()
        for leaf, outer in self._outer.items():
            if (group := self.by_leaf.get(leaf)) and group.producers:
                made = self._leaves(group.producers[0].outputs)
                group.outer = tuple(dict.fromkeys(each for each in outer if each in made and each is not leaf))

    def _group(self, leaf: Axis) -> Group:
        return self.by_leaf.get(leaf) or self.by_leaf.setdefault(leaf, Group(leaf))

    def _add_pin(self, leaf: Axis, pin: Pin) -> None:
        group = self._group(leaf)
        group.pin = group.pin or pin
        self._pins[leaf].append(pin)

    def _shapes(self) -> Iterator[tuple[Node, Shape]]:
        for node, shapes in self._flow.shapes.items():
            yield from ((node, shape) for shape in (shapes if isinstance(shapes, list) else [shapes]) if shape)

    def _find_outer(self) -> dict[Axis, list[Axis]]:
        """A leaf is outer to another if it comes first in every tensor that has the other."""
        factors, found = self._flow.factors, dict[Axis, list[Axis]]()
        for shape, node in {shape: node for node, shape in self._shapes()}.items():
            for at, axis in enumerate(shape):
                for leaf, repeating in factors.nested_leaves(axis):
                    if any(leaf in self._leaves(each) for each in repeating):
                        self._add_pin(leaf, Pin(leaf, node, "it is multiplied by itself"))
                    before = [whole for each in (*shape[:at], *repeating) for whole in factors.whole_leaves(each)]
                    found[leaf] = [each for each in found.get(leaf, before) if each in before and each.size > 1]
        return found

    def may_vary(self, leaf: Axis, outer: set[Axis]) -> bool:
        """Whether a leaf may keep other indices for each index of these."""
        return outer.issubset(self._outer.get(leaf, outer))

    def candidates(self) -> list[Group]:
        """In the order of the graph. Of the factors of one product, only the innermost that is free is offered."""
        made = [group for group in self.by_leaf.values() if group.producers and group.leaf.size > 1]
        made = [group for group in made if not (group.pin and Mark.HEAD_SIZE in group.marks)]
        offered = []
        for group in made:
            related = [
                self.by_leaf[each]
                for leaf, repeating in self._flow.factors.nested_leaves(group.producers[0].outputs)
                for outer in (each for axis in repeating for each in self._leaves(axis))
                for each in ([leaf] if outer is group.leaf else [outer] if leaf is group.leaf and group.pin else [])
            ]
            is_beside_heads = (
                group.pin and Mark.HEAD not in group.marks and any(Mark.HEAD in each.marks for each in related)
            )
            if not is_beside_heads and all(each.pin or each.leaf.size == 1 or not each.consumers for each in related):
                offered.append(group)
        return offered

    def reason(self, leaf: Axis, start: Node) -> str:
        """The nearest pin, and the way from `start` to it."""
        carriers = {node for node, shape in self._shapes() if any(leaf in self._leaves(axis) for axis in shape)}
        pins = {pin.node: pin for pin in reversed(self._pins[leaf])}
        nodes = carriers | pins.keys() | {start}
        ways = networkx.Graph((each, node) for node in nodes for each in node.all_input_nodes if each in nodes)
        ways.add_node(start)
        paths = networkx.single_source_shortest_path(ways, start)
        reached = [node for node in pins if node in paths]
        end = min(reached, key=lambda node: len(paths[node])) if reached else next(iter(pins))
        return f"{pins[end].reason} ({_describe(paths.get(end, [start, end]))})"


def _describe(path: Sequence[Node]) -> str:
    names = [(module_of(node) or node.name) if node.op == "call_function" else node.name for node in path]
    steps = [name for at, name in enumerate(names) if names[at - 1 : at] != [name]]
    if len(steps) > _LONGEST_PATH:
        steps[_LONGEST_PATH // 2 : -(_LONGEST_PATH // 2)] = ["..."]
    return " > ".join(steps)
