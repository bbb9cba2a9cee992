"""Settle a weight's columns one by one, while the later ones make up for each error. GPTQ and SparseGPT do this."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SPAN = 128
"""Columns that are settled before their errors are passed on to the rest."""

_DAMPINGS = 0, 0.01, 0.1, 1


class Compensation(NamedTuple):
    shares: Tensor
    """Upper triangular, with ones on the diagonal: what each later column takes of a column's error."""
    costs: Tensor
    """What a squared error in each column adds to the output's, once the later ones have made up for it."""


def compensation_for(hessian: Tensor) -> Compensation:
    """A Hessian that cannot be factored is damped until it can. Failing that, no column makes up for another."""
    power = hessian.diagonal().nan_to_num(0, 0, 0)
    spread = torch.where(power > 0, power, power[power > 0].min() if power.any() else 1).sqrt()
    identity = torch.eye(len(spread), device=spread.device)
    for damping in _DAMPINGS:
        # The upper Cholesky factor of the inverse is the inverse of the factor that starts from the last column.
        correlations = (hessian / spread / spread[:, None]).fill_diagonal_(1 + damping)
        factor, failed = torch.linalg.cholesky_ex(correlations.flip(0, 1))
        if not failed and factor.diagonal().amin() > 1e-3:
            break
    else:
        factor = identity
    inverse = torch.linalg.solve_triangular(factor.flip(0, 1), identity, upper=True).contiguous().div_(spread)
    pivots = inverse.diagonal().clone()
    return Compensation(inverse.div_(pivots[:, None]), pivots**-2)


def sweep(columns: Tensor, shares: Tensor, error_of: Callable[[int, Tensor], Tensor], span: int = SPAN) -> None:
    """Change `columns`, a transposed weight, in place. `error_of` settles one, and gives what it loses by that.

    It also gets the errors so far in the span, which the columns after its own have yet to make up for.
    """
    for start in range(0, len(columns), span):
        stop = min(start + span, len(columns))
        errors = torch.empty_like(columns[start:stop])
        for at in range(start, stop):
            # Reading the earlier errors moves half the bytes that updating the later columns would.
            columns[at].addmv_(errors[: at - start].T, shares[start:at, at], alpha=-1)
            errors[at - start] = error_of(at, errors[: at - start])
        columns[start:stop] -= errors
        columns[stop:].addmm_(shares[start:stop, stop:].T, errors, alpha=-1)
