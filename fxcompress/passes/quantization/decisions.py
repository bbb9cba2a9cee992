"""What was decided for each weight, and the rules that apply it to any graph of the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxcompress import kernels
from fxcompress.formats.packing import unpack
from fxcompress.formats.pruned import to_panels
from fxcompress.formats.quantized import ActivationFormat, WeightFormat
from fxcompress.formats.windows import Window
from fxcompress.graph.constants import Constant, Constants, View, as_constant
from fxcompress.graph.nodes import fake
from fxcompress.graph.patterns import OpCall, any_of, call, constant, var
from fxcompress.graph.rewrite import Rule, Skip, rule
from fxcompress.passes.quantization.candidates import PRUNED
from fxcompress.passes.quantization.convolutions import CONVOLUTIONS, window_of
from fxcompress.passes.quantization.kept import Kept

aten = torch.ops.aten


class Gains(NamedTuple):
    """What folding put on a layer's input and on its output."""

    inputs: Tensor | None = None
    outputs: Tensor | None = None

    def applied(self, weight: Tensor, power: int = 1) -> Tensor:
        """A power of -1 undoes them."""
        weight = weight if self.inputs is None else weight * self.inputs.to(weight.device) ** -power
        return weight if self.outputs is None else weight * self.outputs.to(weight.device)[:, None] ** power


class Packed(NamedTuple):
    key: str
    format: WeightFormat
    activations: ActivationFormat
    error: float
    methods: tuple[str, ...]
    ops: set[str]
    kept: Kept | None
    """For the values of a pruned weight. Without `pruned_linear` among the ops, it was packed with its zeros."""
    window: Window | None
    gains: Gains
    shift: Tensor | None

    def dequantize(self, constants: Constants) -> Tensor:
        """The matrix that the model's own weight stands for."""
        return self.gains.applied(unpack(constants.tensors[self.key], self.format).dequantize(), -1)

    def bias(self, old: Node | None, dtype: torch.dtype, constants: Constants) -> Any:
        """What takes the place of a call's bias."""
        gain, shift = self.gains.outputs, self.shift
        if shift is None and (gain is None or old is None):
            return old
        known = as_constant(old, constants)
        if known or old is None:
            bias = known.value.float() * (1 if gain is None else gain) if known else 0
            return (bias + (torch.tensor(0) if shift is None else shift)).to(dtype)
        scaled: Any = old if gain is None else call(aten.mul.Tensor, old, gain.to(dtype))
        return scaled if shift is None else call(aten.add.Tensor, scaled, shift.to(dtype))


def restore(constants: Constants, parts: Mapping[View, Packed], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    whole = torch.empty(shape, dtype=dtype)
    for view, packed in parts.items():
        values = packed.dequantize(constants)
        if packed.kept:
            values = to_panels(values if PRUNED in packed.ops else packed.kept.compressed(values)[0])
        view.of(whole).copy_(packed.window.as_weight(values) if packed.window else values)
    return whole


def restore_indices(constants: Constants, packed: Packed) -> Tensor:
    assert packed.kept
    return packed.kept.compressed(packed.dequantize(constants))[1]


def quantizing_rules(decided: Mapping[View, Packed], constants: Constants) -> list[Rule]:
    tensors, packed_weight = constants.tensors, constant("weight").where(lambda weight: weight.view in decided)

    def operands_for(weight: Constant, bias: Any) -> tuple[Tensor, Any, str, str]:
        packed = decided[weight.view]
        return (
            tensors[packed.key],
            packed.bias(bias, weight.dtype, constants),
            str(packed.format),
            str(packed.activations),
        )

    @rule(call(aten.linear, var("x"), packed_weight, var("bias")))
    def quantize_linear(x: Node, weight: Constant, bias: Any) -> OpCall:
        if bias is not None and fake(bias).shape != weight.shape[:1]:  # only in a graph that came after the decision
            gain = decided[weight.view].gains.outputs
            addend = bias if gain is None else call(aten.mul.Tensor, bias, gain.to(weight.dtype))
            return call(aten.add.Tensor, call(kernels.quantized_linear, x, *operands_for(weight, None)), addend)
        return call(kernels.quantized_linear, x, *operands_for(weight, bias))

    @rule(call(aten.embedding, packed_weight, var("indices"), ...))
    def quantize_embedding(weight: Constant, indices: Node) -> OpCall | Skip:
        packed = decided[weight.view]
        if any(gain is not None for gain in packed.gains):
            return Skip("its packed values are scaled for a linear layer")
        return call(kernels.quantized_embedding, indices, tensors[packed.key], str(packed.format), weight.dtype)

    @rule(any_of(call(op, var("x"), packed_weight, var("bias"), ...).where(window_of) for op in CONVOLUTIONS))
    def quantize_convolution(node: Node, x: Node, weight: Constant, bias: Any) -> OpCall:
        codes, bias, *formats = operands_for(weight, bias)
        return call(kernels.quantized_convolution, x, codes, bias, None, str(window_of(node)), *formats, None, None)

    @rule(call(kernels.pruned_linear, var("x"), packed_weight, var("indices"), var("bias"), var("sparsity"), ...))
    def quantize_pruned(x: Node, weight: Constant, indices: Node, bias: Any, sparsity: str) -> OpCall:
        codes, bias, *formats = operands_for(weight, bias)
        if PRUNED not in decided[weight.view].ops:
            return call(kernels.quantized_linear, x, codes, bias, *formats)
        return call(kernels.pruned_linear, x, codes, indices, bias, sparsity, *formats)

    return [quantize_linear, quantize_embedding, quantize_convolution, quantize_pruned]
