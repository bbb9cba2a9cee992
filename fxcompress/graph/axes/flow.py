"""What is known so far of the axes of one or more graphs. The rules for single ops add to it."""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from fxcompress.graph.axes.factors import Axis, Factors, Mismatch
from fxcompress.graph.nodes import arguments, fake
from fxcompress.graph.prediction import Size, example_size, static_size

Shape = tuple[Axis, ...]


class Mark(enum.Enum):
    HEAD = enum.auto()
    HEAD_SIZE = enum.auto()
    NORMALIZED = enum.auto()
    GROUP_NORMALIZED = enum.auto()
    RESIDUAL = enum.auto()


class Pin(NamedTuple):
    axis: Axis
    node: Node
    reason: str


class Weighted(NamedTuple):
    """A linear layer, a convolution or an embedding."""

    node: Node
    inputs: Axis | None
    """None where each output channel comes from one input channel, or from an index."""
    outputs: Axis


class Flow:
    def __init__(self, factors: Factors | None = None, constants: dict[str, Shape] | None = None) -> None:
        self.factors, self.constants = factors or Factors(), constants or {}
        self.shapes: dict[Node, Any] = {}
        """A `Shape` for a tensor, and a list of them for several."""
        self.pins: list[Pin] = []
        self.marks: list[tuple[Axis, Mark]] = []
        self.layers: list[Weighted] = []
        self.literals: dict[Node, dict[str, Any]] = {}
        """The arguments that spell the size of an axis, or of each in a list."""
        self.respellings: dict[Node, Callable[[], None]] = {}
        """What to do first to a call whose arguments cannot spell its new sizes."""
        self.selections: list[tuple[Node, str, int, Axis]] = []
        """A call, its argument and a dimension of that, which stays whole and is indexed by what an axis keeps."""
        self.sequences: dict[Node, Axis] = {}
        """Calls whose result stays whole in the same way."""

    def continued(self) -> "Flow":
        """A flow for more graphs of the same model, which leaves this one as it is."""
        return Flow(self.factors.copy(), dict(self.constants))

    def fresh(self, node: Node, size: Size) -> Axis:
        axis = Axis(example_size(size), static_size(size) is None)
        if axis.is_dynamic:
            self.pin(node, "its size follows the input's", [axis])
        return axis

    def fresh_like(self, node: Node, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.fresh_like(node, each) for each in value]
        return tuple(self.fresh(node, size) for size in value.shape) if isinstance(value, Tensor) else None

    def of(self, argument: Any) -> Shape:
        """No axes, for anything but a tensor."""
        return (self.shapes[argument] or ()) if isinstance(argument, Node) else ()

    def pin(self, node: Node, reason: str, axes: Any) -> None:
        self.pins += [Pin(axis, node, reason) for axis in tree_leaves(axes) if axis is not None]

    def mark(self, mark: Mark, axes: Iterable[Axis]) -> None:
        self.marks += [(axis, mark) for axis in axes]

    def join(self, node: Node, first: Axis, *others: Axis) -> Axis:
        for other in others:
            try:
                self.factors.join(first, other)
            except Mismatch:
                self.pin(node, "it is divided in two ways that do not fit together", [first, other])
        return first

    def broadcast(self, node: Node, sizes: Sequence[Size], shapes: Sequence[Shape]) -> Shape:
        """The axes of a result of these sizes, to which the shapes are broadcast."""
        axes = []
        for position, size in enumerate(sizes, -len(sizes)):
            met = [shape[position] for shape in shapes if len(shape) >= -position]
            met = [axis for axis in met if axis.size != 1 or example_size(size) == 1]
            axes.append(self.join(node, *met) if met else self.fresh(node, size))
        return tuple(axes)

    def pinned(self, node: Node, reason: str, size: Size) -> Axis:
        axis = self.fresh(node, size)
        self.pin(node, reason, [axis])
        return axis

    def first(self, node: Node) -> Shape:
        """The axes of the first argument."""
        return self.of(node.args[0])

    def dimensions(self, node: Node, name: str = "dim") -> list[int]:
        """Those of the first argument that another argument names. None stands for all."""
        given, count = arguments(node).get(name), fake(node.all_input_nodes[0]).ndim
        listed = [given] if isinstance(given, int) else given or range(count)
        return sorted({dimension % max(1, count) for dimension in listed}) if count else []


Rule = Callable[[Flow, Node], Any]
RULES: dict[Any, Rule] = {}


def follows(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule that gives the axes of an ATen op's result. It may raise `Mismatch` to pin them all."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys((getattr(torch.ops.aten, name) for each in names for name in each.split()), rule))
        return rule

    return register
