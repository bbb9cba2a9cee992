"""Rank the units of one group, from the layers that make and read them."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress.algorithms.removal import Ranking, Reader, ranked_by_error, ranked_by_score, unit_sums
from fxcompress.graph.axes.factors import Axis, Factors
from fxcompress.graph.axes.groups import Group
from fxcompress.passes.pruning.sites import Site


class Scorer:
    def __init__(self, group: Group, factors: Factors, sites: Mapping[Node, Site], device: torch.device) -> None:
        self._group, self._factors, self._device = group, factors, device
        self.readers = {
            sites[layer.node]: layer.inputs for layer in group.consumers if layer.node in sites and layer.inputs
        }
        self.makers = {sites[layer.node]: layer.outputs for layer in group.producers if layer.node in sites}

    def _units(self, axis: Axis) -> Tensor:
        return self._group.units_along(self._factors, (axis,), 0)

    def _matrices(self, site: Site, matrices: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each group of a reading layer that has some of the units, with the unit of each column."""
        columns = self._units(self.readers[site]).repeat_interleave(site.geometry.columns_per_channel)
        for number, pair in enumerate(zip(matrices, columns.view(site.geometry.groups, -1), strict=True)):
            if (pair[1] >= 0).any():
                yield number, *pair

    @property
    def shares(self) -> list[tuple[Site, float]]:
        """How much of each layer the units take up."""
        ends = [*self.readers.items(), *self.makers.items()]
        return [(site, float((self._units(axis) >= 0).float().mean())) for site, axis in ends]

    @property
    def weights_per_unit(self) -> float:
        return sum(torch.Size(site.view.shape).numel() * share for site, share in self.shares) / self._group.units

    def _row_sums(self, size: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """For each layer that makes the units, the summed sizes of each unit's weights."""
        for site, axis in self.makers.items():
            rows = size(site.matrices(self._device)).sum(2).reshape(axis.size, -1).sum(1)
            yield unit_sums(rows, self._units(axis), self._group.units)

    def by_magnitude(self) -> Ranking:
        """Each layer counts alike, however large its weights are."""
        count, layers = self._group.units, []
        for site in self.readers:
            layers.append(
                sum(
                    unit_sums(matrix.square().sum(0), units, count)
                    for _, matrix, units in self._matrices(site, site.matrices(self._device))
                )
            )
        layers += self._row_sums(torch.square)
        scores = torch.stack(layers).nan_to_num()  # type: ignore[arg-type]
        relative = (scores / scores.mean(1, keepdim=True).clamp(min=1e-30)).mean(0)
        return ranked_by_score(relative * self.weights_per_unit, self._group.families)

    def by_l1(self) -> Ranking:
        """DeepSpeed's score: the sum of the magnitudes in a unit's own rows."""
        scores = sum(self._row_sums(torch.abs), torch.zeros(self._group.units))
        return ranked_by_score(scores.nan_to_num(), self._group.families) if self.makers else self.by_magnitude()

    def by_error(self, steps: int, refits: bool) -> Ranking:
        count, readers, fixed = self._group.units, [], torch.zeros(self._group.units)
        for site in self.readers:
            if site.moments is None:
                continue
            is_refitted = refits and not site.obstacle
            for number, matrix, units in self._matrices(site, site.weighed(site.matrices(self._device))):
                hessian = site.moments.hessian(number, centred=is_refitted and site.takes_shift)
                if is_refitted:
                    readers.append(Reader(matrix, hessian, units, count))
                else:
                    fixed += unit_sums(matrix.square().sum(0) * hessian.diagonal(), units, count)
        return ranked_by_error(readers, fixed, self._group.families, steps)
