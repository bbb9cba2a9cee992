"""The stages of pruning, in order. Each is decided on graphs that the ones before have already cut."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol

from fxcompress.formats.pruned import SparseFormat
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.calls import Call
from fxcompress.graph.capture import Captured
from fxcompress.graph.source import Source
from fxcompress.passes.ledger import Ledger
from fxcompress.passes.pruning.depth import Dropper
from fxcompress.passes.pruning.sparse import Thinner
from fxcompress.passes.pruning.structured import Cutter
from fxcompress.plan import Plan
from fxcompress.report import Layer, Pruned
from fxcompress.steps import KeepLayers, Prune


class Stage(Protocol):
    def decide(self, data: Calibration) -> None: ...

    def apply(self, graph: Captured) -> None: ...


class Pruner:
    """The order of calls is `decide` once, `apply` for each later graph, and `release` after each build.

    `in_pieces` is for graphs that each show only a part of the model. Then every build decides.
    """

    def __init__(self, plan: Plan, source: Source, ledger: Ledger, in_pieces: bool = False) -> None:
        self._in_pieces = in_pieces
        self._constants, self._ledger = source.constants, ledger
        depth = [step for step in plan.steps if isinstance(step, KeepLayers)]
        structured = [step for step in plan.steps if isinstance(step, Prune) and not step.is_sparse]
        sparse = [step for step in plan.steps if isinstance(step, Prune) and step.is_sparse]
        self.dropper, self.cutter = Dropper(depth, self._ledger, source.model), Cutter(structured, self._ledger)
        stages: list[tuple[Stage, object]] = [(self.dropper, depth), (self.cutter, structured)]
        stages.append((Thinner(sparse, self._ledger, in_pieces), sparse))
        self._stages = [stage for stage, steps in stages if steps]
        self._decided = 0

    @property
    def is_decided(self) -> bool:
        return self._decided == len(self._stages)

    def decide(self, data: Calibration) -> None:
        for position, stage in enumerate(self._stages):
            if position == self._decided:  # an earlier attempt may have got this far, and then failed
                stage.decide(data)
                self._decided += 1
            for graph in data.graphs:
                stage.apply(graph)
        if self._in_pieces:
            self._decided = 0

    def widened(self, call: Call) -> Call:
        return self.cutter.caches.widened(call)

    def apply(self, graph: Captured) -> None:
        for stage in self._stages:
            stage.apply(graph)

    def release(self, still_read: Collection[str]) -> None:
        self.dropper.give_up_weights()
        self._ledger.release(still_read)

    @property
    def entries(self) -> tuple[Pruned, ...]:
        return tuple(self._ledger.entries)

    def layers(self, found: Iterable[tuple[str, Layer]]) -> Iterator[Layer]:
        """In the model's order, with what took a weight's place standing for it."""
        tensors, origins = self._constants.tensors, self._constants.origins
        order = {key: position for position, key in enumerate(tensors)}
        for key, layer in sorted(found, key=lambda each: order[origins.get(each[0], each[0])]):
            if key in self.dropper.lost:
                yield layer.model_copy(update={"bytes": 0, "reason": None, "pruning": "dropped with its block"})
            elif key in self._ledger.restorers and self._constants.is_released(key) and not layer.format:
                continue
            elif note := self._ledger.notes.get(key):
                yield _annotated(layer, note, layer.original_bytes / tensors[key].nbytes)
            else:
                yield layer


def _annotated(layer: Layer, note: Mapping[str, Any], share: float) -> Layer:
    """`share` is the part of the noted tensor that this layer is."""
    errors = [error for error in (layer.error, note.get("error")) if error is not None]
    fields = {
        **note,
        "methods": (*note.get("methods", ()), *layer.methods),
        "original_bytes": round(note["original_bytes"] * min(1, share)),
        "error": math.hypot(*errors) if errors else None,
    }
    if "sparsity" not in note:
        return layer.model_copy(update=fields)
    sparse = SparseFormat.parse(note["sparsity"])
    fields |= {"shape": (sparse.rows, sparse.columns), "original_bytes": note["original_bytes"]}
    if layer.format and "pruned_linear" not in layer.ops:
        fields |= {
            "sparsity": None,
            "dtype": None,
            "pruning": f"{note['pruning']}, stored dense since that is faster or smaller",
        }
    else:
        fields |= {"ops": ("pruned_linear",), "bytes": layer.bytes + sparse.index_bytes}
    return layer.model_copy(update=fields)
