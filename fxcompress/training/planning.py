"""The compiler's own passes decide what training does to each layer, and capture the graphs that it runs."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.fx import Node

from fxcompress.algorithms.thinning import Quota
from fxcompress.compiler import Compiler, require_data
from fxcompress.errors import PlanError
from fxcompress.formats.quantized import ActivationFormat
from fxcompress.graph.axes.cutting import Masks
from fxcompress.graph.axes.flow import Mark
from fxcompress.graph.calibration import Calibration
from fxcompress.graph.calls import Call
from fxcompress.graph.capture import Captured
from fxcompress.graph.constants import Constant, as_constant
from fxcompress.graph.devices import plain_inference
from fxcompress.graph.nodes import arguments, attributes, module_of, op_of, operands, set_argument
from fxcompress.graph.rewrite import Rule, Skip, rewrite
from fxcompress.graph.tracing import TRACING
from fxcompress.passes.attention.sites import holds_weights
from fxcompress.passes.ledger import Ledger, Measured, Settled
from fxcompress.passes.normalize import NORMALIZE, drop_idle_cast, drop_idle_cast_of_constant
from fxcompress.passes.pruning.choosing import Choice
from fxcompress.passes.pruning.pruner import Pruner
from fxcompress.passes.pruning.sites import Site
from fxcompress.passes.pruning.sparse import Thinner
from fxcompress.passes.pruning.structured import flow_of
from fxcompress.passes.quantization.batch_norm import Norm, norm_rule
from fxcompress.passes.quantization.kept import require_a_zero
from fxcompress.plan import Plan
from fxcompress.report import Pruned
from fxcompress.steps import KeepLayers, Prune, Quantize, Step
from fxcompress.training.layers import FoldedNorm, Gated
from fxcompress.training.masks import Gate, GradualMask, LearnedMask, Mask
from fxcompress.training.rounding import Rounding, training_form
from fxcompress.training.schedules import is_gradual
from fxcompress.training.techniques import Techniques

aten = torch.ops.aten

_PLAIN_BYTES = {"type": "int", "bits": 8, "group": None, "groups": None, "symmetric": True, "start_bits": None}


class _NeverDrops(float):
    """A rate of 0 for LayerDrop. Compared with a random tensor, a plain 0 would make the model impossible to trace."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return False if func.__name__ in ("lt", "__lt__") else NotImplemented


def _probing(step: Step) -> Step:
    """The step with which the compiler finds a layer's formats. Static ranges are left to training."""
    return training_form(step).model_copy(update={"ranges": "dynamic"}) if isinstance(step, Quantize) else step


class _Masker(Thinner):
    """Chooses as `compile` does, and keeps each weight whole behind a mask."""

    def __init__(self, steps: Sequence[Prune], ledger: Ledger, techniques: Techniques) -> None:
        super().__init__(steps, ledger)
        self._techniques = techniques

    def _add(self, site: Site, mask: Mask | LearnedMask) -> None:
        self._techniques.layers[site.view].mask = mask
        self._techniques.masks.append(mask)

    def _thin(self, site: Site, step: Prune, quota: Quota, device: torch.device) -> None:
        if step.method == "topk":
            self._add(site, LearnedMask(step, quota, site.matrices(device)[0]))
        elif is_gradual(step):
            self._add(site, GradualMask(step, torch.ones(site.view.shape, dtype=torch.bool)))
        else:
            super()._thin(site, step, quota, device)

    def _store(self, site: Site, step: Prune, new: Tensor, mask: Tensor, *_: Any) -> None:
        self._add(site, Mask(step, mask.contiguous()))
        if site.moments and not step.start:
            whole = self._constants.value(site.view.key).detach().clone(memory_format=torch.contiguous_format)
            site.view.of(whole).copy_(new)
            self._constants.replace(site.view.key, whole)


