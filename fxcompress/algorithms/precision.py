"""Quantize one layer by a recipe, and choose by measuring its error how to treat its input.

Most layers take 8-bit activations with one scale per token. In a few, the input has a large offset or outlier
channels, and that rounding would ruin the model. Those get, in order of cost: a balance, groups, float activations.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxcompress.algorithms.direct import DirectGrid
from fxcompress.algorithms.moments import Moments
from fxcompress.algorithms.rounding import GridSearch, gptq, round_to_nearest
from fxcompress.algorithms.scaling import PLAIN, STRENGTHS, Scaling, Strength, gain_for, without_giants
from fxcompress.algorithms.trials import (
    FLOAT,
    MEASURED_OUTPUTS,
    Trial,
    fit_balance,
    informative,
    measured,
    measuring_step,
    relative_error,
    times,
)
from fxcompress.formats.headroom import can_have_headroom
from fxcompress.formats.quantized import (
    SMALLEST_PEAK,
    ActivationFormat,
    Balance,
    QuantizedWeight,
    WeightFormat,
    ceil_div,
)

_FEWEST_ROWS_TO_SCALE = 32
_WORTHWHILE = 0.9
"""A balance must bring the error down to this share."""
_WORTH_A_FOLD = 0.99
"""The same for gains that cost nothing as the model runs, and for the balance of narrow weights on a CPU."""
_WORTH_A_STAGE = 0.5
"""The same for float activations, which a GPU would otherwise use with no kernel to prepare them."""
_FOLDED_GAINS = 1 / 64, 4
"""They change activations that may be float16."""
_HIDDEN_SHARE = 1 / 3
"""Noise of this share of the weights' own error raises the total by 5%."""
_PER_TOKEN_SHARE = 0.7
"""Groups cost little time and float activations a lot, so the step up to groups comes before the tolerance is used."""
_HEADROOM_TOLERANCES = 1.75
"""The whole error, in tolerances, up to which a layer keeps the coarser grid that gives it headroom."""
_SMALL_PAIR_TOLERANCES, _SMALL_PAIR_COST = 1.25, 1.7
"""The same for small pairs, and the factor by which they may raise the error of the weights alone."""
_PAIR_TRIALS: tuple[GridSearch, ...] = "span", "paired"
_ACTIVATION_GROUP = 64
_OPEN_RANGE = float(torch.finfo(torch.float32).max)
"""Stands for a static range that is yet to be measured."""
_STATIC_SHARES = {8: (1.0,), 4: (1.0, 0.7, 0.5, 0.35, 0.25)}
"""Of the largest value seen. At 8 bits, clipping a rare giant would risk more than it gains."""


class Recipe(NamedTuple):
    search: GridSearch = "span"
    uses_gptq: bool = False
    scaling: Scaling = "auto"
    corrects_bias: bool | None = False
    """None does where the layer has an addend already."""
    activations: ActivationFormat | None = None
    """None is the fastest that adds no more than `tolerance` to the error."""
    tolerance: float = 0
    is_static: bool = False
    blind_search: GridSearch = "span"
    """Where nothing is known of the inputs. Clipping might then cut just the weights that matter most."""
    wants_headroom: bool = False
    """Whether this machine's kernel is faster with it."""
    wants_small_pairs: bool = False
    direct: DirectGrid | None = None
    """In place of a search."""


