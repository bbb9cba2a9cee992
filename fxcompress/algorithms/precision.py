"""Choose for one layer, by measuring its error, how to treat its input.

Most layers take 8-bit activations with one scale per token. In a few, the input has a large offset or outlier
channels, and that rounding would ruin the model. Those get, in order of cost: a balance, groups, float activations.
"""

import dataclasses
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.algorithms.rounding import round_to_nearest
from fxcompress.formats.quantized import ActivationFormat, Balance, QuantizedWeight, WeightFormat, ceil_div

FLOAT = ActivationFormat(quantized=False)

_MEASURED_OUTPUTS = 512
_FEWEST_ROWS_TO_BALANCE = 32
_STRENGTHS = (0.0, 0.25, 0.5)
"""Powers of a channel's spread to move from the input into the weight. 0 only centres."""
_WORTHWHILE = 0.9
"""A balance must bring the error down to this share."""
_HIDDEN_SHARE = 1 / 3
"""Noise of this share of the weights' own error raises the total by 5%."""
_ACTIVATION_GROUP = 64


@dataclass(frozen=True)
class Choice:
    weight: QuantizedWeight
    activations: ActivationFormat
    error: float


def _relative(error: Tensor, signal: Tensor) -> float:
    """Root mean square over rows, so that a token with huge activations does not hide the others."""
    power = signal.double().square().sum(1)
    ratios = error.double().square().sum(1) / (power + 0.01 * power.median()).clamp(min=1e-300)
    return float(ratios.mean().sqrt())


def _informative(outputs: Tensor) -> Tensor:
    """Outputs less what all tokens share and what all channels share: large offsets that make errors look small."""
    if min(outputs.shape) < _FEWEST_ROWS_TO_BALANCE // 2:
        return outputs
    outputs = outputs - outputs.mean(0)
    return outputs - outputs.mean(1, keepdim=True)


def _fit_balance(weight: Tensor, inputs: Tensor, strength: float) -> Balance:
    centre = inputs.mean(0)
    spread = (inputs - centre).square().mean(0).sqrt()
    typical = spread.median().clamp(min=torch.finfo(torch.float32).tiny)
    # Channels that were quiet in the sample are not amplified: they may be loud on other inputs.
    gain = (spread / typical).clamp(1, 1e4) ** -strength
    shift = torch.cat([slab.float() @ centre for slab in weight.split(4096)])
    return Balance(centre, gain, shift)


class _Trial:
    """Measures formats on some of a weight's rows."""

    def __init__(self, weight: Tensor, format: WeightFormat, inputs: Tensor | None, looked_up: bool) -> None:
        self.weight = weight[:: ceil_div(len(weight), _MEASURED_OUTPUTS)].float().contiguous()
        self._format = dataclasses.replace(format, rows=len(self.weight))
        self._inputs, self._looked_up = inputs, looked_up
        if inputs is not None:
            self._expected = F.linear(inputs, self.weight)
            self._signal = _informative(self._expected)

    def quantize(self, balance: Balance | None) -> QuantizedWeight:
        return round_to_nearest(self.weight, dataclasses.replace(self._format, balanced=bool(balance)), balance)

    def error(self, quantized: QuantizedWeight, activations: ActivationFormat) -> float:
        errors = []
        if self._inputs is not None:
            errors.append(_relative(quantized.linear(self._inputs, activations) - self._expected, self._signal))
        if self._inputs is None or self._looked_up:
            errors.append(_relative(quantized.dequantize() - self.weight, self.weight))
        return max(errors)


def _ladder(format: WeightFormat) -> list[ActivationFormat]:
    grouped = ActivationFormat(True, format.group or _ACTIVATION_GROUP)
    return [ActivationFormat(True), grouped, FLOAT]


def choose(
    weight: Tensor,
    format: WeightFormat,
    activations: ActivationFormat | None,
    tolerance: float,
    inputs: Tensor | None,
    looked_up: bool,
) -> Choice:
    """Quantize a weight. `activations` of None is chosen here, from `inputs`: rows that the layer has seen."""
    inputs = inputs if inputs is not None and inputs.any() else None
    can_balance = activations is None and inputs is not None and len(inputs) >= _FEWEST_ROWS_TO_BALANCE
    # A balance is judged on rows that it was not fitted to.
    trial = _Trial(weight, format, inputs[1::2] if inputs is not None and can_balance else inputs, looked_up)
    ladder = [activations] if activations else _ladder(format) if inputs is not None else [FLOAT]

    best, strength = trial.quantize(None), None
    bar = trial.error(best, ladder[0])
    if inputs is not None and can_balance and bar > tolerance:
        bar *= _WORTHWHILE
        for candidate in _STRENGTHS:
            quantized = trial.quantize(_fit_balance(trial.weight, inputs[0::2], candidate))
            if (error := trial.error(quantized, ladder[0])) < bar:
                best, strength, bar = quantized, candidate, error

    floor = trial.error(best, FLOAT)
    allowed = floor**2 + max(tolerance, _HIDDEN_SHARE * floor) ** 2
    for chosen in ladder:
        if (error := trial.error(best, chosen)) ** 2 <= allowed:
            break
    balance = None if inputs is None or strength is None else _fit_balance(weight, inputs, strength)
    return Choice(round_to_nearest(weight, dataclasses.replace(format, balanced=bool(balance)), balance), chosen, error)
