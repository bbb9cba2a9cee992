"""Run a graph on all batches, one stretch of it at a time, so that only that stretch's weights and sums are held."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map_only

from fxcompress.formats.packing import CPU
from fxcompress.graph.constants import Constants
from fxcompress.graph.nodes import changes_after, is_written
from fxcompress.graph.observe import AllSeen, Observed, Observers, Taps
from fxcompress.graph.prediction import example_size
from fxcompress.graph.tracing import copies

STAGE_BYTES = 64 << 20
"""A stage ends at the first narrow place after it holds this much."""

_NEIGHBOURS = 4
"""A place is narrow if none within this many layers is narrower. In a transformer, that is between two sublayers."""

Values = dict[Node, Any]


def _example_bytes(node: Node) -> int:
    tensors = (each for each in tree_leaves(node.meta.get("val")) if isinstance(each, Tensor))
    return sum(torch.Size(map(example_size, each.shape)).numel() * each.itemsize for each in tensors)


def _stage_ends(held: Mapping[int, int], live: Sequence[int]) -> list[int]:
    """From the bytes that each layer adds to its stage, and the bytes that are live after each node, by position."""
    layers = sorted(position for position in held if position < len(live))
    gaps = [min(range(start, stop), key=live.__getitem__) for start, stop in itertools.pairwise(layers)]
    ends, total = list[int](), 0
    for number, gap in enumerate(gaps):
        total += held[layers[number]]
        nearby = gaps[max(0, number - _NEIGHBOURS) : number + _NEIGHBOURS + 1]
        if total >= STAGE_BYTES and live[gap] <= min(live[each] for each in nearby):
            ends, total = [*ends, gap + 1], 0
    return [*ends, len(live)]


class Staged(Observed):
    """`held` gives the bytes that each layer adds to a stage."""

    def __init__(
        self,
        module: GraphModule,
        constants: Constants,
        observers: Observers,
        taps: Taps,
        masks: Observers,
        held: Mapping[Node, int],
        device: torch.device,
    ) -> None:
        super().__init__(module, constants, observers, taps, masks, device)
        self._rehearses, self._originals, nodes = False, list(module.graph.nodes), list(self.graph.nodes)
        self._inputs = self.graph.find_nodes(op="placeholder")
        self._nodes = nodes[: nodes.index(self._last) + 1] if self._last else []
        self._lazy = {node for node in self._nodes if node.op == "get_attr" and not is_written(node)}
        last_use = {each: at for at, node in enumerate(self._nodes) for each in (node, *node.all_input_nodes)}
        self._dying: list[list[Node]] = [[] for _ in self._nodes]
        for node in last_use.keys() - self._lazy - {self._inputs[position] for position in self._masks}:
            self._dying[last_use[node]].append(node)
        made = (0 if node in self._lazy else _example_bytes(node) for node in self._nodes)
        freed = (sum(map(_example_bytes, each)) for each in self._dying)
        live = list(itertools.accumulate(new - old for new, old in zip(made, freed, strict=True)))
        self.ends = _stage_ends({at: held[node] for at, node in enumerate(self._originals) if node in held}, live)
        self._weights: Values = {}

    def start(self, tensors: Sequence[Tensor]) -> Values:
        return dict(zip(self._inputs, copies(tensors, self._device), strict=True))

    def advance(self, values: Values, stage: int) -> Values:
        """The values of one batch after a stage, from those before it. They wait on the CPU."""
        start, stop = [0, *self.ends][stage : stage + 2]
        self.env = self._moved(values, self._device, start)
        self.show_masks({position: self.env[self._inputs[position]] for position in self._masks})
        with contextlib.suppress(AllSeen):
            for node, dying in zip(self._nodes[start:stop], self._dying[start:stop], strict=True):
                if node not in self._lazy:
                    self.env[node] = self.run_node(node)
                for each in dying:
                    del self.env[each]
        values, self.env = self.env, {}
        return self._moved(values, CPU, stop) if stop < len(self._nodes) else {}

    def _moved(self, values: Values, device: torch.device, position: int) -> Values:
        if self._device == CPU or not position:
            return values
        # A copy would part a tensor from its views, which matters if one of them is written to.
        stay = {node for node in values if changes_after(node, self._nodes[position - 1])}
        return {
            node: each if node in stay else tree_map_only(Tensor, lambda x: x.to(device), each)
            for node, each in values.items()
        }

    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        return next(self.env[node] for node in self._inputs if node.target == target)

    def map_nodes_to_values(self, args: Any, n: Node) -> Any:
        def value(node: Node) -> Any:
            if node in self._lazy and node not in self._weights:
                self._weights[node] = self.run_node(node)
            return (self._weights if node in self._lazy else self.env)[node]

        return torch.fx.map_arg(args, value)

    def end_stage(self, stage: int) -> list[Node]:
        """Free its weights. Returns the nodes that no batch will come to again."""
        self._weights.clear()
        return self._originals[: self.ends[stage]] if stage + 1 < len(self.ends) else self._originals
