"""Graphs of a model with the data for them, for passes that go through that data more than once."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxcompress.formats.packing import CPU
from fxcompress.graph.calls import Call
from fxcompress.graph.capture import Captured
from fxcompress.graph.constants import Constants
from fxcompress.graph.observe import Observed, Observers, Taps, probes
from fxcompress.graph.padding import Padding
from fxcompress.graph.sensitivity import Sensitivity
from fxcompress.graph.spool import Spool
from fxcompress.graph.stages import Staged, Values

_DIFFERENTIATED_BATCHES, _DIFFERENTIATED_ELEMENTS = 8, 4096

Run = TypeVar("Run", bound=Observed)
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
        batches: Spool | None,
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

    def probe(self, call: Call, observers: Observers, taps: Mapping[Graph, Taps]) -> None:
        """Without batches, the observers see the example, and made-up inputs."""
        runs = self._watching(Observed, observers, taps)
        for run, _ in self._taking(runs, [call]):
            run.observe(call.leaves)
        for tensors in probes(self.graphs[0]) if observers else ():
            # Made-up inputs may be too long for the model, or break its own checks. The example has been seen anyway.
            with contextlib.suppress(IndexError, RuntimeError):
                return runs[0].observe(tensors, may_fail=True)

    def _taking(self, runs: Sequence[Run], batches: Iterable[Call]) -> Iterator[tuple[Run, Call]]:
        pairs = [(graph.signature(), run) for graph, run in zip(self.graphs, runs, strict=True)]
        for call in batches:
            yield next(run for signature, run in pairs if signature.accepts(call.structure, call.leaves)), call

    def _run(self, runs: Sequence[Observed], batches: Iterable[Call], description: str) -> None:
        for run, call in self._taking(runs, self.track(batches, description)):
            run.observe(call.leaves)

    def _watching(self, kind: Callable[..., Run], observers: Observers, taps: Mapping[Graph, Taps]) -> list[Run]:
        runs = []
        for module in (graph.module for graph in self.graphs):
            own, masks = (
                {node: each for node, each in observers.items() if node.graph is module.graph},
                self._paddings[module.graph].observers,
            )
            runs.append(kind(module, self._constants, own, taps.get(module.graph, {}), masks, device=self.device))
        return runs

    def observe(self, observers: Observers, description: str) -> None:
        if observers and self._batches is not None:
            self._run(self._watching(Observed, observers, {}), self._batches, description)

    def stream(
        self, observers: Observers, taps: Mapping[Graph, Taps], held: Mapping[Node, int]
    ) -> Iterator[list[Node]]:
        """Observe in stages. After each but the last, this gives the nodes that all batches have passed."""
        if self._batches is None or not (observers or any(taps.values())):
            return
        runs = self._watching(functools.partial(Staged, held=held), observers, taps)
        # The graphs keep pace with each other, because a weight waits for its calls in all of them.
        stages = [(run, stage) for run in runs for stage in range(1, len(run.ends))]
        stages.sort(key=lambda each: each[1] / len(each[0].ends))
        waiting: dict[Staged, list[Values]] = {run: [] for run in runs}
        rounds = 1 + max(len(run.ends) - 1 for run in runs)
        ticks = iter(self.track(range(rounds * len(self._batches)), "Calibrating"))
        for run, call in self._taking(runs, self._batches):
            next(ticks, None)
            waiting[run] += filter(None, [run.advance(run.start(call.leaves), 0)])
        passed = [node for run in runs for node in run.end_stage(0)]
        for run, stage in stages:
            yield passed
            for number, values in enumerate(waiting[run]):
                next(ticks, None)
                waiting[run][number] = run.advance(values, stage)
            passed = run.end_stage(stage)
        deque(ticks, maxlen=0)

    def sensitivities(self, layers: Mapping[Node, int]) -> dict[Node, Tensor]:
        """For each output channel of the layers that the result depends on. `layers` gives the channels' dimension."""
        if not layers or self._batches is None:
            return {}
        paddings = zip(self.graphs, self._paddings.values(), strict=True)
        device = self.device if self._constants.on_the_gpu else CPU  # a gradient needs all weights at once
        runs = [Sensitivity(graph, layers, padding, self._constants, device) for graph, padding in paddings]
        self._run(runs, _first_few(self._batches), "Weighing layers")
        return {node: sums for run in runs for node, sums in run.sums.items()}
