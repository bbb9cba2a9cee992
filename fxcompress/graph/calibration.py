"""The first graphs of a model with the data for them, for passes that go through that data more than once."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.graph.calls import Call
from fxcompress.graph.capture import Captured
from fxcompress.graph.constants import Constants
from fxcompress.graph.observe import Observed, Observers
from fxcompress.graph.padding import Padding

Tracker = Callable[[Iterable[Any], str], Iterable[Any]]
"""Shows the progress of a loop."""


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

    def observe(self, observers: Observers, description: str) -> None:
        if not observers or self._batches is None:
            return
        runs = []
        for graph in self.graphs:
            masks = self._paddings[graph.module.graph].observers
            own = [*masks, *(node for node in observers if node.graph is graph.module.graph)]
            watching = {node: [*masks.get(node, ()), *observers.get(node, ())] for node in own}
            runs.append((graph.signature(), Observed(graph.module, self._constants, watching, {}, self.device)))
        for call in self.track(self._batches, description):
            next(run for signature, run in runs if signature.accepts(call.structure, call.leaves)).observe(call.leaves)
