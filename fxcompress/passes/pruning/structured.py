"""Cut neurons, heads and channels out of a model's tensors and graphs.

The first graphs decide what each axis keeps. A later graph is analysed against the same axes, and cut in the same way.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fxcompress.errors import CaptureError
from fxcompress.graph.axes.analysis import analyse
from fxcompress.graph.axes.cutting import Cut, Cuts, Masks, cut, cut_graph, same_masks, uncut
from fxcompress.graph.axes.factors import Axis
from fxcompress.graph.axes.flow import Flow
from fxcompress.graph.axes.groups import Group, Groups
from fxcompress.graph.caches import CacheSizes, cache_outputs
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.capture import Captured
from fxcompress.graph.constants import Constants, View, as_constant
from fxcompress.graph.editing import Editor
from fxcompress.graph.examples import resized
from fxcompress.graph.nodes import arguments, attributes, operands
from fxcompress.passes.ledger import Ledger
from fxcompress.passes.pruning.choosing import Choice
from fxcompress.steps import Prune


def _restore(constants: Constants, key: str, masks: Masks, shape: torch.Size) -> Tensor:
    return uncut(constants.value(key).detach(), masks, shape)


def _refusal(what: str, reason: str) -> CaptureError:
    return CaptureError(
        f"This call cannot do without the pruned {what}: {reason}. Put a call like it among the calibration "
        "batches or make it the example, and they will be kept."
    )


def flow_of(graphs: Sequence[Captured]) -> Flow:
    flow = Flow()
    for graph in graphs:
        analyse(graph.module.graph, flow, free_outputs=cache_outputs(graph.arguments, graph.outputs))
    return flow


class Cutter:
    def __init__(self, steps: Sequence[Prune], ledger: Ledger) -> None:
        self._steps, self._ledger, self._constants = steps, ledger, ledger.constants
        self._flow = Flow()
        self._cuts: list[Cut] = []
        self._descriptions: dict[Axis, str] = {}
        self.masks: dict[str, Masks] = {}
        """How each constant that a graph reads was cut. One that stays whole has none."""
        self.keys: dict[str, str] = {}
        """The cut form of each constant that has one."""
        self._shifts: dict[View, Tensor] = {}
        self.caches = CacheSizes()

    def decide(self, data: Calibration) -> None:
        flow = flow_of(data.graphs)
        choice = Choice(flow, self._steps, self._ledger, data)
        cuts = Cuts(flow.factors, choice.cuts)
        for key, whole in choice.refitted():
            self._cut_constant(key, whole, cuts.masks(flow.constants[key]))
        entries = choice.entries()
        self._ledger.entries += entries.values()
        # Nothing that is kept refers to the graphs.
        self._flow, self._shifts = Flow(flow.factors, flow.constants), choice.shifts
        self._cuts = [Cut(Group(group.leaf, group.outer), kept) for group, kept in choice.cuts]
        self._descriptions = {group.leaf: f"{entry.unit} of {entry.name!r}" for group, entry in entries.items()}

    def _cut_constant(self, key: str, whole: Tensor, masks: Masks) -> None:
        self.keys[key] = new = self._constants.derive(key, cut(whole, masks), "cut")
        self._ledger.note(new, key, whole.shape, f"cut from {'x'.join(map(str, whole.shape))}")
        self._ledger.restorers[key] = functools.partial(_restore, self._constants, new, masks, whole.shape)

    def apply(self, graph: Captured) -> None:
        if not self._cuts:
            return
        flow, [output] = self._flow.continued(), graph.module.graph.find_nodes(op="output")
        results = operands(output)[0]
        analyse(graph.module.graph, flow, self.caches.shrunk_inputs(graph.arguments), range(len(results)))
        self._check_axes(flow)
        cuts = Cuts(flow.factors, self._cuts)
        self._cut_constants({key: cuts.masks(flow.constants[key]) for key in attributes(graph.module)})
        for position, path in cache_outputs(graph.arguments, graph.outputs).items():
            self.caches.note(path, [(axis.size, cuts.size(axis)) for axis in flow.of(results[position])])
        inputs = zip(map(flow.of, graph.module.graph.find_nodes(op="placeholder")), graph.example, strict=True)
        graph.example = [
            resized(each, [*map(cuts.size, axes)]) if cuts.changes(axes) else each for axes, each in inputs
        ]
        weights = {layer: as_constant(arguments(layer.node)["weight"], self._constants) for layer in flow.layers}
        editor = Editor(graph.module, self._constants)
        cut_graph(editor, flow, cuts, self.keys)
        for layer, weight in weights.items():
            if weight and weight.view in self._shifts:
                shift = self._shifts[weight.view][cuts.mask((layer.outputs,), 0)]
                self._ledger.shift_bias(editor, layer.node, shift)
        editor.finish()

    def _check_axes(self, flow: Flow) -> None:
        """A graph must let each cut axis shrink just as the first graphs did."""
        groups, factors, seen = Groups(flow), flow.factors, set()
        for group, _ in self._cuts:
            leaf, *others = factors.leaves(group.leaf)
            now = groups.by_leaf.get(leaf)
            if now and now.pin:
                raise _refusal(self._descriptions[group.leaf], groups.reason(leaf, now.pin.node))
            outer = {each for axis in group.outer for each in factors.leaves(axis)}
            if others or leaf in seen or len(outer) != len(group.outer) or not groups.may_vary(leaf, outer):
                raise _refusal(self._descriptions[group.leaf], "it divides or joins them in another way")
            seen.add(leaf)

    def _cut_constants(self, wanted: dict[str, Masks]) -> None:
        for key, masks in wanted.items():
            if not same_masks(masks, self.masks.get(key, masks)):
                raise _refusal("units", f"it cuts {self._constants.names[key][0]} in another way than an earlier call")
        self.masks |= wanted
        for key, masks in wanted.items():
            if masks and key not in self.keys:
                self._cut_constant(key, self._constants.value(key).detach(), masks)
