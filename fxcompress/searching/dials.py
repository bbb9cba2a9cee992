"""What a search can turn, layer by layer, and the plan that a setting stands for."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from fxcompress.plan import Plan
from fxcompress.searching.costs import Costs
from fxcompress.selection import is_within
from fxcompress.steps import KeepLayers, Prune, Quantize, SparseAttention, Step

Aim = Literal["latency", "size"]
AnyStep = TypeVar("AnyStep", bound=Step)

BITS, LAYERS, LAYOUTS = "bits", "layers", "attention"
"""The other techniques have the names of their units."""
WIDEST = Quantize(bits=8)
_ALL = ("*",)


class Level(NamedTuple):
    step: Step
    """It selects the one layer."""
    amount: float
    """The bits of a weight, or the share that stays."""
    harm: float
    """To the model's result. Each technique has its own unit."""
    factors: Costs
    """By which it multiplies the cost of each item that it changes."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dial:
    """One technique in one layer. Unturned, the layer is whole, at 8 bits."""

    technique: str
    name: str
    size: float
    """How much it counts in the technique's average."""
    levels: Sequence[Level]
    """From the mildest on."""
    unturned: Quantize | None = None
    """For bits."""


Setting = Mapping[Dial, Level]


def _everywhere(step: AnyStep) -> AnyStep:
    return step.model_copy(update={"include": _ALL})


def _merged(steps: Iterable[AnyStep]) -> dict[AnyStep, tuple[str, ...]]:
    """The layers of each kind of step."""
    includes = defaultdict[AnyStep, tuple[str, ...]](tuple)
    for step in steps:
        includes[_everywhere(step)] += step.include
    return includes


def _quantizing(steps: Sequence[Quantize]) -> Iterator[Step]:
    """The commonest format needs no list of its layers."""
    [(usual, _)] = Counter(map(_everywhere, steps or [WIDEST])).most_common(1)
    others = {step: include for step, include in _merged(steps).items() if step != usual}
    yield usual.model_copy(update={"exclude": tuple(each for include in others.values() for each in include)})
    yield from (step.model_copy(update={"include": include}) for step, include in others.items())


def _dropping(steps: Iterable[KeepLayers]) -> Iterator[Step]:
    stacks = defaultdict(list)
    for step in steps:
        stacks[step.include].append(set(step.layers or ()))
    for include, kept in stacks.items():
        yield KeepLayers(layers=tuple(sorted(set.intersection(*kept))), include=include)


def plan_of(setting: Setting, dials: Sequence[Dial]) -> Plan:
    dropped = [dial.name for dial in setting if dial.technique == LAYERS]
    left = [each for each in dials if each.technique == LAYERS or not any(is_within(each.name, b) for b in dropped)]
    steps = [setting[dial].step for dial in left if dial in setting]
    steps += (dial.unturned for dial in left if dial.unturned and dial not in setting)
    layouts = _merged(step for step in steps if isinstance(step, SparseAttention))
    return Plan(
        *_dropping(step for step in steps if isinstance(step, KeepLayers)),
        *(step for step in steps if isinstance(step, Prune)),
        *(step.model_copy(update={"include": include}) for step, include in layouts.items()),
        *_quantizing([step for step in steps if isinstance(step, Quantize)]),
    )


def name_of(setting: Setting, dials: Sequence[Dial]) -> str:
    def mean(technique: str, unturned: float) -> float:
        own = [each for each in dials if each.technique == technique]
        amounts = (each.size * (setting[each].amount if each in setting else unturned) for each in own)
        return sum(amounts) / sum(each.size for each in own) if own else unturned

    turned = dict.fromkeys(each.technique for each in dials if each in setting and each.technique != BITS)
    shares = (f"{min(mean(technique, 1), 0.99):.0%} of the {technique}" for technique in turned)
    return ", ".join([f"{round(mean(BITS, 8), 2):g} bits", *shares])