class Evidence(NamedTuple):
    """What is known of a layer. Its statistics were taken before `gain` was folded into its input."""

    rows: Tensor | None = None
    moments: Moments | None = None
    extremes: Tensor | None = None
    gain: Tensor | None = None
    looked_up: bool = False
    has_bias: bool = False
    keeps_zeros: bool = False

    def scaled(self, values: Tensor) -> Tensor:
        return values if self.gain is None else values * self.gain

    @property
    def inputs(self) -> Tensor | None:
        return None if self.rows is None else self.scaled(self.rows)

    @property
    def mean(self) -> Tensor | None:
        if self.moments is not None:
            return self.scaled(self.moments.mean(0))
        has_enough = self.inputs is not None and len(self.inputs) >= _FEWEST_ROWS_TO_SCALE
        return without_giants(self.inputs).mean(0) if has_enough else None  # type: ignore[arg-type]

    def powers(self, is_centred: bool) -> Tensor | None:
        """What the sample shows of the Hessian's diagonal. No input counts as much quieter than a typical one."""
        if (inputs := self.inputs) is None or len(inputs) < _FEWEST_ROWS_TO_SCALE:
            return None
        inputs = without_giants(inputs)
        powers = (inputs - inputs.mean(0) * is_centred).square().mean(0)
        return powers + powers.median()

    def hessian(self, is_centred: bool) -> Tensor | None:
        if self.moments is None:
            return None
        hessian = self.scaled(self.scaled(self.moments.hessian(0, is_centred)).T)
        if self.looked_up:  # an embedding wants each value right, as a layer would whose inputs were unrelated
            hessian.diagonal().add_(hessian.diagonal().median())
        return hessian


class Choice(NamedTuple):
    weight: QuantizedWeight
    activations: ActivationFormat
    error: float
    methods: tuple[str, ...] = ()
    shift: Tensor | None = None
    """To be added to the bias."""


def _is_within(error: float, floor: float, allowed: float) -> bool:
    """`floor` is the error of the weights alone."""
    return error <= math.hypot(floor, max(allowed, _HIDDEN_SHARE * floor))


def _ladder(format: WeightFormat, recipe: Recipe, on_gpu: bool) -> list[tuple[ActivationFormat, float]]:
    """The formats to try, fastest first, each with the error that it may add. A static one has a stand-in range."""
    per_token, tolerance = ActivationFormat(True, fp8=format.fp8), recipe.tolerance
    static = (
        [(dataclasses.replace(recipe.activations or per_token, peak=_OPEN_RANGE), tolerance)]
        if recipe.is_static
        else []
    )
    if recipe.activations:
        return static or [(recipe.activations, tolerance)]
    if on_gpu and (format.bits < 8 or format.groups > 1):  # these meet the tensor cores as 16-bit floats
        faster = []
    elif format.fp8 or on_gpu:  # fp8's precision does not depend on the scale, so groups would not help
        faster = [(per_token, tolerance)]
    else:
        grouped = ActivationFormat(True, format.group or _ACTIVATION_GROUP)
        faster = [(per_token, _PER_TOKEN_SHARE * tolerance), (grouped, tolerance)]
    return [*static, *faster, (FLOAT, tolerance)]


def _measure(
    trial: Trial, quantized: QuantizedWeight, activations: ActivationFormat, extremes: Tensor | None
) -> tuple[float, ActivationFormat]:
    """The error, and the format with its static range filled in. Without a range, it is dynamic."""
    if activations.peak != _OPEN_RANGE:
        return trial.error(quantized, activations), activations
    if extremes is None:
        return _measure(trial, quantized, dataclasses.replace(activations, peak=None), None)
    if quantized.balance:
        extremes = (extremes - quantized.balance.centre) * quantized.balance.gain
    peaks = (
        float((extremes.abs().max() * share).clamp(min=SMALLEST_PEAK)) for share in _STATIC_SHARES[activations.bits]
    )
    options = (dataclasses.replace(activations, peak=peak) for peak in peaks)
    return min(((trial.error(quantized, each), each) for each in options), key=lambda option: option[0])


def _best_scaling(
    weight: Tensor,
    format: WeightFormat,
    recipe: Recipe,
    evidence: Evidence,
    options: Sequence[Callable[[Tensor, Tensor], Balance]],
    worth: float,
) -> Balance | None:
    """Each option fits a balance to a weight and inputs. It is judged on inputs that it was not fitted to."""
    inputs, extremes = evidence.inputs, None if evidence.extremes is None else evidence.scaled(evidence.extremes)
    if inputs is None or len(inputs) < _FEWEST_ROWS_TO_SCALE or not options:
        return None
    is_mean_free = recipe.uses_gptq or recipe.corrects_bias or (recipe.corrects_bias is None and evidence.has_bias)
    trial = Trial.of(weight, inputs[1::2], evidence.looked_up, evidence.mean if is_mean_free else None)
    activations, enough = _ladder(format, recipe, weight.is_cuda)[0]

    def error(balance: Balance | None) -> float:
        return _measure(trial, trial.rounded(format, balance), activations, extremes)[0]

    if (plain := error(None)) <= enough and recipe.scaling == "auto":
        return None
    errors = [error(fit(trial.weight, inputs[0::2])) for fit in options]
    return options[errors.index(min(errors))](weight, inputs) if min(errors) < worth * plain else None


