"""One compile that also measures what each layer's bits, units and blocks are worth to the model's result."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from torch import nn
from torch.fx import Graph

from fxcompress.algorithms.rounding import round_to_nearest
from fxcompress.algorithms.trials import measured
from fxcompress.compiler import Compiler, Watcher
from fxcompress.errors import PlanError
from fxcompress.formats.packing import CPU, packed_bytes
from fxcompress.graph.axes.groups import Groups
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.calls import Call
from fxcompress.graph.observe import Taps
from fxcompress.graph.tracing import TRACING
from fxcompress.passes.ledger import Measured
from fxcompress.passes.pruning.choosing import Choice
from fxcompress.passes.pruning.structured import flow_of
from fxcompress.passes.pruning.units import unit_of
from fxcompress.passes.quantization.calibrating import weighed_errors
from fxcompress.passes.quantization.candidates import Candidate
from fxcompress.passes.quantization.quantizer import layer_name
from fxcompress.plan import PRESETS, Plan
from fxcompress.searching.costs import Costs, Item
from fxcompress.searching.dials import BITS, LAYERS, LAYOUTS, WIDEST, Aim, Dial, Level
from fxcompress.selection import anchored, is_within
from fxcompress.steps import KeepLayers, Prune, Quantize, SparseAttention

[_NARROW] = PRESETS["int4"].steps
SURVEYED: Mapping[Aim, Plan] = {"latency": Plan(_NARROW), "size": Plan(_NARROW.model_copy(update={"rotate": True}))}
"""A rotation costs a little time, and lets large groups do the work of small ones."""
PROBED_LAYOUT = SparseAttention(mode="fitted", block=32, mass=0.95)

_UNITS = "neurons", "channels", "heads"
_SMALL_FORMATS = [
    Quantize.model_validate(_NARROW.model_dump() | {"bits": bits, "group": group})
    for bits, groups in ((4, (32, 64, 128, 256, None)), (3, (32, 64, 128, None)), (2, (32, 64)))
    for group in groups
]
"""The surveyed one first."""
_MASSES = 0.99, 0.98, 0.95, 0.9, 0.8
_MOST_LEVELS = 32
_SAMPLED_ROWS = 64
_FASTER = 0.97
"""A smaller gain of one kernel over another is within the noise of timing."""


class Surveyor(Compiler):
    """After `measure_units` and the first build, `dials` has the results, and `measured` serves later compiles."""

    def __init__(self, model: nn.Module, watch: Watcher | None, aim: Aim) -> None:
        super().__init__(model, SURVEYED[aim], (), None, watch, None)
        self._aim = aim
        self._units: list[Dial] = []
        self._blocks: dict[str, dict[str, float | None]] = {}
        self._widths: list[Dial] = []
        self.measured: Measured | None = None
        self.notes: list[str] = []

    def _attempt(self, what: str, measure: Callable[[], None]) -> None:
        try:
            measure()
        except PlanError as error:
            self.notes.append(f"The {what} could not be measured, and stay as they are: {error}")

    @contextlib.contextmanager
    def _pruned(
        self, call: Call, calibration: Iterable[Call] | None, beside: Iterable[Call] = ()
    ) -> Iterator[Calibration]:
        with super()._pruned(call, calibration, beside) as data:
            if data.has_batches:
                self._attempt("layers", lambda: self._blocks.update(self._pruner.dropper.changes(data)))
            yield data

    def _decide(self, call: Call, data: Calibration, taps: Mapping[Graph, Taps]) -> list[Candidate]:
        candidates = super()._decide(call, data, taps)
        if data.has_batches:
            self._attempt("widths of single layers", lambda: self._measure_widths(candidates, data))
        return candidates

    def measure_units(self, call: Call, calibration: Iterable[Call]) -> None:
        """Apart from the build, since a refit gains from more data than a rounding does."""
        with TRACING, super()._pruned(call, calibration) as data:
            self._attempt("units", lambda: self._rank_units(data))

    def _rank_units(self, data: Calibration) -> None:
        flow = flow_of(data.graphs)
        present = set(map(unit_of, Groups(flow).candidates()))
        steps = [Prune(unit=unit, keep=1, budget="global") for unit in _UNITS if unit in present]
        choice = Choice(flow, steps, self._ledger, data)
        self.measured, entries, taken = choice.measured(), choice.entries(), set[tuple[str, str]]()
        for group, scorer in choice.scorers.items():
            entry, offer = entries[group], choice.offer(group)
            names, stops = {(entry.unit, each) for each in entry.names}, [*offer.stops().items()]
            # Steps select units by their layers, so two steps could not share one.
            if stops and taken.isdisjoint(names):
                shares = defaultdict[Item, float](float)
                for site, share in scorer.shares:
                    shares[Item(site.name)] += share * math.prod(site.view.shape) / self._elements(site.view.key)
                levels = []
                for stop, harm in stops[:: -math.ceil(len(stops) / _MOST_LEVELS)][::-1]:
                    keep = round(1 - stop / offer.units, 5)
                    step = Prune(unit=entry.unit, keep=keep, budget="global", include=(anchored(entry.name),))
                    levels.append(Level(step, keep, harm, {i: 1 - min(s, 1) * (1 - keep) for i, s in shares.items()}))
                self._units.append(Dial(entry.unit, entry.name, offer.size * offer.units, levels))
            taken |= names

    def _elements(self, key: str) -> int:
        return self._constants.tensors[key].numel()

    def _noise(self, candidate: Candidate, step: Quantize) -> float:
        """Of rounding to the nearest. It carries the measured harm over to the other formats."""
        rows = measured(candidate.matrix(self._constants, CPU)).float()
        rows = rows[:: math.ceil(len(rows) / _SAMPLED_ROWS)]
        rounded = round_to_nearest(rows, step.format_for(*rows.shape), search="clip")
        return float((rounded.dequantize() - rows).square().sum())

    def _measure_widths(self, candidates: Sequence[Candidate], data: Calibration) -> None:
        narrow = [each for each in candidates if each.view in self._quantizer.decided and each.format.bits < 8]
        parts: dict[str, list[tuple[Candidate, float]]] = defaultdict(list)
        for candidate, harm in zip(narrow, weighed_errors(self._quantizer, narrow, data), strict=True):
            parts[self._constants.names[candidate.view.key][0]].append((candidate, harm))
        formats = _SMALL_FORMATS if self._aim == "size" else _SMALL_FORMATS[:1]
        for name, own in parts.items():
            shapes, harm = [(each.format.rows, each.format.columns) for each, _ in own], sum(each for _, each in own)
            noises = [self._noise(own[0][0], step) for step in formats]
            widest, *sizes = (
                sum(packed_bytes(step.format_for(*shape), self.device) for shape in shapes)
                for step in (WIDEST, *formats)
            )
            own_keys, item = {"include": (anchored(name),), "rotate": self._preparer.rotates}, Item(layer_name(name))
            levels = [
                Level(step.model_copy(update=own_keys), step.bits, harm * noise, {item: size / widest})
                for step, size, noise in zip(formats, sizes, (each / (noises[0] or 1) for each in noises), strict=True)
            ]
            unturned = WIDEST.model_copy(update=own_keys)
            self._widths.append(Dial(BITS, item.name, sum(map(math.prod, shapes)), levels, unturned))

    def _block_dials(self, costs: Costs) -> Iterator[Dial]:
        for stack, blocks in self._blocks.items():
            busiest = max(blocks, key=lambda block: math.inf if (change := blocks[block]) is None else change)
            for at, (block, change) in enumerate(blocks.items()):
                kept = tuple(each for each in range(len(blocks)) if each != at)
                levels = []
                if change is not None and block != busiest:
                    step = KeepLayers(layers=kept, include=(anchored(stack),))
                    levels.append(Level(step, 0, change, {item: 0 for item in costs if is_within(item.name, block)}))
                yield Dial(LAYERS, block, 1, levels)

    def dials(self, costs: Costs, surveyed_costs: Costs) -> list[Dial]:
        """`costs` are those at 8 bits."""
        units = [_with_attention(each, costs) if each.technique == "heads" else each for each in self._units]
        widths = self._widths if self._aim == "size" else [_timed(d, costs, surveyed_costs) for d in self._widths]
        return [*widths, *units, *self._block_dials(costs)]


def _timed(dial: Dial, before: Costs, after: Costs) -> Dial:
    [level], item = dial.levels, Item(dial.name)
    factor = after[item] / before[item] if item in after and before.get(item) else 1
    return dataclasses.replace(dial, levels=[level._replace(factors={item: factor if factor < _FASTER else 1})])


def _with_attention(dial: Dial, costs: Costs) -> Dial:
    """Fewer heads also shorten the nearest attention."""
    around = [item for item in costs if item.kind == "attention" and is_within(dial.name, item.name)]
    nearest = sorted(around, key=lambda item: len(item.name))[-1:]
    levels = [each._replace(factors={**each.factors, **dict.fromkeys(nearest, each.amount)}) for each in dial.levels]
    return dataclasses.replace(dial, levels=levels)


def layout_dials(costs: Costs, probed_costs: Costs) -> Iterator[Dial]:
    """From the time that `PROBED_LAYOUT` saves in each layer. Its harm is one unit in each."""
    for item in (each for each in costs if each.kind == "attention" and each in probed_costs):
        saved, levels = 1 - probed_costs[item] / costs[item], []
        for mass in _MASSES:
            lost = (1 - mass) / (1 - (PROBED_LAYOUT.mass or 0))
            step = PROBED_LAYOUT.model_copy(update={"mass": mass, "include": (anchored(item.name),)})
            levels.append(Level(step, mass, lost**2, {item: max(1 - saved * lost**0.25, (1 - saved) / 2)}))
        yield Dial(LAYOUTS, item.name, 1, levels)
