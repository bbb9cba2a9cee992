"""Rewrite linear and embedding layers into quantized ops.

What happens to a weight is decided once. The rules then apply that decision to every graph of the model.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxcompress import kernels
from fxcompress.algorithms.precision import quantize_as_told, quantize_by_trial
from fxcompress.algorithms.samples import RowSample
from fxcompress.errors import PlanError
from fxcompress.formats.packing import pack, packed_bytes, unpack
from fxcompress.formats.pruned import FLOAT, to_panels
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.graph.constants import Constant, Constants, View, as_constant, covers, readers
from fxcompress.graph.nodes import arguments, fake, is_written, op_name, operands
from fxcompress.graph.observe import Observers
from fxcompress.graph.patterns import OpCall, call, constant, var
from fxcompress.graph.rewrite import Rule, Skip, rule
from fxcompress.kernels.checks import FLOAT_TYPES
from fxcompress.passes.kept import Kept, Thinning
from fxcompress.report import UNSELECTED, Layer
from fxcompress.selection import require_matches
from fxcompress.steps import Quantize

aten = torch.ops.aten

_PRUNED = "pruned_linear"
_QUANTIZABLE = (aten.linear.default, aten.embedding.default, kernels.pruned_linear)


@dataclass
class _Candidate:
    """A weight that only linear and embedding ops read, and that is not yet decided."""

    step: Quantize
    ops: set[str] = field(default_factory=set)
    inputs: RowSample | None = None
    kept: Kept | None = None


@dataclass(frozen=True)
class _Packed:
    key: str
    format: WeightFormat
    activations: ActivationFormat
    error: float
    ops: set[str]
    kept: Kept | None
    """For the values of a pruned weight. Without `pruned_linear` among the ops, it was packed with its zeros."""

    def dequantize(self, constants: Constants) -> Tensor:
        return unpack(constants.tensors[self.key], self.format).dequantize()


def _restore(constants: Constants, parts: dict[View, _Packed], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    whole = torch.empty(shape, dtype=dtype)
    for view, packed in parts.items():
        values = packed.dequantize(constants)
        if packed.kept:
            values = to_panels(values if _PRUNED in packed.ops else packed.kept.compressed(values)[0])
        view.of(whole).copy_(values)
    return whole


def _restore_indices(constants: Constants, packed: _Packed) -> Tensor:
    assert packed.kept
    return packed.kept.compressed(packed.dequantize(constants))[1]


def _layer_name(name: str) -> str:
    return name.removesuffix(".weight")


class Quantizer:
    """The order of calls is `survey`, run the observers, `decide` each of `undecided`, apply `rules`, `release`."""

    def __init__(self, steps: Sequence[Quantize], constants: Constants, thinnings: Mapping[str, Thinning]) -> None:
        self._steps, self._constants, self._thinnings = steps, constants, thinnings
        self._candidates: dict[View, _Candidate] = {}
        self._packed: dict[str, dict[View, _Packed]] = defaultdict(dict)
        self._reasons: dict[str, str] = {}
        matrices = [key for key, tensor in constants.tensors.items() if tensor.ndim > 1]
        for step in steps:
            if step.include != ("*",):
                require_matches(step.include, [name for key in matrices for name in constants.names[key]], "include")
        for key in matrices:
            self._step_for(key)

    def _step_for(self, key: str) -> Quantize | None:
        steps = [step for step in self._steps if step.selects(self._constants.names[key])]
        if len(steps) > 1:
            name = _layer_name(self._constants.names[key][0])
            raise PlanError(f"More than one quantize step selects {name!r}. Exclude it from all but one.")
        return steps[0] if steps else None

    def _obstacle(self, source: Node, uses: list[tuple[Node, Node]]) -> str | None:
        """Why a constant must stay in float. Packing it for some readers and not for others would keep two copies."""
        dtype = fake(source).dtype
        if dtype not in FLOAT_TYPES:
            return f"{dtype} has no quantized kernels"
        if is_written(source):
            return "the model writes to it"
        for reader, view in uses:
            settings = arguments(reader)
            as_weight = [name for name, value in settings.items() if value is view] == ["weight"]
            if reader.target not in _QUANTIZABLE or not as_weight:
                return f"it is read by {op_name(reader.target)}, which has no quantized form for it"
            weight = as_constant(view, self._constants)
            if reader.target == kernels.pruned_linear:
                if (
                    weight is None
                    or settings["format"] != FLOAT
                    or not as_constant(settings["indices"], self._constants)
                ):
                    return "it is not the float values of a constant pruned weight"
                continue
            if weight is None or len(weight.shape) != 2 or 0 in weight.shape:
                return "it is not used as a plain matrix"
            if settings.get("bias") is not None and fake(settings["bias"]).shape != weight.shape[:1]:
                return "its bias is not one value for each output"
        return None

    def survey(self, module: GraphModule) -> Observers:
        """Note the weights of a graph that are not yet decided. The observers sample their inputs."""
        observers: dict[Node, list[Callable[[Tensor], None]]] = defaultdict(list)
        for source in module.graph.find_nodes(op="get_attr"):
            key, uses = source.target, list(readers(source))
            if key not in self._constants.tensors or key in self._reasons:
                continue
            is_weight = any(
                reader.target in _QUANTIZABLE and arguments(reader)["weight"] is view for reader, view in uses
            )
            if not is_weight and not _is_matrix_parameter(self._constants.tensors[key]):
                continue
            step = self._step_for(key)
            reason = self._obstacle(source, uses) if step else UNSELECTED
            if step is None or reason:
                if key not in self._packed:
                    self._reasons[key] = str(reason)
                continue
            for reader, node in uses:
                weight = as_constant(node, self._constants)
                assert weight is not None
                if weight.view not in self._packed.get(key, ()):
                    candidate = self._candidates.setdefault(weight.view, _Candidate(step))
                    candidate.ops.add(op_name(reader.target).partition(".")[2])
                    if reader.target == kernels.pruned_linear:
                        candidate.kept = Kept.of(reader, self._constants)
                    if reader.target != aten.embedding.default:
                        candidate.inputs = candidate.inputs or RowSample(int(fake(operands(reader)[0]).shape[-1]))
                        observers[reader.all_input_nodes[0]].append(candidate.inputs.add)
        return observers

    @property
    def undecided(self) -> list[View]:
        return list(self._candidates)

    def decide(self, view: View, device: torch.device) -> None:
        """The work is done on `device`, and for its kernels."""
        candidate = self._candidates.pop(view)
        step, kept, ops = candidate.step, candidate.kept, candidate.ops
        weight = view.of(self._constants.value(view.key, device).detach())
        if not all(bound.isfinite() for bound in (weight.amin(), weight.amax())):
            self._reasons[view.key] = "it holds NaN or infinity"
            return
        inputs = candidate.inputs.rows() if candidate.inputs else None
        inputs, choice = None if inputs is None else inputs.to(device), None
        if kept:
            name = _layer_name(self._constants.names[view.key][0])
            choice = kept.quantize(weight, step, inputs, name, self._thinnings.get(view.key, Thinning()))
            if choice is None:
                weight, ops = kept.dense(weight), {"linear"}
        format = choice.weight.format if choice else step.format_for(*weight.shape)
        if packed_bytes(format, device) >= weight.nbytes:
            self._reasons[view.key] = "it would be no smaller when packed"
            return
        if choice is None and step.activations == "auto":
            choice = quantize_by_trial(weight, format, step.tolerance, inputs, "embedding" in ops)
        elif choice is None:
            choice = quantize_as_told(
                weight, format, ActivationFormat.parse(step.activations), inputs, "embedding" in ops
            )
        key = self._constants.add(pack(choice.weight), f"{self._constants.names[view.key][0]}.packed")
        self._packed[view.key][view] = _Packed(key, choice.weight.format, choice.activations, choice.error, ops, kept)

    def rules(self) -> list[Rule]:
        def lookup(weight: Constant) -> _Packed | None:
            return self._packed.get(weight.view.key, {}).get(weight.view)

        tensors, packed_weight = self._constants.tensors, constant("weight").where(lookup)

        @rule(call(aten.linear, var("x"), packed_weight, var("bias")))
        def quantize_linear(x: Node, weight: Constant, bias: Any) -> OpCall | Skip:
            packed = self._packed[weight.view.key][weight.view]
            if bias is not None and fake(bias).shape != weight.shape[:1]:
                return Skip("its bias is not one value for each output")
            formats = str(packed.format), str(packed.activations)
            return call(kernels.quantized_linear, x, tensors[packed.key], bias, *formats)

        @rule(call(aten.embedding, packed_weight, var("indices"), ...))
        def quantize_embedding(weight: Constant, indices: Node) -> OpCall:
            packed = self._packed[weight.view.key][weight.view]
            return call(kernels.quantized_embedding, indices, tensors[packed.key], str(packed.format), weight.dtype)

        @rule(call(kernels.pruned_linear, var("x"), packed_weight, var("indices"), var("bias"), var("sparsity"), ...))
        def quantize_pruned(x: Node, weight: Constant, indices: Node, bias: Any, sparsity: str) -> OpCall:
            packed = self._packed[weight.view.key][weight.view]
            formats = str(packed.format), str(packed.activations)
            if _PRUNED not in packed.ops:
                return call(kernels.quantized_linear, x, tensors[packed.key], bias, *formats)
            return call(kernels.pruned_linear, x, tensors[packed.key], indices, bias, sparsity, *formats)

        return [quantize_linear, quantize_embedding, quantize_pruned]

    def release(self, still_read: set[str]) -> None:
        """Free each float weight that no graph reads, if its packed parts can bring all of it back."""
        for key in self._packed.keys() - still_read:
            tensor, parts = self._constants.tensors[key], self._packed[key]
            if covers(parts, tensor.shape):
                restore = functools.partial(_restore, self._constants, dict(parts), tensor.shape, tensor.dtype)
                self._constants.release(key, restore)
            for packed in parts.values():
                if packed.kept and packed.kept.indices.key not in still_read:
                    restore = functools.partial(_restore_indices, self._constants, packed)
                    self._constants.release(packed.kept.indices.key, restore)

    def adopt(self, tensors: Mapping[str, Tensor]) -> None:
        """Take the packed weights that were moved to another device, so that the old ones are freed."""
        keys = {packed.key for parts in self._packed.values() for packed in parts.values()}
        self._constants.tensors |= {key: tensors[key] for key in keys & tensors.keys()}

    def layers(self) -> Iterator[tuple[str, Layer]]:
        for key, tensor in self._constants.tensors.items():
            names = tuple(map(_layer_name, self._constants.names[key]))
            parts = self._packed.get(key, {})
            for number, (view, packed) in enumerate(parts.items()):
                yield (
                    key,
                    Layer(
                        names=names if len(parts) == 1 else tuple(f"{name}[{number}]" for name in names),
                        shape=view.shape,
                        original_bytes=packed.format.rows * packed.format.columns * tensor.itemsize,
                        bytes=self._constants.tensors[packed.key].nbytes,
                        ops=tuple(op if op == _PRUNED else f"quantized_{op}" for op in sorted(packed.ops)),
                        format=packed.format.scheme,
                        activations=str(packed.activations) if packed.ops != {"embedding"} else None,
                        error=packed.error,
                    ),
                )
            if parts and self._constants.is_released(key):
                continue
            if parts or key in self._reasons or _is_matrix_parameter(tensor):
                unknown = "a float copy serves its other uses" if parts else "no captured call reads it"
                size, reason = tensor.nbytes, self._reasons.get(key, unknown)
                yield key, Layer(names=names, shape=tuple(tensor.shape), original_bytes=size, bytes=size, reason=reason)


def _is_matrix_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.ndim > 1