def folded_gain(
    weights: Sequence[Tensor], format: WeightFormat, recipe: Recipe, evidence: Evidence, ties: Tensor
) -> Tensor | None:
    """One gain for layers that share their input, if it is worth folding into what makes that input."""
    stacked = torch.cat([each[:: ceil_div(sum(map(len, weights)), MEASURED_OUTPUTS)].float() for each in weights])

    def option(strength: Strength) -> Callable[[Tensor, Tensor], Balance]:
        def fit(weight: Tensor, inputs: Tensor) -> Balance:
            gain = gain_for(weight, without_giants(inputs), strength, ties).clamp(*_FOLDED_GAINS)
            return Balance(torch.zeros_like(gain), gain, weight.new_zeros(len(weight)))

        return fit

    balance = _best_scaling(stacked, format, recipe, evidence, [*map(option, STRENGTHS[recipe.scaling])], _WORTH_A_FOLD)
    return balance and balance.gain


def _can_widen(format: WeightFormat, recipe: Recipe) -> bool:
    is_plain = recipe.search == "span" and not (recipe.uses_gptq or recipe.direct)
    return is_plain and recipe.activations != FLOAT and can_have_headroom(format)


def _keeps_headroom(format: WeightFormat, recipe: Recipe, evidence: Evidence) -> bool:
    """It takes inputs that are not negative, as after a ReLU. Those must then not be centred."""
    is_wanted = recipe.wants_headroom and _can_widen(format, recipe)
    return is_wanted and evidence.rows is not None and bool((evidence.rows >= 0).all())


def _pairs_cost_little(weight: Tensor, format: WeightFormat, balance: Balance | None) -> bool:
    """Not so for weights that fill their range evenly, or that lie on a grid already."""
    rows = measured(weight).float() / (balance.gain if balance else 1)
    small = dataclasses.replace(format, rows=len(rows), balanced=False)
    plain, paired = ((round_to_nearest(rows, small, search=each).dequantize() - rows).norm() for each in _PAIR_TRIALS)
    return bool(paired <= _SMALL_PAIR_COST * plain)


def _balance(weight: Tensor, format: WeightFormat, recipe: Recipe, evidence: Evidence) -> Balance | None:
    strengths = STRENGTHS[recipe.scaling]
    options = [
        functools.partial(fit_balance, strength=each, centres=not _keeps_headroom(format, recipe, evidence))
        for each in ([PLAIN, *strengths] if strengths else ())
    ]
    if not _ladder(format, recipe, weight.is_cuda)[0][0].quantized and recipe.scaling == "auto":
        worth = _WORTH_A_STAGE
    else:
        is_the_only_scaling = evidence.gain is None and (recipe.uses_gptq or recipe.scaling != "auto")
        worth = _WORTH_A_FOLD if is_the_only_scaling else _WORTHWHILE
    return _best_scaling(weight, format, recipe, evidence, options, worth)


def _mean_error(weight: Tensor, quantized: QuantizedWeight, mean: Tensor) -> Tensor:
    parts = (quantized.rows(start, start + MEASURED_OUTPUTS) for start in range(0, len(weight), MEASURED_OUTPUTS))
    return times(weight, mean) - torch.cat([part.linear(mean, FLOAT) for part in parts])


