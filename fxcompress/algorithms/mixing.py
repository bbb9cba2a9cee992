"""Spend a budget of bytes on wider formats for the layers whose errors cost the most."""

import dataclasses
import heapq
from collections.abc import Callable, Sequence

from fxcompress.formats.quantized import WIDTHS, WeightFormat


def wider_formats(format: WeightFormat) -> list[WeightFormat]:
    """8 bits need no groups."""
    wider = (dataclasses.replace(format, bits=bits, ternary=False) for bits in WIDTHS if bits > format.bits)
    return [each if each.bits < 8 else dataclasses.replace(each, group=None, symmetric=True) for each in wider]


def _noise(format: WeightFormat) -> float:
    """A squared error goes with the square of the step."""
    return 1 / (2 if format.binary else format.largest_code + 1) ** 2


def widen(
    formats: Sequence[WeightFormat], costs: Sequence[float], spare: int, size: Callable[[WeightFormat], int]
) -> list[WeightFormat]:
    """Take the step that gains most for its bytes, while any fits. `costs` are those of the errors at `formats`."""
    chosen, offers = list(formats), list[tuple[float, int, int, int]]()

    def offer(layer: int) -> None:
        for step, wider in enumerate(wider_formats(chosen[layer])):
            gain = costs[layer] * (_noise(chosen[layer]) - _noise(wider)) / _noise(formats[layer])
            heapq.heappush(offers, (-gain / max(1, size(wider) - size(chosen[layer])), layer, chosen[layer].bits, step))

    for layer in range(len(formats)):
        offer(layer)
    while offers:
        price, layer, bits, step = heapq.heappop(offers)
        if bits == chosen[layer].bits and price < 0:
            wider = wider_formats(chosen[layer])[step]
            if (growth := size(wider) - size(chosen[layer])) <= spare:
                chosen[layer], spare = wider, spare - growth
                offer(layer)
    return chosen
