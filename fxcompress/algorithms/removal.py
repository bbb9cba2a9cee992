"""Rank units for removal, and refit the layers that read them.

With inputs of second moments H, removing the columns R of a weight W and refitting the rest by least squares costs
trace(W[:, R] @ inverse(inverse(H)[R, R]) @ W[:, R].T) in squared error: Hassibi and Stork's optimal brain surgeon.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ROUNDS = 48
"""Costs are worked out anew each time that one in this many units has gone."""

_SURPRISE = 2
"""A unit waits for the next round if those just before it have made it this much dearer than the round's dearest."""


class Ranking(NamedTuple):
    """Each step removes one unit from every family."""

    units: Tensor
    """[steps, families]."""
    costs: Tensor
    """[steps]."""


def ranked_by_score(scores: Tensor, families: int) -> Ranking:
    by_family = scores.view(families, -1)
    costs, order = by_family.sort(dim=1, stable=True)
    return Ranking((order + by_family.shape[1] * torch.arange(families)[:, None]).T, costs.sum(0))


def unit_sums(values: Tensor, units: Tensor, count: int) -> Tensor:
    """`units` is -1 for a value that belongs to none."""
    return torch.zeros(count + 1).index_add_(0, units + 1, values.float().cpu())[1:]


class Reader:
    """A layer that loses columns. `units` gives each column's unit, or -1."""

    def __init__(self, weight: Tensor, hessian: Tensor, units: Tensor, count: int) -> None:
        spread = hessian.diagonal().sqrt()
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian / spread / spread[:, None]))
        self._weight = (weight * spread).T.contiguous()
        present = units[units >= 0].unique()
        self._columns = torch.full((count, int((units == present[0]).sum())), -1)
        self._columns[present] = units.argsort(stable=True)[int((units < 0).sum()) :].view(len(present), -1)

    def _seen(self, units: Tensor) -> tuple[Tensor, Tensor]:
        columns = self._columns[units]
        is_seen = columns[:, 0] >= 0
        return is_seen, columns[is_seen].to(self._weight.device)

    def _factor(self, columns: Tensor) -> Tensor:
        return torch.linalg.cholesky(self._inverse[columns[..., None], columns[..., None, :]])

    def _costs(self, is_seen: Tensor, errors: Tensor) -> Tensor:
        costs = torch.zeros(len(is_seen))
        costs[is_seen] = errors.square().flatten(1).sum(1).cpu()
        return costs

    def costs_alone(self, units: Tensor) -> Tensor:
        is_seen, columns = self._seen(units)
        if columns.shape[1] == 1:  # a batch of 1 x 1 systems is slow to solve
            return self._costs(is_seen, self._weight[columns] * self._inverse[columns, columns].rsqrt()[..., None])
        return self._costs(is_seen, _solve(self._factor(columns), self._weight[columns]))

    def costs_in_turn(self, units: Tensor) -> Tensor:
        is_seen, columns = self._seen(units)
        flat = columns.flatten()
        return self._costs(is_seen, _solve(self._factor(flat), self._weight[flat]).unflatten(0, columns.shape))

    def remove(self, units: Tensor) -> None:
        columns = self._seen(units)[1].flatten()
        factor = self._factor(columns)
        reach = _solve(factor, self._inverse[columns])
        self._weight.addmm_(reach.T, _solve(factor, self._weight[columns]), alpha=-1)
        self._inverse.addmm_(reach.T, reach, alpha=-1)


def _solve(lower: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(lower, right, upper=False)


def ranked_by_error(readers: Sequence[Reader], fixed_costs: Tensor, families: int, steps: int) -> Ranking:
    """Greedily, for `steps` steps. `fixed_costs` are those in the layers that cannot be refitted."""
    alive = torch.arange(len(fixed_costs)).view(families, -1)
    per_round, done = math.ceil(alive.shape[1] / _ROUNDS), 0
    rounds = [Ranking(torch.empty(0, families, dtype=torch.long), torch.empty(0))]
    while done < steps:
        units = alive.flatten()
        alone = ranked_by_score(sum((each.costs_alone(units) for each in readers), fixed_costs[units]), families)
        tried = units[alone.units[: min(per_round, steps - done)]]
        flat = tried.flatten()
        costs = sum((each.costs_in_turn(flat) for each in readers), fixed_costs[flat]).view_as(tried).sum(1)
        is_taken = costs <= _SURPRISE * alone.costs[len(tried) - 1]
        is_taken[0] = True
        rounds.append(Ranking(tried[is_taken], costs[is_taken]))
        for reader in readers:
            reader.remove(tried[is_taken].flatten())
        alive, done = alive[~torch.isin(alive, tried[is_taken])].view(families, -1), done + int(is_taken.sum())
    return Ranking(*map(torch.cat, zip(*rounds, strict=True)))


def refit(weight: Tensor, hessian: Tensor, kept: Tensor) -> Tensor:
    """The weight with zeros outside the kept columns that changes the outputs least."""
    spread, result = hessian.diagonal().sqrt(), torch.zeros_like(weight)
    rows = hessian[kept] / spread[kept, None]
    factor = torch.linalg.cholesky(rows[:, kept] / spread[kept])
    gained = torch.cholesky_solve(rows[:, ~kept] @ weight[:, ~kept].T, factor)
    result[:, kept] = weight[:, kept] + gained.T / spread[kept]
    return result


def output_power(weight: Tensor, hessian: Tensor) -> float:
    return float(((weight @ hessian) * weight).sum())
