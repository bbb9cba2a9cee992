"""Choose for one layer, by measuring its error, how to treat its input.

Most layers take 8-bit activations with one scale per token. In a few, the input has a large offset or outlier
channels, and that rounding would ruin the model. Those get, in order of cost: a balance, groups, float activations.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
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
"""How far to even out each channel's size in the input and in the weight. 0 only centres; 0.5 makes them equal."""
_WORTHWHILE = 0.9
"""A balance must bring the error down to this share."""
_WORTH_A_STAGE = 0.5
"""The same for float activations, which a GPU would otherwise use with no kernel to prepare them."""
_HIDDEN_SHARE = 1 / 3
"""Noise of this share of the weights' own error raises the total by 5%."""
_PER_TOKEN_SHARE = 0.7
"""Groups cost little time and float activations a lot, so the step up to groups comes before the tolerance is used."""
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


def _is_within(error: float, floor: float, allowed: float) -> bool:
    """`floor` is the error of the weights alone."""
    return error <= math.hypot(floor, max(allowed, _HIDDEN_SHARE * floor))


def _measured_rows(weight: Tensor) -> Tensor:
    return weight[:: ceil_div(len(weight), _MEASURED_OUTPUTS)].float().contiguous()


def _relative_spread(values: Tensor) -> Tensor:
    """Each column's size against a typical column. Quiet ones count as less quiet: other inputs may wake them."""
    spread = values.square().mean(0).sqrt()
    return (spread / spread.median()).nan_to_num(1, posinf=1).clamp(0.25, 1e4)


def _fit_balance(weight: Tensor, inputs: Tensor, strength: float) -> Balance:
    # A few tokens, such as a sequence's first, are hundreds of times longer than the rest. They must not set the fit.
    lengths = inputs.norm(dim=1, keepdim=True)
    inputs = inputs * (2 * lengths.median() / lengths).clamp(max=1).nan_to_num(1)
    centre = inputs.mean(0)
    gain = (_relative_spread(_measured_rows(weight)) / _relative_spread(inputs - centre)) ** strength
    return Balance(centre, gain, torch.cat([slab.float() @ centre for slab in weight.split(_MEASURED_OUTPUTS)]))


class _Trial:
    """Measures formats on some of a weight's rows."""

    def __init__(self, weight: Tensor, format: WeightFormat, inputs: Tensor | None, looked_up: bool) -> None:
        self.weight = _measured_rows(weight)
        self.quantized = _quantize(self.weight, format, None)
        self._inputs, self._looked_up = inputs, looked_up
        if inputs is not None:
            self._expected = F.linear(inputs, self.weight)
            self._signal = _informative(self._expected)

    def error(self, activations: ActivationFormat) -> float:
        errors = []
        if self._inputs is not None:
            errors.append(_relative(self.quantized.linear(self._inputs, activations) - self._expected, self._signal))
        if self._inputs is None or self._looked_up:
            errors.append(_relative(self.quantized.dequantize() - self.weight, self.weight))
        return max(errors)


def _ladder(format: WeightFormat, tolerance: float, on_gpu: bool) -> list[tuple[ActivationFormat, float]]:
    """The formats that are faster than float, fastest first, each with the error that it may add."""
    if on_gpu and (format.bits == 4 or format.groups > 1):  # these meet the tensor cores as 16-bit floats
        return []
    if format.fp8:  # its precision does not depend on the scale, so groups would not help
        return [(ActivationFormat(True, fp8=True), tolerance)]
    if on_gpu:
        return [(ActivationFormat(True), tolerance)]
    grouped = ActivationFormat(True, format.group or _ACTIVATION_GROUP)
    return [(ActivationFormat(True), _PER_TOKEN_SHARE * tolerance), (grouped, tolerance)]


def _quantize(weight: Tensor, format: WeightFormat, balance: Balance | None) -> QuantizedWeight:
    return round_to_nearest(weight, dataclasses.replace(format, rows=len(weight), balanced=bool(balance)), balance)


def _best_strength(trial: _Trial, fitting: Tensor, activations: ActivationFormat, enough: float) -> float | None:
    """The strength of balance to use, if one is worth its cost. The trial is left with the winner."""
    bar, best, kept = trial.error(activations), None, trial.quantized
    if bar <= enough:
        return None
    bar *= _WORTHWHILE if activations.quantized else _WORTH_A_STAGE
    for strength in _STRENGTHS:
        trial.quantized = _quantize(trial.weight, kept.format, _fit_balance(trial.weight, fitting, strength))
        if (error := trial.error(activations)) < bar:
            bar, best, kept = error, strength, trial.quantized
    trial.quantized = kept
    return best


def quantize_as_told(
    weight: Tensor, format: WeightFormat, activations: ActivationFormat, inputs: Tensor | None, looked_up: bool
) -> Choice:
    """`inputs` are rows that the layer has seen. `looked_up` says that an embedding reads the weight."""
    error = _Trial(weight, format, inputs, looked_up).error(activations)
    return Choice(_quantize(weight, format, None), activations, error)


def quantize_by_trial(
    weight: Tensor, format: WeightFormat, tolerance: float, inputs: Tensor | None, looked_up: bool
) -> Choice:
    """Use the fastest activations that add no more than `tolerance` to the error."""
    if inputs is None:
        return quantize_as_told(weight, format, FLOAT, None, looked_up)
    ladder, balance = _ladder(format, tolerance, weight.is_cuda), None
    if len(inputs) < _FEWEST_ROWS_TO_BALANCE:
        trial = _Trial(weight, format, inputs, looked_up)
    else:
        trial = _Trial(weight, format, inputs[1::2], looked_up)  # judged on rows that the balance was not fitted to
        fastest = ladder[0] if ladder else (FLOAT, tolerance)
        if (strength := _best_strength(trial, inputs[0::2], *fastest)) is not None:
            balance = _fit_balance(weight, inputs, strength)
    quantized, floor = _quantize(weight, format, balance), trial.error(FLOAT)
    for activations, allowed in ladder:
        error = trial.error(activations)
        if _is_within(error, floor, allowed):
            return Choice(quantized, activations, error)
    return Choice(quantized, FLOAT, floor)


def quantize_kept(
    values: Tensor,
    format: WeightFormat,
    spread: Callable[[Tensor], Tensor],
    ladder: Sequence[ActivationFormat],
    tolerance: float,
    inputs: Tensor | None,
    pruning_error: float,
) -> Choice:
    """For the values of a pruned weight, of which `spread` makes the dense one. The ladder's last step always does."""
    tolerance = max(tolerance, _HIDDEN_SHARE * pruning_error)
    quantized = round_to_nearest(values, format)
    weight, rounded = (_measured_rows(spread(each)) for each in (values, quantized.dequantize()))
    if inputs is None:
        return Choice(quantized, ladder[-1], _relative(rounded - weight, weight))
    expected = F.linear(inputs, weight)
    floor, *errors = (
        _relative(F.linear(each.round(inputs), rounded) - expected, _informative(expected)) for each in (FLOAT, *ladder)
    )
    passing = (at for at, error in enumerate(errors) if _is_within(error, floor, tolerance))
    chosen = next(passing, -1)
    return Choice(quantized, ladder[chosen], errors[chosen])
