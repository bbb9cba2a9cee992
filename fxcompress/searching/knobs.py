"""The techniques that a search turns up, and the order in which it is best to do so.

A knob says how much goes in the whole model. Its step then shares that out among the layers, by their sensitivity.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from torch import nn

from fxcompress.graph.blocks import stacks
from fxcompress.plan import PRESETS, Plan
from fxcompress.steps import KeepLayers, Prune, Quantize, SparseAttention, Step

Aim = Literal["latency", "size"]

SPARSE_FROM = 512
"""Tokens. Below, attention is too small a part of the time."""
SMALLEST_GAIN = 0.03
"""A smaller share of the cost is within the noise of timing."""

_FORMATS = {8.0: PRESETS["int8"].steps[0]} | {
    bits + 0.75: Quantize(bits=bits, group=32, symmetric=False) for bits in (4, 3, 2)
}
"""By the bits that a weight takes, with its scales."""
_SHARES = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.42, 0.35, 0.3, 0.25, 0.2, 0.16, 0.12, 0.08)


class Knob(NamedTuple):
    name: str
    levels: tuple[float, ...]
    """From the mildest on."""
    probe: float
    """The level that is measured. `harm` and `saving` carry its figures over to the others."""
    harm: Callable[[float], float] = lambda share: ((1 - share) / share) ** 1.5
    saving: Callable[[float], float] = lambda share: 1 - share


Setting = Mapping[str, float]
"""The level of each knob that is turned up."""


def knobs_for(model: nn.Module, aim: Aim, tokens: int) -> Iterator[Knob]:
    widths = (8, 4.75) if aim == "latency" else (8, 7, 6.25, 5.75, 5.25, 4.75, 4.5, 4.25, 4, 3.75, 3.5, 3.25, 2.75)
    yield Knob("bits", widths, 4.75, lambda bits: 4**-bits - 4**-8, lambda bits: 8 - bits)
    yield Knob("neurons", _SHARES, 0.5)
    if any(isinstance(each, nn.Conv1d | nn.Conv2d) for each in model.modules()):
        yield Knob("channels", _SHARES, 0.7)
    yield Knob("heads", _SHARES[:-3], 0.7)
    if (depth := max(map(len, stacks(model).values()), default=0)) > 1:
        levels = tuple(sorted({math.ceil(share * depth) / depth for share in _SHARES[:-3]} | {1 - 1 / depth})[::-1])
        yield Knob("layers", levels, levels[min(1 + depth // 12, len(levels) - 1)])
    if aim == "latency" and tokens >= SPARSE_FROM:
        yield Knob(
            "attention", (1, 0.99, 0.98, 0.95, 0.9, 0.8), 0.95, lambda m: (1 - m) ** 2, lambda m: (1 - m) ** 0.25
        )


def name_of(setting: Setting) -> str:
    bits = setting.get("bits", 8)
    shares = (f"{level:.0%} of the {name}" for name, level in setting.items() if name != "bits")
    return ", ".join([f"{int(bits)} bits" if bits in _FORMATS else f"mixed widths of {bits:g} bits", *shares])


def plan_of(setting: Setting, expected_bytes: float = 0) -> Plan:
    """A width between two formats is the narrower one, with a budget that widens the most fragile layers."""
    steps: list[Step] = []
    if "layers" in setting:
        steps.append(KeepLayers(keep=math.floor(setting["layers"] * 1000) / 1000))
    units = (unit for unit in ("neurons", "channels", "heads") if unit in setting)
    steps += (Prune(unit=unit, keep=setting[unit], budget="global") for unit in units)
    if "attention" in setting:
        steps.append(SparseAttention(mode="fitted", block=32, mass=setting["attention"]))
    bits = setting.get("bits", 8)
    format = _FORMATS[max(each for each in _FORMATS if each <= bits)]
    budget: dict[str, Any] = {} if bits in _FORMATS else {"budget": round(expected_bytes)}
    return Plan(*steps, Quantize(**format.model_dump() | budget))


class Effect(NamedTuple):
    """Against 8 bits alone."""

    harm: float
    """Added distance from the float model."""
    cost: float
    """As a share."""


class Point(NamedTuple):
    setting: Setting
    cost: float


def _forecast(effects: Mapping[Knob, Effect], setting: Setting) -> Effect:
    harm, cost = 0.0, 1.0
    for knob, probed in effects.items():
        if level := setting.get(knob.name):
            harm += probed.harm * knob.harm(level) / knob.harm(knob.probe)
            cost *= max(1 - (1 - probed.cost) * knob.saving(level) / knob.saving(knob.probe), 0.05)
    return Effect(harm, cost)


def ladder(effects: Mapping[Knob, Effect]) -> list[Point]:
    """Ever cheaper settings, from 8 bits alone. Each turns up the knob that gains most for its harm."""
    effects = {knob: effect for knob, effect in effects.items() if effect.cost < 1 - SMALLEST_GAIN}
    places, setting = dict.fromkeys(effects, 0), dict[str, float]()
    points, now = [Point({}, 1)], Effect(0, 1)
    while True:
        turned = {
            knob: setting | {knob.name: knob.levels[at + 1]} for knob, at in places.items() if at + 1 < len(knob.levels)
        }
        prices = {}
        for knob, each in turned.items():
            if (then := _forecast(effects, each)).cost < now.cost:
                prices[knob] = (then.harm - now.harm) / math.log(now.cost / then.cost)
        if not prices:
            return points
        knob = min(prices, key=prices.__getitem__)
        places[knob], setting, now = places[knob] + 1, turned[knob], _forecast(effects, turned[knob])
        if now.cost < points[-1].cost * (1 - SMALLEST_GAIN):
            points.append(Point(setting, now.cost))