class Planner(Compiler):
    """Units that are known from the first step on are cut out at once, which makes training faster too.

    Otherwise all of them wait behind gates. So they do if `may_cut` is false, because the parameters are in use.
    """

    _normalizing = tuple(drop_idle_cast_of_constant if each is drop_idle_cast else each for each in NORMALIZE)
    """A cast that is idle here is not under autocast."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        rules: Sequence[Rule],
        console: Console | None,
        device: torch.device | None = None,
        may_cut: bool = True,
        measured: Measured | None = None,
    ) -> None:
        self.plan, self.rules, probing = plan, rules, [*map(_probing, plan.steps)]
        super().__init__(model, Plan(*probing), rules, console, None, device, measured=measured)
        self._own_steps = dict(zip(probing, plan.steps, strict=True))
        self.source.keeps_gradients, self._ledger.shifts_biases = True, False
        self._structured = [step for step in plan.steps if isinstance(step, Prune) and not step.is_sparse]
        self._waits = not may_cut or any(step.start or step.method == "topk" for step in self._structured)
        now = [step for step in plan.steps if isinstance(step, KeepLayers)] + self._structured * (not self._waits)
        self._pruner = Pruner(Plan(*now), self.source, self._ledger)
        self.first_calls: list[Call] = []
        """Those that the decisions were made on."""
        self.first_graphs: list[Captured] = []
        self.read_at_first: set[str] = set()

    def require_data(self, has_data: bool) -> None:
        require_data(self._own_steps, has_data)

    def decide(self, call: Call, calibration: Iterable[Call] | None) -> Techniques:
        techniques = Techniques()
        with TRACING, torch.random.fork_rng(devices=[]), self._pruned(call, calibration) as data:
            self._pruner.dropper.give_up_weights()
            if self._waits and self._structured:
                self._add_gates(techniques, data)
            if sparse := [step for step in self.plan.steps if isinstance(step, Prune) and step.is_sparse]:
                _Masker(sparse, self._ledger, techniques).decide(data)
            modules = [graph.module for graph in data.graphs]
            self._decide(call, data, {module.graph: self._sparsifier.rewrite(module) for module in modules})
            self._add_roundings(techniques, data)
            for module in modules:
                self._sparsifier.apply_fitted(module)
            self.first_graphs = data.graphs
            self.read_at_first = set().union(*map(attributes, modules))
        self._sparsifier.is_calibrating = False
        return techniques

    def _traces(self, call: Call) -> Iterator[Captured]:
        if not self.read_at_first:
            self.first_calls.append(call.copy())
        return super()._traces(call)

    def _add_gates(self, techniques: Techniques, data: Calibration) -> None:
        flow = flow_of(data.graphs)
        choice = Choice(flow, self._structured, self._ledger, data)
        entries, kept = choice.entries(), dict(choice.cuts)
        self._ledger.entries += [entry for group, entry in entries.items() if group not in kept]
        for group, units in kept.items():
            entry, step = entries[group], choice.steps[group]
            is_plain = all(as_constant(arguments(each.node)["weight"], self._constants) for each in group.consumers)
            if step.unit == "width" or group.marks & {Mark.NORMALIZED, Mark.GROUP_NORMALIZED} or not is_plain:
                raise PlanError(
                    f"No mask can stand for the {step.unit} of {entry.name!r}, since more than plain layers read them. "
                    "They can be cut before training: give `example_inputs`, and no pruning a `start` or `topk`."
                )
            gate = Gate(step, choice.rankings[group], group.units, int(units.sum()) // group.families)
            techniques.gates.append(gate)
            techniques.gated.append((entry, gate))
            for role, ends in (("inputs", choice.scorers[group].readers), ("outputs", choice.scorers[group].makers)):
                for site, axis in ends.items():
                    channels = group.units_along(flow.factors, (axis,), 0)
                    getattr(techniques.layers[site.view], role).append(Gated(gate, channels))

    def _add_roundings(self, techniques: Techniques, data: Calibration) -> None:
        """The parts of one tensor share their settings, and take the finest activations that any of them needs."""
        formats: dict[str, list[ActivationFormat]] = defaultdict(list)
        for view, packed in self._quantizer.decided.items():
            formats[view.key].append(packed.activations)
        for view, packed in self._quantizer.decided.items():
            step, name = self._own_steps[self._quantizer.step_for(view.key)], self._constants.names[view.key][0]  # type: ignore[index]
            assert isinstance(step, Quantize)
            update = _PLAIN_BYTES if packed.window and step.convolutions == "auto" and step.bits < 8 else {}
            step = training_form(step).model_copy(update={**update, "convolutions": "always"})
            finest = max(formats[view.key], key=lambda each: (not each.quantized, bool(each.group)))
            layer = techniques.layers[view]
            layer.rounding = techniques.add_rounding(view.key, Rounding(step, finest, name))
            if layer.mask:
                require_a_zero(packed.format.bits, repr(name))
            del self._constants.tensors[packed.key]

        def note_norm(_: Node, weight: Constant, __: Constant | None, norm: Norm) -> Skip:
            folded = FoldedNorm(norm.gain.view if norm.gain else None, norm.variance.view, norm.epsilon)
            techniques.layers[weight.view].norm = folded
            return Skip("it is folded after training")

        for graph in data.graphs:
            rewrite(graph.module, [norm_rule(formats.__contains__, note_norm)], self._constants)
        self._quantizer.decided.clear()

    @contextlib.contextmanager
    def _in_modes(self, modes: Sequence[bool]) -> Iterator[None]:
        modules = list(self.source.model.modules())
        rates = [each for each in modules if isinstance(rate := vars(each).get("layerdrop"), int | float) and not rate]
        try:
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
            for module in rates:
                vars(module)["layerdrop"] = _NeverDrops()
            yield
        finally:
            for module in modules:
                module.training = False
            for module in rates:
                vars(module)["layerdrop"] = 0.0

    def graphs_for(self, call: Call, modes: Sequence[bool]) -> list[Captured]:
        """`modes` says which of the model's modules are training."""
        with TRACING, torch.random.fork_rng(devices=[]), plain_inference(), self._in_modes(modes):
            graphs = self._capture([call])
            for graph in graphs:
                self._drop_no_sparse_weights(graph)
                self._sparsifier.rewrite(graph.module)
        return graphs

    def _drop_no_sparse_weights(self, graph: Captured) -> None:
        """The sparse attention op has no dropout."""
        for node in list(graph.module.graph.nodes):
            if any(step.selects([module_of(node)]) for step in self.plan.attention_steps):
                if op_of(node) == aten.scaled_dot_product_attention:
                    set_argument(node, "dropout_p", 0.0)
                elif op_of(node) == aten.dropout and holds_weights(source := operands(node)[0]):
                    node.replace_all_uses_with(source)
                    node.graph.erase_node(node)

    @property
    def lost(self) -> set[str]:
        return self._pruner.dropper.lost

    def cut_key(self, key: str) -> str:
        return self._pruner.cutter.keys.get(key, key)

    def cut_masks(self, key: str) -> Masks:
        return self._pruner.cutter.masks.get(key, [])

    @property
    def pruned(self) -> list[Pruned]:
        """Without the units behind gates."""
        return self._ledger.entries

    @property
    def notes(self) -> list[str]:
        return [*self.plan.notes, *(self._extended or ())]

    def settled(self, cuts: Iterable[Pruned], on_grid: Iterable[str]) -> Settled:
        return Settled([*self._ledger.entries, *cuts], self._sparsifier.fitted, frozenset(on_grid))
