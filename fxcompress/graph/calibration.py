"""The first graphs of a model with the data for them, for passes that go through that data more than once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.calls import Call
from fxcompress.graph.capture import Captured
from fxcompress.graph.constants import Constants
from fxcompress.graph.observe import Observed, Observers
from fxcompress.graph.padding import Padding
from fxcompress.graph.sensitivity import Sensitivity

_DIFFERENTIATED_BATCHES, _DIFFERENTIATED_ELEMENTS = 8, 4096

Tracker = Callable[[Iterable[Any], str], Iterable[Any]]
"""Shows the progress of a loop."""


def _first_few(batches: Iterable[Call]) -> Iterator[Call]:
    """More of them, if they are short."""
    elements = 0
    for count, call in enumerate(batches):
        if count >= _DIFFERENTIATED_BATCHES and elements >= _DIFFERENTIATED_ELEMENTS:
            return
        elements += max((tensor.numel() for tensor in call.leaves), default=0)
        yield call


class Calibration:
    def __init__(
        self,
        graphs: list[Captured],
        batches: Iterable[Call] | None,
        constants: Constants,
        device: torch.device,
        track: Tracker,
    ) -> None:
        self.graphs, self.device, self.track = graphs, device, track
        self._batches, self._constants = batches, constants
        self._paddings = {graph.module.graph: Padding(graph) for graph in graphs}

    @property
    def has_batches(self) -> bool:
        return self._batches is not None

    def real_rows(self, node: Node, value: Tensor) -> Tensor:
        """For an observer: the vectors along the last axis of a node's value, without those of padding."""
        return self._paddings[node.graph].real_rows(node, value)

    def _run(self, runs: Sequence[Observed], batches: Iterable[Call], description: str) -> None:
        signatures = [graph.signature() for graph in self.graphs]
        for call in self.track(batches, description):
            taking = (
                run for each, run in zip(signatures, runs, strict=True) if each.accepts(call.structure, call.leaves)
            )
            next(taking).observe(call.leaves)

    def observe(self, observers: Observers, description: str) -> None:
        if not observers or self._batches is None:
            return
        runs = []
        for graph in self.graphs:
            masks = self._paddings[graph.module.graph].observers
            own = [*masks, *(node for node in observers if node.graph is graph.module.graph)]
            watching = {node: [*masks.get(node, ()), *observers.get(node, ())] for node in own}
            runs.append(Observed(graph.module, self._constants, watching, {}, self.device))
        self._run(runs, self._batches, description)

    def sensitivities(self, layers: Mapping[Node, int]) -> dict[Node, Tensor]:
        """For each output channel of the layers that the result depends on. `layers` gives the channels' dimension."""
        if not layers or self._batches is None:
            return {}
        paddings = zip(self.graphs, self._paddings.values(), strict=True)
        runs = [Sensitivity(graph, layers, padding, self._constants, self.device) for graph, padding in paddings]
        self._run(runs, _first_few(self._batches), "Weighing layers")
        return {node: sums for run in runs for node, sums in run.sums.items()}
