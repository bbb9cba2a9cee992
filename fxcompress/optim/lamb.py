"""1-bit LAMB (Li and others, 2021)."""

import numpy as np

from fxcompress.kernels.formulas import Symbol
from fxcompress.kernels.sweeps import Entry, if_positive
from fxcompress.optim import arithmetic
from fxcompress.optim.adam import OnebitAdam
from fxcompress.optim.options import LambOptions
from fxcompress.optim.step import Step, on_the_host


def _total_squares(at: Entry, *values: Symbol) -> None:
    for each in values:
        at.total("sum", each * each)


def _measure_exact(at: Entry) -> None:
    _total_squares(at, arithmetic.weight(at), arithmetic.direction(at, arithmetic.update_moments(at)))


def _descend_exactly(at: Entry) -> None:
    arithmetic.descend(at, arithmetic.exact_momentum(at))


def _measure_momentum(at: Entry) -> None:
    _total_squares(at, at.exp_avg)


def _start_variance(at: Entry) -> None:
    at.store("relative_variance", at.is_real / at.variance_correction)


def _measure(at: Entry, momentum: Symbol) -> None:
    """The live variance is kept in units of the frozen one, so that the factor takes one root for a whole tensor."""
    implied = (momentum - at.beta1 * arithmetic.momentum(at)) * at.gain1
    variance = at.store("relative_variance", at.beta2 * at.relative_variance + at.rest2 * implied * implied)
    at.total("least", if_positive(arithmetic.live(at, at.is_real), variance, float("inf")))
    if at.has("weight_decay"):
        live = arithmetic.live(at, momentum)
        _total_squares(at, live * at.momentum_correction, arithmetic.direction(at, live))
    arithmetic.keep_momentum(at, momentum)


def _descend(at: Entry) -> None:
    arithmetic.descend(at, arithmetic.live(at, arithmetic.momentum(at)))


def _root_of_ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """1 where either is zero."""
    return np.sqrt(np.divide(top, bottom, out=np.ones_like(top), where=(top > 0) & (bottom > 0)))


class OnebitLamb(OnebitAdam):
    """LAMB up to `freeze_step`. Then variances and trust ratios are frozen, and the ranks exchange signs."""

    _options = LambOptions
    _shares_one_scale = True

    def get_lamb_coeffs(self) -> list[float]:
        """What the learning rate was multiplied by in the last step of each parameter that has had one."""
        states = (self.state.get(each, {}) for group in self.param_groups for each in group["params"])
        return [each["coefficient"] for each in states if "coefficient" in each]

    def _exact_step(self, step: Step) -> None:
        weights, directions = on_the_host(step.run(_measure_exact))
        is_known, decay = (weights > 0) & (directions > 0), step.option("coeff_beta")
        ratio = _root_of_ratio(weights, directions).clip(step.option("min_coeff"), step.option("max_coeff"))
        mean = step.recall("mean_ratio")
        step.remember("mean_ratio", np.where(is_known, decay * mean + (1 - decay) * ratio, mean))
        self._scale(step, np.where(is_known, ratio, 1))
        step.run(_descend_exactly)
        step.discard("relative_variance")

    def _freeze(self, step: Step) -> None:
        chosen, step.chosen = step.chosen, np.array(["relative_variance" not in each for each in step.cohort.states])
        if step.cohort.is_deepspeeds:
            sizes = np.sqrt(on_the_host(step.run(_measure_momentum))[0] / step.cohort.exchange.rows.sizes)
            step.remember("equaliser", np.divide(sizes.mean(), sizes, out=np.ones_like(sizes), where=sizes > 0))
            step.set(equaliser=step.recall("equaliser"))
        step.remember("factor", np.ones(len(chosen)))
        step.provide("relative_variance")
        step.run(_start_variance)
        step.chosen = chosen

    def _compressed_step(self, step: Step) -> None:
        if any("relative_variance" not in each for each in step.cohort.states):
            self._freeze(step)
        beta1, beta2 = step.option("betas").T
        step.set(gain1=1 / (1 - beta1))
        least, *squares = on_the_host(step.reduce(arithmetic.local_momentum, _measure, step.cohort.is_deepspeeds))
        step.pack_momenta()

        seen = np.where(step.option("bias_correction"), 1 - beta2 ** step.recall("step"), 1)
        factor = np.sqrt(seen / least.clip(min=np.finfo(np.float32).tiny))
        if squares:
            share = np.where(squares[0] > 0, _root_of_ratio(*squares).clip(max=1), 0)
            factor = np.where(step.option("weight_decay") > 0, share * factor + 1 - share, factor)
        last, change = step.recall("factor"), step.option("factor_threshold")
        factor = factor.clip(step.option("factor_min"), step.option("factor_max"))
        factor = factor.clip(last * (1 - change), last * (1 + change))
        step.remember("factor", factor)
        mean = step.recall("mean_ratio")
        self._scale(step, np.where(mean > 0, mean, 1) * factor)
        step.run(_descend)

    def _scale(self, step: Step, coefficients: np.ndarray) -> None:
        step.remember("coefficient", coefficients)
        step.set(lr=step.option("lr") * coefficients)
