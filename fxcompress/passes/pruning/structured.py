"""Cut neurons, heads and channels out of a model.

The first graphs decide what each axis keeps. A later graph is analysed against the same axes, and cut in the same way.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fxcompress.algorithms.budgets import Offer, kernel_multiple, rounded_share, shared_counts
from fxcompress.algorithms.removal import Ranking, refit
from fxcompress.errors import CaptureError
from fxcompress.graph.axes.analysis import analyse
from fxcompress.graph.axes.cutting import Cut, Cuts, cut, cut_graph, uncut
from fxcompress.graph.axes.factors import Axis
from fxcompress.graph.axes.flow import Flow, Mark
from fxcompress.graph.axes.groups import Group, Groups
from fxcompress.graph.caches import cache_inputs, cache_outputs
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.calls import Call
from fxcompress.graph.capture import Captured, resized
from fxcompress.graph.constants import View, as_constant
from fxcompress.graph.editing import Editor
from fxcompress.graph.nodes import arguments, operands
from fxcompress.graph.structure import rebuild
from fxcompress.passes.pruning.ledger import Ledger
from fxcompress.passes.pruning.scores import Scorer
from fxcompress.passes.pruning.sites import Site, find_sites, measure, weigh
from fxcompress.passes.pruning.units import assign, layer_names
from fxcompress.report import Pruned
from fxcompress.steps import Prune


def _positions(paths: Sequence[str | None]) -> set[int]:
    return {position for position, path in enumerate(paths) if path is not None}


class Cutter:
    def __init__(self, steps: Sequence[Prune], ledger: Ledger) -> None:
        self._steps, self._ledger, self._constants = steps, ledger, ledger.constants
        self._flow = Flow()
        self._cuts: list[Cut] = []
        self._names: dict[Axis, str] = {}
        self._keys: dict[str, str] = {}
        """The cut form of each constant. One that a graph reads whole stands for itself."""
        self._shifts: dict[View, Tensor] = {}
        self._cache_sizes: dict[str, dict[int, tuple[int, int]]] = {}
        """For each tensor of a cache, the dimensions that shrink, with their sizes before and after."""

    def decide(self, data: Calibration) -> None:
        flow = Flow()
        for graph in data.graphs:
            analyse(graph.module.graph, flow, free_outputs=_positions(cache_outputs(graph.arguments, graph.outputs)))
        groups, sites = Groups(flow), find_sites(data.graphs, self._constants)
        steps = assign(groups.candidates(), self._steps, self._constants)
        scorers = {group: Scorer(group, flow.factors, sites, data.device) for group in steps if not group.pin}
        scorers = {group: scorer for group, scorer in scorers.items() if scorer.readers}
        reads = [(site, steps[group]) for group, scorer in scorers.items() for site in scorer.readers]
        weigh([site for site, step in reads if step.weighs_layers], data)
        measure(dict.fromkeys(site for site, step in reads if step.uses_data), data)
        rankings = {group: _ranking(group, steps[group], scorers[group]) for group in data.track(scorers, "Ranking")}
        for step in self._steps:
            mine = [group for group in scorers if steps[group] is step]
            for group, count in zip(mine, _counts(step, mine, rankings, scorers), strict=True):
                if count < group.leaf.size:
                    kept = torch.ones(group.units, dtype=torch.bool)
                    kept[rankings[group].units[: group.leaf.size - count]] = False
                    self._cuts.append(Cut(group, kept))
        reading = {site: axis for group, _ in self._cuts for site, axis in scorers[group].readers.items()}
        refitted = {site for group, _ in self._cuts if steps[group].refit for site in scorers[group].readers}
        errors = self._refit(flow, reading, refitted, data)
        for group, step in steps.items():
            self._record(group, step, groups, scorers.get(group), errors)
        self._flow = Flow(flow.factors, flow.constants)
        self._cuts = [Cut(Group(group.leaf, group.outer), kept) for group, kept in self._cuts]  # lets go of the graphs

    def _refit(
        self, flow: Flow, reading: Mapping[Site, Axis], refitted: set[Site], data: Calibration
    ) -> dict[Site, float]:
        """Make the cut form of every weight that loses columns."""
        cuts, by_key, errors = Cuts(flow.factors, self._cuts), defaultdict(list), {}
        for site in reading:
            by_key[site.view.key].append(site)
        for key, sites in data.track(by_key.items(), "Refitting"):
            whole = self._constants.value(key).detach().clone(memory_format=torch.contiguous_format)
            for site in (site for site in sites if site.moments):
                old, geometry = site.matrices(data.device), site.geometry
                kept = cuts.mask((reading[site],), 0).repeat_interleave(geometry.columns_per_channel)
                kept, is_refitted = kept.view(len(old), -1).to(data.device), site in refitted and not site.obstacle
                new, is_shifted = old * kept[:, None], is_refitted and site.takes_shift
                if is_refitted:
                    hessians = (site.moments.hessian(number, is_shifted) for number in range(len(old)))
                    new = torch.stack(list(map(refit, old, hessians, kept)))
                    site.view.of(whole).copy_(geometry.weight(new, site.view.shape))
                if is_shifted:
                    self._shifts[site.view] = site.shift(old, new)
                errors[site], site.moments = site.error(old, new, is_shifted), None
            self._cut_constant(key, whole, flow, cuts)
        return errors

    def _cut_constant(self, key: str, whole: Tensor, flow: Flow, cuts: Cuts) -> None:
        masks = cuts.masks(flow.constants[key])
        self._keys[key] = new = self._constants.derive(key, cut(whole, masks), "cut")
        self._ledger.note(new, key, whole.shape, f"cut from {'x'.join(map(str, whole.shape))}")
        self._ledger.restorers[key] = functools.partial(_restore, self._ledger, new, masks, whole.shape)

    def _record(
        self, group: Group, step: Prune, groups: Groups, scorer: Scorer | None, errors: Mapping[Site, float]
    ) -> None:
        names, readers = (
            tuple(name.removesuffix(".weight") for name in layer_names(layers, self._constants))
            for layers in (group.producers, group.consumers)
        )
        kept = next((each.kept for each in self._cuts if each.group is group), None)
        entry = functools.partial(Pruned, names=names, readers=readers, unit=step.unit, count=group.units)
        if kept is None or scorer is None:
            why = "the budget keeps all" if scorer else "no layer with a constant weight reads them"
            reason = groups.reason(group.leaf, group.producers[0].node) if group.pin else why
            self._ledger.entries.append(entry(reason=reason))
            return
        self._names[group.leaf] = f"{step.unit} of {names[0]!r}"
        measured = [errors[site] for site in scorer.readers if site in errors]
        method = "second_order" if measured and step.method != "magnitude" else "magnitude"
        method += " and refit" * (step.refit and any(site in errors and not site.obstacle for site in scorer.readers))
        removed = tuple((~kept).nonzero()[:, 0].tolist())
        caveat = (
            "a norm across them now sees only the rest, which the error leaves out"
            if group.marks & {Mark.NORMALIZED, Mark.GROUP_NORMALIZED}
            else None
        )
        self._ledger.entries.append(
            entry(removed=removed, method=method, error=max(measured, default=None), reason=caveat)
        )

    def widened(self, call: Call) -> Call:
        """The call as the uncut model takes it: a cache that a cut graph made gets its heads back."""
        paths, tensors = cache_inputs(call.structure), list(call.leaves)
        for position in _positions(paths):
            shape = list(tensors[position].shape)
            for at, (before, after) in self._cache_sizes.get(str(paths[position]), {}).items():
                if shape[at : at + 1] == [before]:
                    raise CaptureError(
                        f"'{call.structure.leaf_names()[position]}' has all {before} heads of the original model, and "
                        f"the pruned one has {after}. Start from an empty cache, or from one that this module returned."
                    )
                if shape[at : at + 1] == [after]:
                    shape[at] = before
                    tensors[position] = resized(tensors[position].cpu(), shape)
        return Call(rebuild(call.structure, iter(tensors)), call.positional) if self._cache_sizes else call

    def apply(self, graph: Captured) -> None:
        if not self._cuts:
            return
        flow, [output] = self._flow.continued(), graph.module.graph.find_nodes(op="output")
        inputs = _positions([path if path in self._cache_sizes else None for path in cache_inputs(graph.arguments)])
        analyse(graph.module.graph, flow, inputs, free_outputs=range(len(operands(output)[0])))
        cuts = self._checked(flow, graph)
        for path, result in zip(cache_outputs(graph.arguments, graph.outputs), operands(output)[0], strict=True):
            if path is not None and cuts.changes(axes := flow.of(result)):
                sizes = {at: (axis.size, cuts.size(axis)) for at, axis in enumerate(axes) if cuts.changes(axis)}
                self._cache_sizes[path] = sizes
        for node, tensor in zip(graph.module.graph.find_nodes(op="placeholder"), list(graph.example), strict=True):
            graph.example = [
                resized(each, [*map(cuts.size, flow.of(node))])
                if each is tensor and cuts.changes(flow.of(node))
                else each
                for each in graph.example
            ]
        weights = {layer: as_constant(arguments(layer.node)["weight"], self._constants) for layer in flow.layers}
        cut_graph(graph.module, flow, cuts, self._keys, self._constants)
        editor = Editor(graph.module, self._constants)
        for layer, weight in weights.items():
            if weight and weight.view in self._shifts:
                shift = self._shifts[weight.view][cuts.mask((layer.outputs,), 0)]
                self._ledger.shift_bias(editor, layer.node, shift)
        editor.finish()

    def _checked(self, flow: Flow, graph: Captured) -> Cuts:
        """The cuts, if this graph lets each cut axis shrink just as the first graphs did."""
        groups, factors, seen = Groups(flow), flow.factors, set()
        for group, _ in self._cuts:
            leaf, *others = factors.leaves(group.leaf)
            now = groups.by_leaf.get(leaf)
            if now and now.pin:
                raise self._refusal(self._names[group.leaf], groups.reason(leaf, now.pin.node))
            outer = {each for axis in group.outer for each in factors.leaves(axis)}
            if others or leaf in seen or len(outer) != len(group.outer) or not groups.may_vary(leaf, outer):
                raise self._refusal(self._names[group.leaf], "it divides or joins them in another way")
            seen.add(leaf)
        cuts, first = Cuts(factors, self._cuts), Cuts(self._flow.factors, self._cuts)
        for key in (node.target for node in graph.module.graph.find_nodes(op="get_attr") if flow.shapes[node]):
            shape = flow.constants[key]
            if key in self._flow.constants and [*map(cuts.size, shape)] != [*map(first.size, shape)]:
                raise self._refusal("axes", f"it joins them to {self._constants.names[key][0]}, which is whole")
            if key not in self._keys and cuts.changes(shape):
                self._cut_constant(key, self._constants.value(key).detach(), flow, cuts)
        return cuts

    def _refusal(self, what: str, reason: str) -> CaptureError:
        return CaptureError(
            f"This call cannot do without the pruned {what}: {reason}. Put a call like it among the calibration "
            "batches or make it the example, and they will be kept."
        )


def _restore(ledger: Ledger, key: str, masks: list[tuple[int, Tensor]], shape: torch.Size) -> Tensor:
    return uncut(ledger.constants.value(key).detach(), masks, shape)


def _multiple(group: Group, step: Prune) -> int:
    return step.multiple or (1 if step.unit == "heads" else kernel_multiple(group.leaf.size))


def _ranking(group: Group, step: Prune, scorer: Scorer) -> Ranking:
    if step.method == "magnitude" or not any(site.moments for site in scorer.readers):
        return scorer.by_magnitude()
    count, multiple = group.leaf.size, _multiple(group, step)
    fewest = min(count, multiple) if step.budget == "global" else rounded_share(count, step.share, multiple)
    return scorer.by_error(count - fewest, step.refit)


def _counts(
    step: Prune, groups: Sequence[Group], rankings: Mapping[Group, Ranking], scorers: Mapping[Group, Scorer]
) -> list[int]:
    """What each family of each group keeps."""
    if step.budget == "layer":
        return [rounded_share(group.leaf.size, step.share, _multiple(group, step)) for group in groups]
    offers = [
        Offer(
            group.leaf.size,
            rankings[group].costs,
            scorers[group].weights_per_unit * group.families,
            _multiple(group, step),
        )
        for group in groups
    ]
    return shared_counts(offers, step.share)
