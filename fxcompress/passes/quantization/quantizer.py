"""Decide once what happens to each weight, and apply that to every graph of the model."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxcompress import kernels
from fxcompress.algorithms.precision import Evidence, Recipe, folded_gain, quantize_layer
from fxcompress.errors import PlanError
from fxcompress.formats.packing import CPU, pack, packed_bytes
from fxcompress.formats.quantized import WeightFormat
from fxcompress.graph.constants import View, as_constant, covers, readers
from fxcompress.graph.nodes import arguments
from fxcompress.graph.rewrite import rewrite
from fxcompress.kernels.cpu.dot import Operands
from fxcompress.kernels.cpu.targets import host_target
from fxcompress.passes.ledger import Ledger, Thinning, only_step
from fxcompress.passes.quantization.candidates import PRUNED, Candidate, obstacle, op_for
from fxcompress.passes.quantization.convolutions import FUSIONS, mend_layouts
from fxcompress.passes.quantization.decisions import Gains, Packed, quantizing_rules, restore, restore_indices
from fxcompress.passes.quantization.folding import Fold, apply_folds, find_link
from fxcompress.passes.quantization.kept import Kept
from fxcompress.report import UNSELECTED, Layer
from fxcompress.selection import require_matches
from fxcompress.steps import Quantize


def layer_name(name: str) -> str:
    return name.removesuffix(".weight")


def _is_matrix_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.ndim > 1


class Quantizer:
    """The order of calls is `survey`, watch the candidates' inputs, `fold` and `decide` them, `apply`, `release`."""

    def __init__(self, steps: Sequence[Quantize], ledger: Ledger, device: torch.device) -> None:
        self.steps, self.constants, self._thinnings = steps, ledger.constants, ledger.thinnings
        self._on_grid = ledger.settled.on_grid if ledger.settled else ()
        self.device = device
        """The work is done there, and for its kernels."""
        self.has_data = False
        self.decided: dict[View, Packed] = {}
        self._reasons: dict[str, str] = {}
        self._gains: dict[View, Gains] = defaultdict(Gains)
        self.folds: list[Fold] = []
        matrices = [key for key, tensor in self.constants.tensors.items() if tensor.ndim > 1]
        for step in steps:
            if step.include != ("*",):
                require_matches(
                    step.include, [name for key in matrices for name in self.constants.names[key]], "include"
                )
        for key in matrices:
            self.step_for(key)

    def name_of(self, key: str) -> str:
        return layer_name(self.constants.names[key][0])

    def step_for(self, key: str) -> Quantize | None:
        selecting = [step for step in self.steps if step.selects(self.constants.names[key])]
        return only_step(selecting, self.name_of(key), "quantize")

    def survey(self, modules: Sequence[GraphModule]) -> list[Candidate]:
        """The weights of these graphs that are not yet decided, in the order of their use."""
        candidates: dict[View, Candidate] = {}
        packed_keys = {view.key for view in self.decided}
        for source in (node for module in modules for node in module.graph.find_nodes(op="get_attr")):
            key, uses = source.target, list(readers(source))
            if key not in self.constants.tensors or key in self._reasons:
                continue
            is_weight = any(op_for(reader) and arguments(reader)["weight"] is view for reader, view in uses)
            if not is_weight and not _is_matrix_parameter(self.constants.tensors[key]):
                continue
            step = self.step_for(key)
            reason = obstacle(source, uses, step, self.constants, self.device) if step else UNSELECTED
            if step is None or reason:
                if key not in packed_keys:
                    self._reasons[key] = str(reason)
                continue
            for reader, node in uses:
                weight = as_constant(node, self.constants)
                assert weight is not None
                if weight.view not in self.decided:
                    candidate = candidates.setdefault(weight.view, Candidate(weight.view, step))
                    candidate.calls.append(reader)
                    if reader.target == kernels.pruned_linear:
                        candidate.kept = Kept.of(reader, self.constants)
        return [each for each in candidates.values() if self._can_pack(each)]

    def _can_pack(self, candidate: Candidate) -> bool:
        key = candidate.view.key
        weight = candidate.view.of(self.constants.value(key).detach())
        if not all(bound.isfinite() for bound in (weight.amin(), weight.amax())):
            self._reasons[key] = "it holds NaN or infinity"
        elif not candidate.kept and self._gains_nothing(key, candidate.format, weight):
            self._reasons[key] = "it would be no smaller when packed"
        else:
            return True
        return False

    def _gains_nothing(self, key: str, format: WeightFormat, weight: Tensor) -> bool:
        return packed_bytes(format, self.device) >= weight.nbytes and self.constants.names[key][0] not in self._on_grid

    def recipe(self, candidate: Candidate) -> Recipe:
        recipe = candidate.step.recipe(candidate.format, self.has_data)
        if self.device == CPU and "linear" in candidate.ops:
            recipe = recipe._replace(wants_small_pairs=host_target().gains_from_small_pairs(Operands(8)))
        if not candidate.has_one_input or candidate.step.bias_correction is False:
            return recipe._replace(corrects_bias=False)
        return recipe._replace(wants_headroom=self.device == CPU and host_target().gains_from_headroom(Operands(8)))

    def evidence(self, candidate: Candidate) -> Evidence:
        inputs, gain = candidate.inputs, self._gains[candidate.view].inputs
        rows, moments = (inputs.sample.rows(), inputs.moments) if inputs else (None, None)
        moments, extremes = moments if moments and moments.count else None, inputs.extremes if inputs else None
        if (moments and not moments.is_finite) or (extremes is not None and not extremes.isfinite().all()):
            raise PlanError(
                f"The calibration data gives NaN or infinity in the input of {self.name_of(candidate.view.key)!r}."
            )
        has_bias = all(arguments(node)["bias"] is not None for node in candidate.products)
        rows, gain = (None if each is None else each.to(self.device) for each in (rows, gain))
        return Evidence(rows, moments, extremes, gain, "embedding" in candidate.ops, has_bias, bool(candidate.kept))

    def fold(self, ready: Sequence[Candidate]) -> None:
        """Scale the inputs of these layers, where a norm or another of them can do that for nothing."""
        plain = {each.view: each for each in ready if each.ops == {"linear"} and self.has_data}
        by_inputs: dict[object, list[Candidate]] = defaultdict(list)
        for candidate in plain.values():
            by_inputs[candidate.inputs].append(candidate)
        for siblings in by_inputs.values():
            first, calls = (
                min(siblings, key=lambda each: each.format.bits),
                [n for each in siblings for n in each.calls],
            )
            if any(self.recipe(each).scaling == "none" for each in siblings):
                continue
            link = find_link(calls, self.constants, lambda view: plain[view].calls if view in plain else ())
            if link is None:
                continue
            weights, ties = (
                [each.matrix(self.constants, self.device) for each in siblings],
                link.channels.to(self.device),
            )
            if (gain := folded_gain(weights, first.format, self.recipe(first), self.evidence(first), ties)) is None:
                continue
            self.folds.append(Fold(link._replace(nodes=set()), frozenset(each.view for each in siblings), gain.cpu()))
            for each in siblings:
                self._gains[each.view] = self._gains[each.view]._replace(inputs=gain.cpu())
            if isinstance(link.maker, View):
                earlier, rows = self._gains[link.maker], link.gain_of_channels(gain.cpu())
                self._gains[link.maker] = earlier._replace(
                    outputs=rows if earlier.outputs is None else rows * earlier.outputs
                )

    def decide(self, candidate: Candidate) -> None:
        view, kept, ops, gains = candidate.view, candidate.kept, candidate.ops, self._gains[candidate.view]
        weight, choice = gains.applied(candidate.matrix(self.constants, self.device)), None
        recipe, evidence = self.recipe(candidate), self.evidence(candidate)
        if kept:
            thinning, name = self._thinnings.get(view.key, Thinning()), self.name_of(view.key)
            choice = kept.quantize(weight, candidate.format, recipe, evidence.rows, name, thinning)
            if choice is None:
                weight, ops = kept.dense(weight), {"linear"}
            if self._gains_nothing(view.key, choice.weight.format if choice else candidate.format, weight):
                self._reasons[view.key] = "it would be no smaller when packed"
                return
        quantized, activations, error, methods, shift = choice or quantize_layer(
            weight, candidate.format, recipe, evidence
        )
        if view in self.decided:
            self.constants.tensors[key := self.decided[view].key] = pack(quantized)
        else:
            key = self.constants.add(pack(quantized), f"{self.constants.names[view.key][0]}.packed")
        methods, shift = (
            (*["folded scales"] * (gains.inputs is not None), *methods),
            None if shift is None else shift.cpu(),
        )
        self.decided[view] = Packed(
            key, quantized.format, activations, error, methods, ops, kept, candidate.window, gains, shift
        )

    def apply(self, module: GraphModule) -> None:
        if self.folds:
            apply_folds(module, self.folds, self.constants)
        rewrite(module, [*quantizing_rules(self.decided, self.constants), *FUSIONS], self.constants)
        mend_layouts(module, self.constants)

    def _parts(self) -> dict[str, dict[View, Packed]]:
        parts: dict[str, dict[View, Packed]] = defaultdict(dict)
        for view, packed in self.decided.items():
            parts[view.key][view] = packed
        return parts

    def release(self, still_read: Collection[str]) -> None:
        """Free each float weight that no graph reads, if its packed parts can bring all of it back."""
        for key, parts in self._parts().items():
            tensor = self.constants.tensors[key]
            if key not in still_read and not self.constants.is_released(key) and covers(parts, tensor.shape):
                self.constants.release(
                    key, functools.partial(restore, self.constants, parts, tensor.shape, tensor.dtype)
                )
            for packed in parts.values() if key not in still_read else ():
                if packed.kept and packed.kept.indices.key not in still_read:
                    restorer = functools.partial(restore_indices, self.constants, packed)
                    self.constants.release(packed.kept.indices.key, restorer)

    def adopt(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the packed weights that were moved to another device, so that the old ones are freed."""
        keys = {packed.key for packed in self.decided.values()}
        self.constants.tensors |= {key: tensors[key] for key in keys & tensors.keys()}

    def layers(self) -> Iterator[tuple[str, Layer]]:
        by_key = self._parts()
        for key, tensor in self.constants.tensors.items():
            names, parts = tuple(map(layer_name, self.constants.names[key])), by_key.get(key, {})
            for number, (view, packed) in enumerate(parts.items()):
                yield (
                    key,
                    Layer(
                        names=names if len(parts) == 1 else tuple(f"{name}[{number}]" for name in names),
                        shape=view.shape,
                        original_bytes=packed.format.rows * packed.format.columns * tensor.itemsize,
                        bytes=self.constants.tensors[packed.key].nbytes,
                        ops=tuple(op if op == PRUNED else f"quantized_{op}" for op in sorted(packed.ops)),
                        format=packed.format.scheme,
                        activations=str(packed.activations) if packed.ops != {"embedding"} else None,
                        error=packed.error,
                        methods=packed.methods,
                    ),
                )
            if parts and self.constants.is_released(key):
                continue
            if parts or key in self._reasons or _is_matrix_parameter(tensor):
                unknown = "a float copy serves its other uses" if parts else "no captured call reads it"
                size, reason = tensor.nbytes, self._reasons.get(key, unknown)
                yield key, Layer(names=names, shape=tuple(tensor.shape), original_bytes=size, bytes=size, reason=reason)
