"""Decide, from a model's first graphs and its data, which structured units go and how their readers are refitted."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fxcompress.algorithms.budgets import Offer, kernel_multiple, rounded_share, shared_counts
from fxcompress.algorithms.removal import Ranking, refit
from fxcompress.errors import CaptureError
from fxcompress.graph.axes.cutting import Cut, Cuts
from fxcompress.graph.axes.factors import Axis
from fxcompress.graph.axes.flow import Flow, Mark
from fxcompress.graph.axes.groups import Group, Groups
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.constants import View
from fxcompress.passes.ledger import Ledger, Measured, Settled
from fxcompress.passes.pruning.scores import Scorer
from fxcompress.passes.pruning.sites import Site, find_sites, measure, weigh
from fxcompress.passes.pruning.units import assign, layer_names
from fxcompress.report import Pruned
from fxcompress.steps import STRUCTURED_UNITS, Prune

_NORM_CAVEAT = "a norm across them now sees only the rest, which the error leaves out"


def _multiple(group: Group, step: Prune) -> int:
    return step.multiple or (1 if step.unit == "heads" else kernel_multiple(group.leaf.size))


class Choice:
    """Making one chooses the units. Then go through `refitted`, and last read `entries`."""

    def __init__(self, flow: Flow, steps: Sequence[Prune], ledger: Ledger, data: Calibration) -> None:
        self._flow, self._groups, self._constants, self._data = flow, Groups(flow), ledger.constants, data
        self.steps = assign(self._groups.candidates(), steps, ledger.constants)
        self._settled, sites = ledger.settled, find_sites(data.graphs, ledger)
        scorers = {group: Scorer(group, flow.factors, sites, data.device) for group in self.steps if not group.pin}
        self.scorers = {group: scorer for group, scorer in scorers.items() if scorer.readers}
        reads = [(site, self.steps[group]) for group, scorer in self.scorers.items() for site in scorer.readers]
        known = ledger.measured
        for site, _ in reads:
            site.moments, site.sensitivity = known.inputs.get(site.view, (None, None))
        reads = [(site, step) for site, step in reads if site.view not in known.inputs]
        weigh([site for site, step in reads if step.weighs_layers], data)
        measure(dict.fromkeys(site for site, step in reads if step.uses_data), data)
        self.rankings = {
            group: known.rankings.get(self._blank(group)) or self._ranking(group)
            for group in data.track(self.scorers, "Ranking")
        }
        chosen = (cut for step in steps for cut in self._cuts_of(step))
        self.cuts = list(self._settled_cuts(self._settled) if self._settled else chosen)
        self.shifts: dict[View, Tensor] = {}
        """What to add to the bias of each refitted layer."""
        self._errors: dict[Site, float] = {}

    def _ranking(self, group: Group) -> Ranking:
        step, scorer = self.steps[group], self.scorers[group]
        if step.is_by_size or not any(site.moments for site in scorer.readers):
            return scorer.by_l1() if step.method == "l1" else scorer.by_magnitude()
        count, multiple = group.leaf.size, _multiple(group, step)
        fewest = min(count, multiple) if step.budget == "global" else rounded_share(count, step.share, multiple)
        return scorer.by_error(count - fewest, step.refit)

    def measured(self) -> Measured:
        sites = (site for scorer in self.scorers.values() for site in scorer.readers)
        inputs = {site.view: (site.moments, site.sensitivity) for site in sites}
        return Measured(inputs, {self._blank(group): ranking for group, ranking in self.rankings.items()})

    def offer(self, group: Group) -> Offer:
        size = self.scorers[group].weights_per_unit * group.families
        return Offer(group.leaf.size, self.rankings[group].costs, size, _multiple(group, self.steps[group]))

    def _cuts_of(self, step: Prune) -> Iterator[Cut]:
        groups = [group for group in self.scorers if self.steps[group] is step]
        if step.budget == "global":
            counts = shared_counts([*map(self.offer, groups)], step.share)
        else:
            counts = [rounded_share(group.leaf.size, step.share, _multiple(group, step)) for group in groups]
        for group, count in zip(groups, counts, strict=True):
            if count < group.leaf.size:
                kept = torch.ones(group.units, dtype=torch.bool)
                kept[self.rankings[group].units[: group.leaf.size - count]] = False
                yield Cut(group, kept)

    def _settled_cuts(self, settled: Settled) -> Iterator[Cut]:
        found = {group: settled.entry_like(self._blank(group)) for group in self.scorers}
        for entry in (each for each in settled.pruned if each.unit in STRUCTURED_UNITS and each.removed):
            if entry not in found.values():
                raise CaptureError(f"This call cannot do without the {entry.unit} of {entry.name!r} that training cut.")
        for group, known in found.items():
            if known and known.removed:
                yield Cut(
                    group, torch.ones(group.units, dtype=torch.bool).index_fill_(0, torch.tensor(known.removed), 0)
                )

    def refitted(self) -> Iterator[tuple[str, Tensor]]:
        """The key and new values, still whole, of each weight that loses columns."""
        cuts = Cuts(self._flow.factors, self.cuts)
        by_key: dict[str, dict[Site, Axis]] = defaultdict(dict)
        refitting = {site for group, _ in self.cuts if self.steps[group].refit for site in self.scorers[group].readers}
        for group, _ in self.cuts:
            for site, axis in self.scorers[group].readers.items():
                by_key[site.view.key][site] = axis
        for key, sites in self._data.track(by_key.items(), "Refitting"):
            whole = self._constants.value(key).detach().clone(memory_format=torch.contiguous_format)
            for site, axis in sites.items():
                self._refit(site, cuts.mask((axis,), 0), site in refitting and not site.obstacle, whole)
            yield key, whole

    def _refit(self, site: Site, kept: Tensor, may_change: bool, whole: Tensor) -> None:
        if site.moments is None:
            return
        old, geometry = site.matrices(self._data.device), site.geometry
        kept = kept.repeat_interleave(geometry.columns_per_channel).view(len(old), -1).to(old.device)
        new, is_shifted = old * kept[:, None], may_change and site.takes_shift
        if may_change:
            hessians = (site.moments.hessian(number, is_shifted) for number in range(len(old)))
            new = torch.stack([*map(refit, old, hessians, kept)])
            site.view.of(whole).copy_(geometry.weight(new, site.view.shape))
        if is_shifted:
            self.shifts[site.view] = site.shift(old, new)
        self._errors[site], site.moments = site.error(old, new, is_shifted), None

    def entries(self) -> dict[Group, Pruned]:
        kept = dict(self.cuts)
        return {group: self._entry(group, kept.get(group)) for group in self.steps}

    def _blank(self, group: Group) -> Pruned:
        names, readers = (
            tuple(name.removesuffix(".weight") for name in layer_names(layers, self._constants))
            for layers in (group.producers, group.consumers)
        )
        return Pruned(names=names, readers=readers, unit=self.steps[group].unit, count=group.units)

    def _entry(self, group: Group, kept: Tensor | None) -> Pruned:
        step, scorer, blank = self.steps[group], self.scorers.get(group), self._blank(group)
        if self._settled and (known := self._settled.entry_like(blank)):
            return known

        def entry(**fields: object) -> Pruned:
            return blank.model_copy(update=fields)

        if group.pin:
            return entry(reason=self._groups.reason(group.leaf, group.producers[0].node))
        if kept is None or scorer is None:
            return entry(reason="the budget keeps all" if scorer else "no layer with a constant weight reads them")
        measured = [site for site in scorer.readers if site in self._errors]
        method = step.method if step.is_by_size else "second_order" if measured else "magnitude"
        return entry(
            removed=tuple((~kept).nonzero()[:, 0].tolist()),
            method=method + " and refit" * (step.refit and not all(site.obstacle for site in measured)),
            error=max(map(self._errors.__getitem__, measured), default=None),
            reason=_NORM_CAVEAT if group.marks & {Mark.NORMALIZED, Mark.GROUP_NORMALIZED} else None,
        )
