"""Measure what a format costs one layer, on some of its rows and a sample of its inputs."""

import dataclasses
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.algorithms.rounding import round_to_nearest
from fxcompress.algorithms.scaling import Strength, gain_for, without_giants
from fxcompress.formats.quantized import ActivationFormat, Balance, QuantizedWeight, WeightFormat, ceil_div

FLOAT = ActivationFormat(quantized=False)
MEASURED_OUTPUTS = 512
_FEWEST_TO_CENTRE = 16


def relative_error(error: Tensor, signal: Tensor) -> float:
    """Root mean square over rows, so that a token with huge activations does not hide the others."""
    power = signal.double().square().sum(1)
    ratios = error.double().square().sum(1) / (power + 0.01 * power.median()).clamp(min=1e-300)
    return float(ratios.mean().sqrt())


def informative(outputs: Tensor) -> Tensor:
    """Outputs less what all tokens share and what all channels share: large offsets that make errors look small."""
    if min(outputs.shape) < _FEWEST_TO_CENTRE:
        return outputs
    outputs = outputs - outputs.mean(0)
    return outputs - outputs.mean(1, keepdim=True)


def measuring_step(rows: Tensor) -> int:
    return ceil_div(len(rows), MEASURED_OUTPUTS)


def measured(rows: Tensor) -> Tensor:
    return rows[:: measuring_step(rows)].contiguous()


def times(weight: Tensor, vector: Tensor) -> Tensor:
    """In float32, without a whole copy of the weight."""
    return torch.cat([slab.float() @ vector for slab in weight.split(MEASURED_OUTPUTS)])


def fit_balance(weight: Tensor, inputs: Tensor, strength: Strength, centres: bool = True) -> Balance:
    inputs = without_giants(inputs)
    centre = inputs.mean(0) * centres
    return Balance(centre, gain_for(measured(weight).float(), inputs - centre, strength), times(weight, centre))


class Trial(NamedTuple):
    """`mean` is an input at which the weight's own error will be made up for."""

    weight: Tensor
    inputs: Tensor | None
    looked_up: bool
    mean: Tensor | None
    expected: Tensor
    signal: Tensor

    @staticmethod
    def of(weight: Tensor, inputs: Tensor | None, looked_up: bool = False, mean: Tensor | None = None) -> "Trial":
        """`looked_up` says that an embedding reads the weight."""
        weight = measured(weight).float()
        expected = weight if inputs is None else F.linear(inputs, weight)
        return Trial(weight, inputs, looked_up, mean, expected, informative(expected))

    def rounded(self, format: WeightFormat, balance: Balance | None) -> QuantizedWeight:
        format = dataclasses.replace(format, rows=len(self.weight), balanced=balance is not None)
        return round_to_nearest(self.weight, format, balance)

    def output_error(self, quantized: QuantizedWeight, activations: ActivationFormat) -> float:
        assert self.inputs is not None
        errors = quantized.linear(self.inputs, activations) - self.expected
        if self.mean is not None:
            errors -= quantized.linear(self.mean, FLOAT) - self.weight @ self.mean
        return relative_error(errors, self.signal)

    def error(self, quantized: QuantizedWeight, activations: ActivationFormat) -> float:
        of_outputs = 0 if self.inputs is None else self.output_error(quantized, activations)
        needs_rows = self.inputs is None or self.looked_up
        return max(of_outputs, relative_error(quantized.dequantize() - self.weight, self.weight) if needs_rows else 0)
