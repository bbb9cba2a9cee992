"""How many units each layer keeps."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from torch import Tensor

_KERNEL_MULTIPLE = 16
_COARSEST_SHARE = 8


def share_of(count: int, keep: float) -> int:
    """Rounded up, from the share as it was written: 0.28 of 25 is 7."""
    return math.ceil(Fraction(repr(keep)) * count)


def kernel_multiple(count: int) -> int:
    """Kernels work on 16 rows at a time. A narrow layer takes finer steps, since one of 16 would be too much of it."""
    return min(_KERNEL_MULTIPLE, 1 << max(0, (count // _COARSEST_SHARE).bit_length() - 1))


def rounded_share(count: int, keep: float, multiple: int) -> int:
    wanted = share_of(count, keep)
    return count if wanted == count else min(count, max(1, (2 * wanted + multiple) // (2 * multiple)) * multiple)


class Offer(NamedTuple):
    """What one layer could give up, cheapest first."""

    units: int
    costs: Tensor
    """Of each unit in turn. A layer keeps at least those that have none."""
    size: float
    """What one unit takes of the budget."""
    multiple: int = 1

    def stops(self) -> dict[int, float]:
        """Each number of units that may go, with their cost together."""
        count, totals = self.units, self.costs.double().cumsum(0).tolist()
        stops = range(count % self.multiple or self.multiple, min(len(totals) + 1, count), self.multiple)
        return {stop: totals[stop - 1] for stop in stops}


def shared_counts(offers: Sequence[Offer], keep: float) -> list[int]:
    """Take from wherever it costs least for the size, until `keep` of the total size is left."""
    bids = []
    for number, offer in enumerate(offers):
        price = 0.0
        for (start, before), (stop, after) in itertools.pairwise([(0, 0.0), *offer.stops().items()]):
            price = max(price, (after - before) / (stop - start) / offer.size)
            bids.append((price, stop, number, (stop - start) * offer.size))
    counts, surplus = [offer.units for offer in offers], (1 - keep) * sum(offer.units * offer.size for offer in offers)
    for _, stop, number, size in sorted(bids):
        if surplus < size / 2:
            break
        counts[number], surplus = offers[number].units - stop, surplus - size
    return counts