def quantize_layer(weight: Tensor, format: WeightFormat, recipe: Recipe, evidence: Evidence) -> Choice:
    if _keeps_headroom(format, recipe, evidence):
        # Its inputs are not centred, so the bias has to make up for the error at their mean.
        choice = _quantize(weight, format, recipe._replace(corrects_bias=recipe.corrects_bias or None), evidence)
        if choice.activations.quantized and choice.error <= _HEADROOM_TOLERANCES * recipe.tolerance:
            return choice
    recipe = recipe._replace(wants_headroom=False)
    if recipe.wants_small_pairs and _can_widen(format, recipe):
        choice = _quantize(weight, format, recipe, evidence)
        is_good = choice.activations.quantized and choice.error <= _SMALL_PAIR_TOLERANCES * recipe.tolerance
        if is_good or "small pairs" not in choice.methods:
            return choice
    return _quantize(weight, format, recipe._replace(wants_small_pairs=False), evidence)


def _quantize(weight: Tensor, format: WeightFormat, recipe: Recipe, evidence: Evidence) -> Choice:
    balance = _balance(weight, format, recipe, evidence)
    format = dataclasses.replace(format, balanced=balance is not None)
    corrects = (evidence.has_bias or format.balanced) if recipe.corrects_bias is None else recipe.corrects_bias
    mean, hessian = evidence.mean if corrects else None, evidence.hessian(corrects or format.balanced)
    importance = evidence.powers(corrects or format.balanced) if hessian is None else hessian.diagonal()
    search = recipe.blind_search if importance is None else recipe.search
    methods: list[str] = [] if search == "span" else [search]
    if _keeps_headroom(format, recipe, evidence):
        search, methods = "roomy", ["headroom"]
    elif recipe.wants_small_pairs and _can_widen(format, recipe) and _pairs_cost_little(weight, format, balance):
        search, methods = "paired", ["small pairs"]
    if recipe.direct:
        quantized, methods = recipe.direct.quantized(weight, format), [recipe.direct.describe(format)]
    elif recipe.uses_gptq and hessian is not None:
        quantized, methods = gptq(weight, format, hessian, balance, search, evidence.keeps_zeros), ["gptq", *methods]
    else:
        quantized = round_to_nearest(weight, format, balance, search, importance)
    trial, part = (
        Trial.of(weight, evidence.inputs, evidence.looked_up, mean),
        quantized.rows(step=measuring_step(quantized.codes)),
    )
    ladder, floor = _ladder(format, recipe, weight.is_cuda), trial.error(part, FLOAT)
    extremes = None if evidence.extremes is None else evidence.scaled(evidence.extremes)
    for rung, allowed in ladder[-1:] if trial.inputs is None else ladder:
        error, activations = _measure(trial, part, rung, extremes)
        if _is_within(error, floor, allowed):
            break
    if mean is None:
        return Choice(quantized, activations, error, tuple(methods))
    choice = Choice(quantized, activations, error, (*methods, "bias correction"), _mean_error(weight, quantized, mean))
    if balance is None:
        return choice
    balance.shift.add_(choice.shift)  # type: ignore[arg-type]
    return choice._replace(shift=None)


def quantize_kept(
    values: Tensor,
    format: WeightFormat,
    spread: Callable[[Tensor], Tensor],
    ladder: Sequence[ActivationFormat],
    recipe: Recipe,
    inputs: Tensor | None,
    pruning_error: float,
) -> Choice:
    """For the values of a pruned weight, of which `spread` makes the dense one. The ladder's last step always does."""
    tolerance, methods = max(recipe.tolerance, _HIDDEN_SHARE * pruning_error), tuple[str, ...]()
    if recipe.direct:
        quantized, methods = recipe.direct.quantized(values, format), (recipe.direct.describe(format),)
    else:
        quantized = round_to_nearest(values, format, search=recipe.blind_search)
        methods = (recipe.blind_search,) * (recipe.blind_search != "span")
    weight, rounded = (measured(spread(each)).float() for each in (values, quantized.dequantize()))
    if inputs is None:
        return Choice(quantized, ladder[-1], relative_error(rounded - weight, weight), methods)
    expected = F.linear(inputs, weight)
    floor, *errors = (
        relative_error(F.linear(each.round(inputs), rounded) - expected, informative(expected))
        for each in (FLOAT, *ladder)
    )
    passing = (at for at, error in enumerate(errors) if _is_within(error, floor, tolerance))
    chosen = next(passing, -1)
    return Choice(quantized, ladder[chosen], errors[chosen], methods)
